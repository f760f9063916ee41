"""The start of a user's value, as text, and where the page can get the rest."""

from zlib import crc32

import msgspec

from roomlog.gateway.dashboard.lists import Json
from roomlog.protocol.messages import Ref
from roomlog.protocol.packing import Packed, in_memory, unpack
from roomlog.protocol.state import RoomState

PREVIEW = 2000
# A kind of value, the id of what has it, and the name of its step or its number if it has one.
Place = tuple[str, str, str]


def cut(text: str, limit: int) -> str:
    """Both ends, since an error's cause is often its last line."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2) :]}"


def brief(value: Packed, ref: Ref | None = None, limit: int = 200) -> str:
    if ref is not None:
        return f"({ref.size:,} bytes)"
    value = in_memory(value)
    if value is None or isinstance(value, str):
        return cut(value or "", limit)
    return cut(msgspec.json.encode(value).decode(), limit)


def value_at(state: RoomState, place: Place) -> tuple[Packed, Ref | None]:
    """Raises `LookupError` or `ValueError` if the room has no such value."""
    value, ref = _packed_at(state, place)
    return in_memory(value), ref


def _packed_at(state: RoomState, place: Place) -> tuple[Packed, Ref | None]:
    kind, key, part = place
    match kind:
        case "record":
            return state.records[key].packed_value, state.records[key].value_ref
        case "proposal":
            return state.decisions[key].payload, None
        case "arrival":
            return state.barriers[key].arrived[part], None
    task = state.tasks[key]
    match kind:
        case "payload":
            return task.packed_payload, task.payload_ref
        case "result":
            return task.packed_result, task.result_ref
        case "update":
            return task.packed_update, None
        case "meta":
            return task.meta, None
        case "step":
            return task.steps[part].packed_result, task.steps[part].result_ref
        case "late":
            late = task.late_results[int(part)]
            return late.packed_result, late.result_ref
    raise LookupError(kind)


def digest(encoded: bytes) -> str:
    return f"{len(encoded):x}-{crc32(encoded):x}"


def preview(state: RoomState, kind: str, key: str, part: str = "") -> Json | None:
    """As text, so that no number passes through JavaScript's floats."""
    value, ref = value_at(state, (kind, key, part))
    if ref is not None:
        return {"ref": ref}
    if value is None:
        return None
    encoded = msgspec.json.encode(value)
    # Indenting can make a deep value a hundred times as long, so a long one is left flat.
    shown = msgspec.json.format(encoded) if len(encoded) <= 8 * PREVIEW else encoded
    text = unpack(value) if isinstance(value, str) else shown.decode()
    return {
        "text": text[:PREVIEW],
        "whole": len(text) <= PREVIEW,
        "size": len(encoded),
        "place": {"kind": kind, "key": key, "part": part, "digest": digest(encoded)},
    }
