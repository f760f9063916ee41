"""Ends an attempt with one `task.wait` once all its branches wait (rules W1, W2 and A9).

Every wait begins in the process, and ends there if what it wants comes soon enough. So a branch
never waits for another's timer. The handler is suspended by cancelling it, which no `except
Exception` or `return_exceptions` stops. A thread cannot be cancelled, and gets `Suspended`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from roomlog.agents import tracing
from roomlog.agents._session.lease_manager import CLOSE_TIMEOUT_SECONDS, LeaseState
from roomlog.agents.tasks.asyncio_tasks import contain_exits, context_of, only_joins
from roomlog.agents.tasks.current import STEP, TASK
from roomlog.agents.tasks.part import TaskPart
from roomlog.agents.values import Fields, compose
from roomlog.bus.errors import RoomlogError
from roomlog.protocol import messages as wire
from roomlog.protocol.model import FINISHED_STATES
from roomlog.protocol.times import SECOND, format_time

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task

_STAY_SECONDS = 1.0  # a wait keeps a slot that nobody needs for this long
_PATIENCE_SECONDS = 60.0  # for work outside steps, which may be a keep-alive that never ends
_SETTLE_SECONDS = 0.01
_MAX_PAUSE_SECONDS = 0.25
_MAX_LISTED = 1000  # in each list of a `task.wait`
_OVERFLOW_SECONDS = 30  # how often a task wakes to look at what did not fit in those lists

logger = logging.getLogger("roomlog")


class Suspended(BaseException):
    """The attempt has ended in a wait. Let it pass: the task runs again when the wait is over."""


@dataclass
class Want:
    """What one branch waits for: all of `tasks`, or any one of the rest."""

    tasks: list[str] = field(default_factory=list)
    signal: str | None = None
    decision: str | None = None
    barrier: str | None = None
    until: int | None = None  # on the log's clock


class Suspension(TaskPart):
    """Owns the branches of one attempt that are in a wait, and decides when to give up the slot."""

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self.message: Fields | None = None  # the `task.wait`, once the attempt is suspended
        self.blocking = False  # the handler runs in a thread
        self.reached = ""  # the step name of the last wait that the handler came to
        self._wants: dict[asyncio.Task[Any], Want] = {}
        self._unwinding: list[asyncio.Task[Any]] = []
        self._watching: asyncio.Task[None] | None = None
        self._active_at = 0.0

    @cached_property
    def _branches(self) -> WeakSet[asyncio.Task[Any]]:
        return WeakSet()

    async def run_handler(
        self,
        handler: Callable[["Task"], Awaitable[Any]],
        slot_wanted: Callable[[], bool],
        due: float | None,
    ) -> Any:
        """Call the handler, and end its waits with it. `due` is its time limit, in loop time."""
        self._root, self._slot_wanted = _running_task(), slot_wanted
        self._began, self._due = self._session.loop.time(), inf if due is None else due
        contain_exits(self._session.loop)
        task, outside = self._task, (TASK.get(), STEP.get())
        TASK.set(task)
        STEP.set(None)
        try:
            return await handler(task)
        finally:
            TASK.set(outside[0])
            STEP.set(outside[1])
            if self._watching is not None and self._session.on_loop:
                self._watching.cancel()
                self._cancel_waits()

    def check(self) -> None:
        """Nothing may start in an attempt that is suspended, not even from a `finally`."""
        if self.message is not None:
            raise Suspended if self.blocking else asyncio.CancelledError

    async def wait(self, want: Want, over: Callable[[], object] = bool) -> None:
        """Return once `over()` is true or `want.until` has come, unless the attempt ends first."""
        session, branch = self._session, _running_task()
        while not over() and (left := self._seconds_to(want.until)) > 0:
            self._task._check_open("a wait")
            self._wants[branch], self._active_at = want, session.loop.time()
            if self._watching is None or self._watching.done():
                self._watching = asyncio.create_task(self._watch())
            try:
                with tracing.wait(self._task, want), suppress(TimeoutError):
                    async with asyncio.timeout(None if left == inf else left):
                        while not over():
                            await session.watcher.changed(want.tasks[-1] if want.tasks else None)
            except asyncio.CancelledError:
                if self.blocking:
                    self.check()
                raise
            finally:
                del self._wants[branch]
                self._active_at = session.loop.time()

    async def unwind(self) -> None:
        """After a handler that waits has ended: let its branches end, and free its leases."""
        if self.message is not None and not self.blocking:
            self._root.uncancel()
        if left := [branch for branch in self._unwinding if branch is not self._root]:
            await asyncio.wait(left, timeout=CLOSE_TIMEOUT_SECONDS)
        for holding in self._leases():
            self._session.leases.release_in_background(holding)

    def _seconds_to(self, until: int | None) -> float:
        return inf if until is None else (until - self._session.reader.log_time()) / SECOND

    def _leases(self) -> list[LeaseState]:
        holdings = self._session.leases.holdings.values()
        return [each for each in holdings if each.context.get(TASK) is self._task]

    async def _watch(self) -> None:
        loop, running, was_idle = self._session.loop, self._task._running, False
        while self._wants:
            quiet = loop.time() - self._active_at
            pause = min(max(quiet / 2, _SETTLE_SECONDS), _MAX_PAUSE_SECONDS)
            await asyncio.sleep(_SETTLE_SECONDS if was_idle else pause)
            if running:
                await running.wait_for_all()
                self._active_at, was_idle = loop.time(), False
            elif self._wants:
                # Twice, since a branch that is just being woken can look idle once.
                idle = self._should_suspend() and loop.time() - self._active_at >= _SETTLE_SECONDS
                if idle and was_idle:
                    return self._suspend()
                if was_idle := idle:
                    await self._note_caught_errors()

    async def _note_caught_errors(self) -> None:
        """Or a step that failed in another branch would run again, only because this one waits."""
        task = self._task
        reached = self.reached or min(task._in_use, default="")  # or a step waits out a RetryLater
        with suppress(RoomlogError):  # whatever stops this stops the `task.wait` too
            await task._branches.go_on_to(reached, task._task.steps)

    def _should_suspend(self) -> bool:
        now, leases = self._session.loop.time(), self._leases()
        quiet = now - self._active_at
        if now + 2 * _MAX_PAUSE_SECONDS >= self._due and quiet >= (self._due - self._began) / 4:
            return True  # or the wait would cost an attempt
        if not all(lease.usable for lease in leases):  # a branch has a place in a queue
            return False
        if not leases and self._may_stay(now, quiet):
            return False
        return quiet >= _PATIENCE_SECONDS or not self._at_work()

    def _may_stay(self, now: float, quiet: float) -> bool:
        stay = _STAY_SECONDS - quiet
        # Waits must not use up the time limit, which is for the steps that follow them.
        if stay <= 0 or now + stay - self._began > (self._due - self._began) / 10:
            return False
        soon = any(
            want != Want(until=want.until) or self._seconds_to(want.until) <= stay
            for want in self._wants.values()
        )
        return soon and not self._slot_wanted()

    def _at_work(self) -> bool:
        """Whether a branch is outside any step and any wait, and may go on by itself."""
        for each in asyncio.all_tasks():
            context = context_of(each)
            if context is not None and context.get(TASK) is self._task and not context.get(STEP):
                self._branches.add(each)
        idle = {_running_task(), *self._wants}
        if self.blocking and not self._branches.isdisjoint(self._wants):
            idle.add(self._root)  # it awaits the handler's thread, which is in a wait
        others = {self._root, *self._branches} - idle
        return any(not each.done() and not only_joins(each) for each in others)

    def _suspend(self) -> None:
        if self._at_work():
            text = "task %r is suspended with a branch at work outside any step; put that in a step"
            logger.warning(text, self._task.id)
        self.message = self._any_of(self._wants.values())
        self._task._running.closed = True
        self._unwinding = list(self._wants)
        if self.blocking:
            self._cancel_waits()
        else:
            self._root.cancel()

    def _cancel_waits(self) -> None:
        for branch in self._wants:
            if not branch.cancelling():
                branch.cancel()

    def _any_of(self, wants: Collection[Want]) -> Fields:
        """One message that wakes the task no later than any one of `wants` would."""
        known = self._session.state.tasks
        groups = [
            [
                name
                for name in want.tasks
                if name in known and known[name].state not in FINISHED_STATES
            ]
            for want in wants
            if want.tasks
        ]
        # No group is finished before a part of it is, so a part can stand for it.
        parts = [group[: max(1, _MAX_LISTED // len(groups))] for group in groups]
        lists = {
            "tasks": [name for part in parts for name in part],
            "signals": [want.signal for want in wants if want.signal],
            "decisions": [want.decision for want in wants if want.decision],
            "barriers": [want.barrier for want in wants if want.barrier],
        }
        times = [want.until for want in wants if want.until is not None]
        fields = compose(wire.TaskWait, task_id=self._task.id, token=self._task.token)
        # A suspension ends a branch's place in a queue, and nothing would wake the task for it.
        if not all(parts) or not all(lease.usable for lease in self._leases()):
            return fields | {"seconds": 0}
        for key, names in lists.items():
            if unique := tuple(dict.fromkeys(names)):
                fields[key] = unique[:_MAX_LISTED]
            if len(unique) > _MAX_LISTED:
                times.append(self._session.reader.log_time() + _OVERFLOW_SECONDS * SECOND)
        if len(parts) > 1:
            fields["quorum"] = min(map(len, parts))
        if times:
            fields["until"] = format_time(min(times))
        return fields


def _running_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task is not None
    return task
