"""Large values, which are stored beside the log and named in it by a ref (rule E9).

`split` is the one place where an outgoing value becomes a ref, and `with_values` the one place
where refs become values again. A value is stored before the entry that names it, and storing it
again is harmless: that mends a damaged copy, and keeps it from the collector for `GRACE` more.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct, json
from msgspec.structs import replace

from roomlog.bus.errors import ValueLost
from roomlog.bus.log import Log
from roomlog.protocol.codec import (
    InvalidMessage,
    canonical,
    check_bounds,
    decode,
    decode_object,
    encode,
)
from roomlog.protocol.export_format import to_line
from roomlog.protocol.messages import MAX_MESSAGE_BYTES, Ref
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Judged

T = TypeVar("T")

INLINE_BYTES = 1024  # every reader holds an inline value for as long as the room remembers it
MAX_VALUE_BYTES = 64 * 1024 * 1024
GRACE = 3600 * SECOND  # how long a stored value may wait for its entry

SCHEDULES = "roomlog.schedule:"  # the records that every worker reads as it folds them

_FIELD_OF = {
    "task.announce": "payload",
    "task.signal": "payload",
    "task.step": "result",
    "task.complete": "result",
    "record.put": "value",
}
_REF_FIELDS = (("payload", "payload_ref"), ("result", "result_ref"), ("value", "value_ref"))
REF_NAMES = frozenset(field for _, field in _REF_FIELDS)
_NESTED = ("tasks", "task", "records", "steps", "late_results", "signals")
_SLICE_BYTES = 1024 * 1024
_AT_ONCE = 16
_LONG_NUMBER = 200  # digits; with fewer, only an exponent of three digits overflows
_AS_ZEROS = bytes.maketrans(b"123456789E", b"000000000e")
_members = json.Decoder(dict[str, Raw]).decode


class Value(NamedTuple):
    """A value's JSON text, and the ref that names it."""

    ref: Ref
    data: bytes

    @classmethod
    def of(cls, data: bytes) -> "Value":
        return cls(Ref(sha256(data).hexdigest(), len(data)), data)


Parts = tuple[bytes, Value | None]  # a message's text, and the value that was taken out of it


def split(fields: dict[str, Any]) -> tuple[dict[str, Any], Value | None]:
    """A protocol 2 message with a ref in place of its large value, and that value.

    `fields` is not changed. Raises `InvalidMessage` for a value that no reader could take.
    """
    kind = fields.get("type")
    name = _FIELD_OF.get(kind) if isinstance(kind, str) else None
    if name is None or fields.get(name) is None or fields.get(f"{name}_ref") is not None:
        return fields, None
    if str(fields.get("key")).startswith(SCHEDULES):
        return fields, None
    data = encode(fields[name])
    if len(data) <= INLINE_BYTES:
        return fields, None
    # A step that has not succeeded holds an error or a note, which readers of the log look into.
    if fields.get("status", "succeeded") != "succeeded" and len(data) < MAX_MESSAGE_BYTES // 2:
        return fields, None
    check_size(len(data), f"its {name}")
    if not data.startswith(b'"'):  # a string has no depth and no numbers
        check_bounds(b"[%b]" % data)  # as deep as it would be in its message
    value = Value.of(data)
    rest = {key: each for key, each in fields.items() if key != name}
    return rest | {f"{name}_ref": msgspec.to_builtins(value.ref)}, value


def split_body(body: bytes) -> Parts:
    """`split` for a message that is JSON text already. One with no large value stays as it is."""
    if len(body) <= INLINE_BYTES:
        return body, None
    check_size(len(body) - MAX_MESSAGE_BYTES, "its value")
    try:
        fields = decode_object(body)
    except InvalidMessage:
        return body, None  # whoever decodes it next says why
    fields, value = split(fields)
    return (body, None) if value is None else (encode(fields), value)


def check_size(size: int, what: str) -> None:
    if size > MAX_VALUE_BYTES:
        raise InvalidMessage(
            f"{what} is too large; the limit is {MAX_VALUE_BYTES:,} bytes of JSON: keep it in a "
            "file or a bucket, and send its address"
        )


async def as_announced(log: Log, state: RoomState, task_id: object, value: Value) -> Value | None:
    """How to send the payload `value`, so that a repeated announcement counts as one.

    The rules compare refs and not what they name. So this gives the known task's own text if that
    is the same JSON in another spelling, and None if the task has its payload inline.
    """
    task = state.tasks.get(task_id) if isinstance(task_id, str) else None
    if task is None or task.payload_ref == value.ref:
        return value
    if task.payload_ref is None:
        return None if value.ref.size < MAX_MESSAGE_BYTES else value
    with suppress(ValueLost):
        known = await fetch(log, task.payload_ref)
        if canonical(json.decode(known)) == canonical(json.decode(value.data)):
            return Value(task.payload_ref, known)
    return value


async def renew(log: Log, fields: dict[str, Any]) -> None:
    """Store again what a sender names by a ref of its own, before the collector drops it."""
    for _, field in _REF_FIELDS:
        if fields.get(field) is not None:
            with suppress(ValueLost, msgspec.ValidationError):
                ref = msgspec.convert(fields[field], Ref)
                await log.put_value(ref, await fetch(log, ref))


async def store_for(log: Log, state: RoomState, body: bytes, parts: Parts | None = None) -> bytes:
    """Store the large value of the message `body`, and return what to append in its place.

    `parts` is `split_body(body)`, from a caller that has it already.
    """
    if state.protocol == 1:
        return body
    short, value = parts or split_body(body)
    if value is None:
        if refs_in_body(body):
            await renew(log, decode_object(body))
        return body
    decode(short)  # bad input stores nothing
    fields = decode_object(short)
    if fields["type"] == "task.announce":
        if (value := await as_announced(log, state, fields.get("task_id"), value)) is None:
            return body
        short = encode(fields | {"payload_ref": value.ref})
    await log.put_value(*value)
    return short


async def matches(ref: Ref, data: bytes) -> bool:
    """Whether `data` is what `ref` names, and is JSON. It goes by slices, to let others run."""
    digest, may_overflow = sha256(), False
    for start in range(0, len(data), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        digest.update(data[start : start + _SLICE_BYTES])
        shape = data[start : start + _SLICE_BYTES + _LONG_NUMBER].translate(_AS_ZEROS, b"+")
        may_overflow = may_overflow or b"0e000" in shape or b"0" * _LONG_NUMBER in shape
    if (digest.hexdigest(), len(data)) != (ref.sha256, ref.size):
        return False
    try:  # only a full decoding finds a number that is out of range
        json.decode(data, type=Any if may_overflow else Raw)
        return data.isascii() or bool(data.decode())
    except (ValueError, RecursionError):
        return False


async def fetch(log: Log, ref: Ref) -> bytes:
    """The JSON text that `ref` names. Raises `ValueLost` if it is missing or damaged."""
    data = await log.get_value(ref) if 0 < ref.size <= MAX_VALUE_BYTES else None
    if data is not None and await matches(ref, data):
        return data
    raise ValueLost(
        f"a value of {ref.size:,} bytes in room {log.room!r} (SHA-256 {ref.sha256}) is "
        f"{'missing' if data is None else 'damaged'}: send the same value again, or restore a "
        "backup; `roomlog doctor` lists what needs it"
    )


async def fetch_all(log: Log, refs: Iterable[Ref], *, lenient: bool = False) -> dict[Ref, bytes]:
    """Each value's text. If `lenient`, a lost one is logged and left out."""
    wanted, found = list(dict.fromkeys(refs)), {}
    for start in range(0, len(wanted), _AT_ONCE):
        some = wanted[start : start + _AT_ONCE]
        results = await asyncio.gather(*(fetch(log, ref) for ref in some), return_exceptions=True)
        for ref, result in zip(some, results, strict=True):
            if isinstance(result, bytes):
                found[ref] = result
            elif lenient and isinstance(result, ValueLost):
                import logging

                logging.getLogger("roomlog").warning("%s", result)
            else:
                raise result
    return found


def refs_in(thing: object) -> Iterator[Ref]:
    """The refs in a state, view, task, record, message or verdict, or in a collection of them."""
    if isinstance(thing, dict | list | tuple):
        for each in thing.values() if isinstance(thing, dict) else thing:
            yield from refs_in(each)
    elif isinstance(thing, RoomState):  # its tasks may be in a mapping that is no dict
        yield from refs_in([*thing.tasks.values(), *thing.records.values()])
    elif isinstance(thing, Struct):
        for _, field in _REF_FIELDS:
            if (ref := getattr(thing, field, None)) is not None:
                yield ref
        for field in _NESTED:
            if inner := getattr(thing, field, None):
                yield from refs_in(inner)


def refs_in_body(body: bytes) -> list[Ref]:
    if b'_ref"' in body or b"\\u00" in body:  # the key, or an escape in it
        with suppress(InvalidMessage):
            return list(refs_in(decode(body)))
    return []


def _on_one_line(data: bytes) -> Raw:
    """Another client may have stored it with line breaks, which would end a line of output."""
    return Raw(data.replace(b"\n", b" ").replace(b"\r", b" "))


def filled(thing: T, texts: dict[Ref, bytes], *, raw: bool = False) -> T:
    """A copy of a view or verdict, with values in place of the refs that `texts` has.

    With `raw` they stay JSON text, which is enough for what is only encoded again.
    """

    def fill(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: fill(item) for key, item in each.items()}
        if isinstance(each, list | tuple):
            return type(each)(map(fill, each))
        if not isinstance(each, Struct):
            return each
        changes = {name: fill(inner) for name in _NESTED if (inner := getattr(each, name, None))}
        for name, field in _REF_FIELDS:
            if (ref := getattr(each, field, None)) in texts:
                data = texts[ref]
                changes |= {name: _on_one_line(data) if raw else json.decode(data), field: None}
        return replace(each, **changes) if changes else each

    return fill(thing) if texts else thing


async def with_values(log: Log, thing: T, *, raw: bool = False, lenient: bool = False) -> T:
    """`thing` with its values fetched. If `lenient`, a lost one stays a ref."""
    return filled(thing, await fetch_all(log, refs_in(thing), lenient=lenient), raw=raw)


async def with_value(log: Log, judged: Judged) -> Judged:
    """An entry and its verdict as if their values had been sent inline. A lost one stays a ref."""
    named = list(refs_in(judged.message))
    texts = await fetch_all(log, [*named, *refs_in(judged.verdict)], lenient=True)
    entry = judged.entry
    if named and named[0] in texts:
        members = _members(entry.body)
        for name, field in _REF_FIELDS:
            if members.pop(field, None) is not None:
                members[name] = Raw(texts[named[0]])
        entry = replace(entry, body=encode(members))
    return Judged(entry, judged.message, filled(judged.verdict, texts, raw=True))


async def line_with_values(log: Log, judged: Judged) -> bytes:
    """`to_line`, with values in place of refs."""
    whole = await with_value(log, judged)
    if len(whole.entry.body) > MAX_MESSAGE_BYTES:
        return await asyncio.to_thread(to_line, whole.entry, whole.verdict)
    return to_line(whole.entry, whole.verdict)
