"""Posts `room.tick` when a deadline is overdue, staggered so that one serves all (rule A8)."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from random import Random

from roomlog.agents._session.task_set import TaskSet
from roomlog.agents._session.timer import Timer
from roomlog.bus.errors import RoomlogError
from roomlog.bus.reader import Listener, Reader
from roomlog.protocol.times import SECOND

Tick = Callable[[], Awaitable[object]]  # posts one tick, and returns once it has been folded

_STAGGER_SECONDS_A_MEMBER = 0.02
_MAX_STAGGER_SECONDS = 0.4
_RETRY_SECONDS = 1.0


class Ticker(Listener):
    """Sees that an overdue deadline fires: the room's clock moves only with an entry.

    It has at most one tick in flight, and waits a random moment first, as another member may tick.
    Every batch restarts that wait: a reader that is behind sees deadlines that the room has met.
    """

    def __init__(self, reader: Reader, tick: Tick, background: TaskSet, rng: Random) -> None:
        self._reader = reader
        self._tick = tick
        self._background = background
        self._rng = rng
        self._loop = asyncio.get_running_loop()
        self._timer = Timer(lambda: self._check(self._loop.time()))
        self._share = rng.random()
        self._ticking = False
        self._read_at = 0.0

    def on_batch(self) -> None:
        self._read_at = self._loop.time()
        self._check(self._read_at)

    def _due_at(self, now: float) -> float:
        state = self._reader.state
        if (deadline := state.next_deadline) is None:
            return inf
        spread = min(_STAGGER_SECONDS_A_MEMBER * len(state.members), _MAX_STAGGER_SECONDS)
        overdue_at = now + (deadline - self._reader.now()) / SECOND
        return max(overdue_at, self._read_at) + spread * self._share

    def _check(self, now: float) -> None:
        if self._ticking:
            return
        if (due_at := self._due_at(now)) > now:
            self._timer.schedule_by(due_at)
        else:
            self._ticking = True
            self._background.spawn(self._post())

    async def _post(self) -> None:
        now = self._loop.time()
        try:
            if self._due_at(now) <= now:  # entries may have come in the timer's turn
                await self._tick()
        except RoomlogError:
            await asyncio.sleep(_RETRY_SECONDS)
        self._ticking, self._share = False, self._rng.random()
        if self._reader.error is None:
            self._check(self._loop.time())

    def on_failure(self, error: Exception) -> None:
        self._timer.stop()
