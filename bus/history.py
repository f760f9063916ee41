"""Where a reader starts, and the verdicts of entries that are already in the log."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from roomlog.bus.checks import BATCH_ENTRIES
from roomlog.bus.errors import LogBroken, Trimmed
from roomlog.bus.log import Log
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Judged

logger = logging.getLogger("roomlog")


async def restore(log: Log, at_most: int | None = None) -> tuple[RoomState, Entry | None]:
    """The state in the log's snapshot and the entry it ends with, or else an empty room.

    A snapshot that is damaged, foreign or further on than `at_most` is ignored.
    """
    data = await log.load_snapshot() if at_most != 0 else None
    try:
        if data is not None:
            position = snapshot.read_header(data).position
            if at_most is None or position <= at_most:
                for last in await log.read(position - 1, 1):
                    return snapshot.load(data, last), last
    except (snapshot.BadSnapshot, Trimmed) as error:
        logger.info("ignoring the snapshot of room %s: %s", log.room, error)
    return RoomState(), None


async def history(
    log: Log, after: int = 0, *, follow: bool = False
) -> AsyncGenerator[Judged, None]:
    """The entries after position `after` with their verdicts: to the log's end, or for ever.

    Raises `Trimmed` if the entries that those verdicts rest on have been compacted away.
    """
    state, last = await restore(log, after)
    batches = log.follow(last) if follow else _stored(log, state.position)
    try:
        async with aclosing(batches):
            async for batch in batches:
                for entry in batch:
                    judged = judge(state, entry)
                    if entry.position > after:
                        yield judged
    except UnsupportedProtocol as error:
        raise LogBroken(str(error)) from None


async def _stored(log: Log, after: int) -> AsyncGenerator[list[Entry], None]:
    end = await log.last_position()
    while after < end and (batch := await log.read(after, min(end - after, 10 * BATCH_ENTRIES))):
        after = batch[-1].position
        yield batch
