"""Where a reader starts, and the verdicts of entries that are already in the log."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from roomlog.bus import pacing
from roomlog.bus.contract import BATCH_ENTRIES, MAX_POSITION, history_changed
from roomlog.bus.errors import LogBroken, Trimmed
from roomlog.bus.log import Log
from roomlog.bus.spool import new_state
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry
from roomlog.protocol.packing import Sliceable
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Judged


def _mention(text: str, *values: object) -> None:
    import logging  # slow to import, and an edit hook restores a room from cold

    logging.getLogger("roomlog").info(text, *values)


class CompactionBase(NamedTuple):
    """Where a compacted room's history starts: the last archived entry, and the state it left."""

    entry: Entry
    snapshot: bytes

    def state(self) -> RoomState:
        return snapshot.load(self.snapshot, self.entry)

    @property
    def protocol(self) -> int:
        return snapshot.read_header(self.snapshot).protocol


class BaseLost(LogBroken):
    """A room was trimmed, and nothing says what its state was at that point."""

    def __init__(self, room: str, trimmed: Trimmed) -> None:
        super().__init__(
            f"cannot read room {room!r}: {trimmed}, and the snapshot taken there is missing or "
            f"damaged; rebuild it with `roomlog compact ARCHIVE --room {room}`"
        )


class _Usable(NamedTuple):
    state: RoomState
    last: Entry
    data: Sliceable


async def _usable(
    log: Log, *, base: bool, at_most: int = MAX_POSITION, lazy: bool = True
) -> _Usable | None:
    tried = None
    while (data := await log._load_spooled(base=base)) is not None:
        try:
            if (header := snapshot.read_header(data)) == tried:
                break
            tried, position = header, header.position
            for last in await log.read(position - 1, 1) if position <= at_most else ():
                return _Usable(await pacing.load(data, last, lazy=lazy), last, data)
        except Trimmed:  # a compaction may have replaced it meanwhile
            continue
        except snapshot.BadSnapshot as error:
            _mention("ignoring a snapshot of room %s: %s", log.room, error)
        break
    return None


async def restore(
    log: Log, at_most: int | None = None, *, lazy: bool = False
) -> tuple[RoomState, Entry | None]:
    """The state in the log's newest snapshot, else in its base, and the entry that it ends with.

    A snapshot that is damaged, foreign or further on than `at_most` is ignored. With none left,
    the room is empty. `lazy` is for a reader that may never look at the finished tasks.
    """
    limit = MAX_POSITION if at_most is None else at_most
    for base in (False, True) if limit else ():
        try:
            if found := await _usable(log, base=base, at_most=limit, lazy=lazy):
                return found.state, found.last
        except LogBroken as error:  # if the entries are out of reach too, reading them says so
            _mention("cannot load a snapshot of room %s: %s", log.room, error)
    return new_state(), None


async def stored_base(log: Log) -> CompactionBase | None:
    found = await _usable(log, base=True)
    return CompactionBase(found.last, await pacing.whole(found.data)) if found else None


async def start_of(log: Log) -> CompactionBase | None:
    """None for a room that still has its first entry. Raises `BaseLost`."""
    try:
        await log.read(0, 1)
    except Trimmed as trimmed:
        if base := await stored_base(log):
            return base
        raise BaseLost(log.room, trimmed) from None
    return None


async def history(
    log: Log, after: int = 0, *, follow: bool = False
) -> AsyncGenerator[Judged, None]:
    """The entries after position `after` with their verdicts: to the log's end, or for ever.

    Raises `Trimmed` if some were compacted away; asking again after `first - 1` gives the rest.
    """
    state, last = await restore(log, after, lazy=True)
    batches = log.follow(last) if follow else read_batches(log, state.position)
    try:
        async with aclosing(batches):
            async for batch in batches:
                for entry in batch:
                    judged = judge(state, entry)
                    if entry.position > after:
                        yield judged
    except UnsupportedProtocol as error:
        raise LogBroken(str(error)) from None
    except Trimmed as trimmed:
        # The log keeps the entry that a snapshot ends with, but that one's verdict is gone.
        if found := await _usable(log, base=True) or await _usable(log, base=False):
            raise Trimmed(found.last.position + 1) from None
        raise BaseLost(log.room, trimmed) from None


async def read_batches(
    log: Log, after: int, end: int | None = None
) -> AsyncGenerator[list[Entry], None]:
    """The entries after position `after`, up to `end` or else to where the log ends now.

    Raises `HistoryChanged` rather than join two logs, or end early, if the room is replaced.
    """
    end = await log.last_position() if end is None else end
    seen: Entry | None = None
    while after < end:
        batch = await log.read(after, min(end - after, 10 * BATCH_ENTRIES))
        if seen and await log.read(after - 1, 1) != [seen]:
            raise history_changed(log.room, seen)
        if not batch:
            return
        seen, after = batch[-1], batch[-1].position
        yield batch
