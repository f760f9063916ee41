"""Export files, read and written: stamped entries, one a line (rules X1 to X3)."""

import codecs
from binascii import b2a_base64
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator

import msgspec

from roomlog.bus.contract import BATCH_BYTES
from roomlog.bus.history import CompactionBase, read_batches, start_of
from roomlog.bus.log import Log
from roomlog.bus.maintenance.value_lines import MARK, ValueLines, read_value
from roomlog.bus.values import Value, refs_in, refs_in_body
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.export_format import UPGRADED_BY, read_line, to_line
from roomlog.protocol.json_members import members
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import format_time
from roomlog.protocol.verdicts import Judged

# An export that fails ends with this line, so that nobody takes it for a whole one.
CUT_SHORT = b"This export failed here."


class _BaseBody(msgspec.Struct):
    raw: str
    snapshot: str


def base_line(base: CompactionBase) -> bytes:
    """The body goes as `raw`, since the snapshot names its entry by the exact bytes."""
    entry = base.entry
    texts = (b2a_base64(data, newline=False).decode() for data in (entry.body, base.snapshot))
    return msgspec.json.encode(
        {
            "id": entry.id,
            UPGRADED_BY if entry.upgrade else "from": entry.sender,
            "ts": format_time(entry.ts),
            **msgspec.structs.asdict(_BaseBody(*texts)),
        }
    )


async def export(log: Log, after: int | None = None) -> AsyncGenerator[list[bytes], None]:
    """The room's lines as of now, in batches: all that `replay` needs, or those past `after`."""
    values = ValueLines(log)
    if after is None:
        base = await start_of(log)
        after = base.entry.position if base else 0
        if base:
            yield [base_line(base)]
            async for _, line in values.of(refs_in(base.state())):
                if line:
                    yield [line]
    async for batch in read_batches(log, after):
        lines, size = list[bytes](), 0
        for entry in batch:
            if size > BATCH_BYTES:
                yield lines
                lines, size = [], 0
            if refs := refs_in_body(entry.body):
                async for _, line in values.of(refs):
                    if line:
                        lines.append(line)
                        size += len(line)
            lines.append(to_line(entry))
        yield lines


def read_export(
    lines: Iterable[bytes], name: str, on_value: Callable[[Value], None] | None = None
) -> Iterator[CompactionBase | Entry]:
    """Consecutive entries, each given as its line is read. A `CompactionBase` can only come first.

    Stored values are checked and given to `on_value`, or else skipped.
    Raises a `ValueError` that names `name` and the line.
    """
    last: Entry | None = None
    for number, line in enumerate(lines, 1):
        # Any line may open with the mark, since exports are joined with `cat`.
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        try:
            if line.startswith(MARK) and "id" not in members(line):
                if on_value is not None:
                    on_value(read_value(line))
                continue
            item = _read_line(line, last) if line else None
        except ValueError as error:
            raise ValueError(f"cannot read line {number} of {name}: {error}") from None
        if item is not None:
            last = item.entry if isinstance(item, CompactionBase) else item
            yield item


def _read_line(line: bytes, last: Entry | None) -> CompactionBase | Entry | None:
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is UTF-16; save the file as UTF-8")
    if line == CUT_SHORT:
        raise ValueError("the export failed there; remove that line to use the entries before it")
    entry, data = read_line(line)
    expected = last.position + 1 if last else 1
    base = None if data is None else CompactionBase(entry, data)
    if base is None and entry.position == expected:
        return entry
    if base is None and last is None:
        raise ValueError(f"an export starts at msg_1 or with a snapshot, not at {entry.id}")
    if base and last is None:
        try:
            base.state()
        except snapshot.BadSnapshot as error:
            raise ValueError(f"its snapshot is unusable: {error}") from None
        return base
    if base and last and entry.position == last.position:
        if to_line(base.entry) != to_line(last):
            raise ValueError(f"its {entry.id} is not the one before it: these are two logs")
        return None  # where an archive meets what followed it
    if base:
        raise ValueError(f"it continues from {entry.id}, not from {message_id(expected - 1)}")
    raise ValueError(f"expected {message_id(expected)}, not {entry.id}")


def replay(lines: Iterable[bytes], name: str) -> Iterator[Judged]:
    """Each entry of an export with its verdict."""
    state = RoomState()
    for item in read_export(lines, name, lambda _: None):
        if isinstance(item, CompactionBase):
            state = item.state()
        else:
            yield judge(state, item)
