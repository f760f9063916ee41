"""An entry as one line of JSON, as exports, `replay` and the gateway show it (rules X1 to X3)."""

from binascii import a2b_base64, b2a_base64
from contextlib import suppress

import msgspec

from roomlog.protocol.codec import STAMPS, InvalidMessage, decode_object
from roomlog.protocol.entry import Entry, position_of
from roomlog.protocol.json_members import joined, members
from roomlog.protocol.messages import MAX_INTEGER
from roomlog.protocol.times import format_time, parse_time
from roomlog.protocol.verdicts import Verdict

_encode = msgspec.json.encode
UPGRADED_BY = "upgraded_by"  # in place of `from`, whose absence stops a reader of protocol 1
_NO_LINE_BREAKS = bytes.maketrans(b"\r\n", b"  ")


def to_line(entry: Entry, verdict: Verdict | None = None) -> bytes:
    """One line with no line break. The sender's bytes are spliced in, never re-encoded."""
    line = _stamps(entry.position, entry.sender, entry.ts, entry.upgrade)
    body = entry.body
    if _is_flat(body):
        # Space outside the braces moves inside them: the size decides `malformed`, so it stays.
        inner = body.translate(_NO_LINE_BREAKS).strip()[1:-1]
        line += b"," + inner.ljust(len(body) - 2)
    else:
        line += b',"raw":"' + b2a_base64(body, newline=False) + b'"'
    return line + (b"}" if verdict is None else b',"verdict":' + _encode(verdict) + b"}")


def from_line(line: bytes) -> Entry:
    """The entry on one line, or a `ValueError` that says what is wrong with the line."""
    return read_line(line)[0]


def read_line(line: bytes) -> tuple[Entry, bytes | None]:
    """The same, with the snapshot if it is a base line (rule X3)."""
    fields = members(line)
    position = position_of(_text(fields, "id"))
    upgrade = "from" not in fields and UPGRADED_BY in fields
    if upgrade:
        fields["from"] = fields.pop(UPGRADED_BY)
    sender, ts = _text(fields, "from"), parse_time(_text(fields, "ts"))
    if not 0 <= ts <= MAX_INTEGER:
        raise ValueError("`ts` is outside the years 1970 to 2255")
    own = {key: value for key, value in fields.items() if key not in STAMPS}
    snapshot = _bytes(own, "snapshot") if own.keys() == {"raw", "snapshot"} else None
    if snapshot is not None or own.keys() == {"raw"}:
        body = _bytes(own, "raw")
    else:
        head = _stamps(position, sender, ts, upgrade) + b","
        body = _as_sent(line, head, fields.get("verdict")) or joined(own)
    return Entry(position, sender, ts, body, upgrade), snapshot


def _as_sent(line: bytes, head: bytes, verdict: msgspec.Raw | None) -> bytes | None:
    """The body at its own size, which rules E1 and O5 judge, if the line is in X1's form."""
    if not line.startswith(head):
        return None
    body = b"{" + line[len(head) :].rstrip()
    if verdict is None:
        return body
    tail = b',"verdict":' + bytes(verdict) + b"}"
    if not body.endswith(tail):
        return None
    body = body[: -len(tail)] + b"}"
    return body if _is_flat(body) else None


def _stamps(position: int, sender: str, ts: int, upgrade: bool) -> bytes:
    by = UPGRADED_BY if upgrade else "from"
    return _encode({"id": f"msg_{position:x}", by: sender, "ts": format_time(ts)})[:-1]


def _is_flat(body: bytes) -> bool:
    with suppress(InvalidMessage):
        fields = decode_object(body)
        return "type" in fields and not any(name in fields for name in STAMPS)
    return False


def _bytes(fields: dict[str, msgspec.Raw], name: str) -> bytes:
    try:
        return a2b_base64(_text(fields, name), strict_mode=True)
    except ValueError:
        raise ValueError(f"`{name}` is not base64") from None


def _text(fields: dict[str, msgspec.Raw], name: str) -> str:
    try:
        return msgspec.json.decode(fields[name], type=str)
    except (KeyError, msgspec.DecodeError, UnicodeDecodeError):
        raise ValueError(f"it has no `{name}` string") from None
