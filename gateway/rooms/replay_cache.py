"""Old verdicts and old states, replayed from the nearest checkpoint and not from the start.

Checkpoints are a cache in this process. They are taken as entries are folded, live or in a replay.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

from roomlog.bus import contract, pacing
from roomlog.bus.errors import Trimmed
from roomlog.bus.history import restore, start_of
from roomlog.bus.reader import Listener, Reader
from roomlog.bus.snapshots import interval
from roomlog.gateway.rooms.filters import Item
from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Judged

CHECKPOINT_EVERY = 1024
CHECKPOINT_BYTES = 32 * 1024 * 1024
_KEPT_REPLAYS = 2
_MOST_COMPRESSED = 64 * 1024 * 1024  # the room's next entry waits for it


@dataclass(eq=False)
class _Replay:
    state: RoomState
    last: Entry | None


class ReplayCache(Listener):
    """Owns a room's compressed checkpoints, and replays the log from them, one replay at a time.

    A replay has a state of its own and never touches the live one. When the checkpoints outgrow
    `CHECKPOINT_BYTES`, their spacing doubles.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._checkpoints: dict[int, tuple[Entry, bytes]] = {}
        self._bytes = 0
        self._size = 0  # of the last one, uncompressed
        self._spacing = CHECKPOINT_EVERY
        self._paused: list[_Replay] = []  # whoever read one page usually wants the next
        self._one_at_a_time = asyncio.Lock()

    def on_entry(self, judged: Judged) -> None:
        if self._is_due(state := self._reader.state):
            self._reader.before_next_entry(partial(self._keep, state, judged.entry))

    def _is_due(self, state: RoomState) -> bool:
        position = state.position
        if position % self._spacing or position in self._checkpoints:
            return False
        return not position % interval(state, CHECKPOINT_EVERY, self._size)

    async def _keep(self, state: RoomState, entry: Entry) -> None:
        position, whole = entry.position, await pacing.dump(state, entry)
        self._size = len(whole)
        if len(whole) > _MOST_COMPRESSED:
            return  # the log's own snapshots serve
        data = await asyncio.to_thread(zlib.compress, await pacing.whole(whole), 1)
        self._checkpoints[position] = (entry, data)
        self._bytes += len(data) + len(entry.body)
        while self._bytes > CHECKPOINT_BYTES and len(self._checkpoints) > 1:
            self._spacing *= 2
            for dropped in [each for each in self._checkpoints if each % self._spacing]:
                last, data = self._checkpoints.pop(dropped)
                self._bytes -= len(data) + len(last.body)

    async def after(self, position: int, limit: int) -> list[Item]:
        """Up to `limit` of the entries that follow `position`; at least one must exist."""
        async with self._replay_to(position) as replay:
            return [Item(judged) for judged in await self._step(replay, limit)]

    @asynccontextmanager
    async def state_at(self, position: int) -> AsyncIterator[RoomState]:
        async with self._replay_to(position) as replay:
            yield replay.state

    @asynccontextmanager
    async def _replay_to(self, position: int) -> AsyncIterator[_Replay]:
        log = self._reader.log
        async with self._one_at_a_time:
            try:
                try:
                    replay = await self._advance(await self._nearest(position), position)
                except Trimmed:  # only the log's own snapshots can say what the state was
                    replay = await self._advance(_Replay(*await restore(log, position)), position)
                yield replay
            except Trimmed as trimmed:
                raise await self.with_first_verdict(trimmed) from None
            self._paused = [replay, *self._paused][:_KEPT_REPLAYS]

    async def with_first_verdict(self, trimmed: Trimmed) -> Trimmed:
        """The log keeps the entry that its base ends with, but that one's verdict is gone."""
        base = await start_of(self._reader.log)
        return Trimmed(base.entry.position + 1) if base else trimmed

    async def _nearest(self, position: int) -> _Replay:
        best = max((each for each in self._checkpoints if each <= position), default=0)
        paused = [each for each in self._paused if best <= each.state.position <= position]
        replay = max(paused, key=lambda each: each.state.position, default=None)
        start = replay.state.position if replay else best
        if position - start > self._spacing:
            state, last = await restore(self._reader.log, position)
            if state.position > start:
                return _Replay(state, last)
        if replay is not None:
            self._paused.remove(replay)
            return replay
        if best not in self._checkpoints:
            return _Replay(RoomState(), None)
        last, data = self._checkpoints[best]
        whole = await asyncio.to_thread(zlib.decompress, data)
        return _Replay(await pacing.load(whole, last), last)

    async def _advance(self, replay: _Replay, position: int) -> _Replay:
        while (left := position - replay.state.position) > 0:
            await self._step(replay, left)
            await asyncio.sleep(0)
        return replay

    async def _step(self, replay: _Replay, limit: int) -> list[Judged]:
        log, state = self._reader.log, replay.state
        entries = await log.read(state.position, min(limit, 2 * contract.BATCH_ENTRIES))
        if not entries:
            raise contract.room_deleted(log.room)
        judged = []
        for entry in entries:
            judged.append(judge(state, entry))
            replay.last = entry
            if self._is_due(state):
                await self._keep(state, entry)
        return judged
