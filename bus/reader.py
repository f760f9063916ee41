"""Follows a log and folds it into the room's state, from a snapshot where there is one."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from functools import partial
from typing import Self

from roomlog.bus.contract import history_changed
from roomlog.bus.digests import Digests
from roomlog.bus.errors import LogBroken, LogUnreachable, Trimmed
from roomlog.bus.history import BaseLost, restore
from roomlog.bus.log import Log
from roomlog.bus.memory import wall_clock
from roomlog.bus.snapshots import SNAPSHOT_EVERY, SnapshotWriter
from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.snapshot import BadSnapshot
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Judged

_STALL_SECONDS = 10.0


class Listener:
    """Called from the reader's task. No method may wait or raise."""

    def on_entry(self, judged: Judged) -> None:
        """`reader.state` is exactly as this entry left it."""

    def on_batch(self) -> None:
        """All that has arrived so far is folded."""

    def on_skip(self) -> None:
        """The reader fell behind a trim: `reader.state` is a new object, from a snapshot."""

    def on_failure(self, error: Exception) -> None:
        """The reader has stopped for good."""


class Reader:
    """Owns one copy of a room's state, and the task that keeps it up to date.

    `state` is always the result of the rules on every entry up to `last`, in order. Only this
    reader changes it, and after a failure it never changes again.

    `async with Reader(log) as reader` catches up, then follows. It leaves `log` open.

    `agent` spreads the writing of snapshots: a named reader writes only those that fall due on that
    agent's own entries.
    """

    def __init__(
        self,
        log: Log,
        *,
        agent: str | None = None,
        wall_clock: Callable[[], int] = wall_clock,
        snapshot_every: int = SNAPSHOT_EVERY,
    ) -> None:
        self.log = log
        self.state = RoomState()
        self.last: Entry | None = None
        self.listeners: list[Listener] = []
        self.error: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._wall_clock = wall_clock
        self._lazy = agent is not None  # a reader with no agent shows the room, so needs it all
        self.digests = Digests(log, agent, self.fail)
        self._snapshots = SnapshotWriter(log, agent, snapshot_every, self.digests.confirm)
        self._offset = -(2**62)  # the room clock less this loop's clock
        self._waiting: dict[asyncio.Future[None], int] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._folding, self._one_pause = asyncio.Lock(), asyncio.Lock()
        self._before_next: list[Callable[[], Awaitable[None]]] = []

    @property
    def paused(self) -> AbstractAsyncContextManager[None]:
        """While it is held nothing is folded, so its holder may read `state` across awaits."""
        return self._pause()

    @asynccontextmanager
    async def _pause(self) -> AsyncIterator[None]:
        # Pauses queue apart from folding, so that a renewal waits for one and not for them all.
        async with self._one_pause, self._folding:
            yield

    def before_next_entry(self, work: Callable[[], Awaitable[None]]) -> None:
        """For `on_entry`: run `work` while `state` is still as this entry left it."""
        self._before_next.append(work)

    def listen(self, *listeners: Listener) -> None:
        self.listeners = [*self.listeners, *listeners]  # a new list: the old may be in use

    def ignore(self, listener: Listener) -> None:
        self.listeners = [other for other in self.listeners if other is not listener]

    async def start(self) -> None:
        self.state, self.last = await restore(self.log, lazy=self._lazy)
        restored = self.state.position
        self.digests.start_from(self.state)
        self._tasks = [
            self._loop.create_task(self._run(self._follow), name="roomlog-reader"),
            self._loop.create_task(self._run(self.digests.watch), name="roomlog-doubts"),
            self._loop.create_task(self._run(self.digests.sample), name="roomlog-samples"),
            self._loop.create_task(self._run(self._save_when_quiet), name="roomlog-snapshots"),
        ]
        try:
            await self.catch_up()
            # Until an entry arrives live, only this machine's clock says how old the last one is.
            self._saw(self.state.clock + max(0, self._wall_clock() - self.state.ts))
            async with self.paused:
                await self._snapshots.caught_up(self.state, self.last, restored)
        except BaseException:
            for task in self._tasks:
                task.cancel()
            raise

    async def catch_up(self) -> None:
        """Return once the state holds every append that was acknowledged before the call."""
        await self.reach(await self.log.last_position())

    async def reach(self, position: int) -> None:
        """Wait for a stored entry. Raises `LogUnreachable` if reading stalls on the way."""
        while self.error is None and (before := self.state.position) < position:
            waiter = self._loop.create_future()
            self._waiting[waiter] = position
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    await waiter
            except TimeoutError:
                if self.state.position == before:
                    raise LogUnreachable(f"reading room {self.log.room!r} has stalled") from None
            finally:
                del self._waiting[waiter]
        if self.error is not None:
            raise self.error

    def now(self) -> int:
        """An estimate of the room clock. It times ticks and displays, never a lease."""
        estimate = self._offset + int(self._loop.time() * SECOND)
        return estimate if estimate > self.state.clock else self.state.clock

    def log_time(self) -> int:
        """An estimate of the `ts` that an entry would get now."""
        return self.state.ts + self.now() - self.state.clock

    def calibrate(self, sent_at: float) -> None:
        """The entry just folded was sent at `sent_at`, on the loop's clock: its stamp is later."""
        if (offset := self.state.clock - int(sent_at * SECOND)) < self._offset:
            self._offset = offset

    def _saw(self, clock: int) -> None:
        if (offset := clock - int(self._loop.time() * SECOND)) > self._offset:
            self._offset = offset

    async def _run(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except UnsupportedProtocol as error:
            self.fail(LogBroken(str(error)))
        except BadSnapshot as error:
            advice = "check the disk of TMPDIR, and join again"
            self.fail(LogBroken(f"this copy of room {self.log.room!r} is lost: {error}; {advice}"))
        except Exception as error:
            self.fail(error)

    async def _follow(self) -> None:
        while True:
            try:
                async with aclosing(self.log.follow(self.last)) as batches:
                    async for batch in batches:
                        async with self._folding:
                            await self._fold(batch)
            except Trimmed as trimmed:
                await self._skip(trimmed)

    async def _fold(self, batch: list[Entry]) -> None:
        state, listeners, snapshots = self.state, self.listeners, self._snapshots
        add_to_digest = self.digests.add
        for entry in batch:
            judged = judge(state, entry)
            self.last, message = entry, judged.message
            add_to_digest(entry, None if message is None else message.idempotency_key)
            for listener in listeners:
                listener.on_entry(judged)
            if not entry.position % snapshots.every:
                snapshots.update_owed(state, entry)
                if snapshots.is_due(state, entry):
                    self.before_next_entry(partial(snapshots.save, state, entry))
            if self._before_next:
                self._advanced()
                while self._before_next:
                    await self._before_next.pop()()
                listeners = self.listeners
        self._advanced()

    async def _save_when_quiet(self) -> None:
        while True:
            await self._snapshots.quiet(lambda: self.state.position)
            async with self.paused:
                await self._snapshots.save_owed(self.state, self.last)

    def _advanced(self) -> None:
        self._saw(self.state.clock)
        for listener in self.listeners:
            listener.on_batch()
        for waiter, position in self._waiting.items():
            if position <= self.state.position and not waiter.done():
                waiter.set_result(None)

    async def _skip(self, trimmed: Trimmed) -> None:
        while True:
            with suppress(LogUnreachable):
                state, last = await restore(self.log, lazy=self._lazy)
                break
            await asyncio.sleep(1)
        if last is None:
            raise BaseLost(self.log.room, trimmed)
        if self.last and (
            state.position <= self.state.position
            or state.settings.room_id != self.state.settings.room_id
        ):
            raise history_changed(self.log.room, self.last)
        self.state, self.last = state, last
        self.digests.start_from(state)
        for listener in self.listeners:
            listener.on_skip()
        self._advanced()

    def fail(self, error: Exception) -> None:
        """Stop for good, and tell everyone who waits or listens."""
        if self.error is not None:
            return
        self.error = error
        for task in self._tasks:
            if task is not asyncio.current_task():
                task.cancel()
        for waiter in self._waiting:
            if not waiter.done():
                waiter.set_result(None)
        for listener in self.listeners:
            listener.on_failure(error)

    async def close(self) -> None:
        sound = self.error is None
        self.fail(LogUnreachable(f"room {self.log.room!r} has been left"))
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._snapshots.finish(self.state, self.last if sound else None)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
