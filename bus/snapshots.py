"""Decides when a reader writes a snapshot, and writes it in the background."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from roomlog.bus import pacing
from roomlog.bus.errors import RoomlogError
from roomlog.bus.log import Log
from roomlog.protocol.entry import Entry
from roomlog.protocol.packing import Sliceable
from roomlog.protocol.snapshot import BadSnapshot
from roomlog.protocol.state import RoomState

SNAPSHOT_EVERY = 1024
_BYTES_AN_ENTRY = 1024
_FINISH_SECONDS = 5.0
_QUIET_SECONDS = 10.0
_OWED_AN_INTERVAL = 32

logger = logging.getLogger("roomlog")


def interval(state: RoomState, least: int, size: int = 0) -> int:
    """Entries between snapshots. It grows with the state, so their cost an entry does not.

    `size`, the bytes in the last snapshot, covers a state of few things with large payloads.
    A closed page is only copied, so it counts by its bytes and not by its tasks.
    A young room's state may grow as fast as its log, so the interval is at most half of that.
    """
    if state.pages is not None:
        size = max(size, sum(len(data) for _, data in state.pages.closed.values()))
    parts = (state.decoded_tasks, state.leases, state.records, state.decisions, state.barriers)
    things = sum(len(part) for part in parts) + len(state.members)
    cost = max(2 * things + len(state.keys.uses) // 4, size // _BYTES_AN_ENTRY)
    return least << (min(cost, state.position // 4) // least).bit_length()


class SnapshotWriter:
    """Owns a reader's background save of a snapshot.

    `confirm` gets a snapshot's position, and raises if the entries up to there are in doubt.

    Between two snapshots that are due, several are owed: each by the sender of one entry, until
    the next takes its place. An owed one is written only in a quiet room, or on leaving.
    """

    def __init__(
        self,
        log: Log,
        agent: str | None,
        every: int,
        confirm: Callable[[int], Awaitable[object]] | None = None,
    ) -> None:
        self.every = every
        self._log = log
        self._agent = agent
        self._confirm = confirm
        self._live = False
        self._size = 0
        self._owed = asyncio.Event()
        self._saving: asyncio.Task[None] | None = None

    async def caught_up(self, state: RoomState, last: Entry | None, restored: int) -> None:
        """A joiner that replayed many entries writes a snapshot, so that the next need not."""
        if not self._log._takes_snapshots:
            return
        self._live = True
        many = interval(state, self.every)
        if state.pages is not None:  # closed pages load fast, so replaying is most of a join's cost
            many = max(self.every, many // 8)
        if last is not None and state.position - restored > many:
            await self.save(state, last)

    def is_due(self, state: RoomState, entry: Entry) -> bool:
        return self._is_mine(entry) and not entry.position % interval(state, self.every, self._size)

    def update_owed(self, state: RoomState, entry: Entry) -> None:
        entries = interval(state, self.every, self._size) // _OWED_AN_INTERVAL
        if not entry.position % max(self.every, entries):
            if self._is_mine(entry):
                self._owed.set()
            else:
                self._owed.clear()

    def _is_mine(self, entry: Entry) -> bool:
        return self._live and self._agent in (None, entry.sender)

    async def quiet(self, position: Callable[[], int]) -> None:
        """Returns when a snapshot is owed, and few entries have come for a while."""
        while await self._owed.wait():
            before = position()
            await asyncio.sleep(_QUIET_SECONDS)
            if self._owed.is_set() and position() - before < self.every / 4:
                return

    async def save_owed(self, state: RoomState, last: Entry | None) -> None:
        if self._owed.is_set() and last is not None:
            await self.save(state, last)

    async def save(self, state: RoomState, last: Entry) -> None:
        """Returns once `state` may change again. Storing goes on in the background."""
        if self._saving is None or self._saving.done():
            data = await pacing.dump(state, last)
            self._size = len(data)
            self._owed.clear()
            self._saving = asyncio.create_task(self._store(last, data))

    async def _store(self, last: Entry, data: Sliceable) -> None:
        try:
            if self._confirm is not None:  # a joiner could not tell that its state was wrong
                await self._confirm(last.position)
            if isinstance(data, bytes):
                await self._log.save_snapshot(last.position, data)
            else:
                await self._log._save_spooled(last.position, data)
        except RoomlogError as error:  # only a cache: the next one may do better
            logger.info("no snapshot of room %s at %s: %s", self._log.room, last.id, error)

    async def finish(self, state: RoomState, last: Entry | None) -> None:
        """Store the one that is on its way, and then any that is owed, unless `last` is None."""
        with suppress(OSError, BadSnapshot):  # a time-out, or a damaged temporary file
            async with asyncio.timeout(_FINISH_SECONDS):
                await self._stored()
                await self.save_owed(state, last)
                await self._stored()

    async def _stored(self) -> None:
        if self._saving is not None and not self._saving.cancelled():
            await self._saving
