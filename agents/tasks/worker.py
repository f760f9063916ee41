"""A worker pool: claims tasks, runs a handler on each once it is granted, and reports (rule A1)."""

import asyncio
import logging
from collections.abc import Mapping
from contextvars import copy_context

from roomlog.agents import tracing
from roomlog.agents._session.lease_manager import LeaseState
from roomlog.agents._session.outbox import RESEND_SECONDS
from roomlog.agents._session.session import Session
from roomlog.agents._session.task_set import TaskSet
from roomlog.agents._session.timer import Timer
from roomlog.agents.log_records import running
from roomlog.agents.tasks.claim_backoff import ClaimBackoff
from roomlog.agents.tasks.runner import AttemptRunner, StopEvent, WorkerOptions
from roomlog.agents.values import compose
from roomlog.bus.errors import LogUnreachable
from roomlog.bus.reader import Listener
from roomlog.protocol import messages as wire
from roomlog.protocol import model
from roomlog.protocol.rules.claims import next_task

_MAX_CLAIMS_IN_FLIGHT = 64
_STOP_POLL_SECONDS = 0.05
_SUSPECT_PATIENCE_LEASES = 10
_LOST_RACE = ("no_task", "taken", "not_open", "held", "unknown_task", "not_your_turn")

logger = logging.getLogger("roomlog")


class WorkerPool(Listener):
    """Owns the claims and handlers of one `Room.work` call.

    A handler starts only after its claim is granted, at most `concurrency` run at once, and every
    claim ends in a result, a failure or a release, unless its lease was lost first. A pool that
    stops, for whatever reason, hands its tasks back with their attempts refunded.
    """

    def __init__(self, session: Session, by_name: Mapping[str | None, WorkerOptions]) -> None:
        self._session = session
        self._by_name = by_name  # they differ only in the handler and its types
        self._options = options = next(iter(by_name.values()))
        self._names = tuple(name for name in by_name if name is not None)
        self._own_name = None if self._names else getattr(options.handler, "__name__", None)
        self._backoff = ClaimBackoff(session, options.capabilities, self._names)
        self._slots = TaskSet(self._stop_with)
        self._timer = Timer(self.on_batch)
        self._over: asyncio.Future[Exception | None] = session.loop.create_future()
        self._busy = 0  # slots in use, from their claim to their last message
        self._claiming = 0
        self._window = 1  # claims allowed in flight: one more for each win, and 1 after a loss
        self._started = 0
        self._running: dict[AttemptRunner, model.Task] = {}
        self._passed_over: dict[str, float] = {}  # since when each suspect has waited for this pool
        self._alone = False  # a task that may have crashed its last worker runs: start no other
        self._idle_since = session.loop.time()
        self._draining = False
        self._grace = Timer(self._end_grace)
        self._context = copy_context()  # each handler gets a copy of the caller's context

    async def run(self) -> int:
        """Work until a limit is reached or the room is left. Returns how many tasks it started."""
        session = self._session
        if session.reader.error is not None:
            raise session.reader.error
        session.presence.pools.append((self._options.capabilities, self._names))
        session.reader.listen(self)
        session.pools.append(self)
        try:
            session.outbox.send_nowait(session.presence.message(), session.timeout)
            if self._options.stop is not None:
                self._slots.spawn(self._drain_on(self._options.stop))
            self.on_batch()
            if (error := await self._over) is not None:
                raise error
        finally:
            session.reader.ignore(self)
            session.presence.pools.remove((self._options.capabilities, self._names))
            await self.stop()
            session.pools.remove(self)
            if not session.leaving:
                session.outbox.send_nowait(session.presence.message(), session.timeout)
        return self._started

    def drain(self) -> None:
        """Claim nothing more, and end once the tasks in hand have, or the grace period has."""
        if not self._draining and self._options.grace_seconds is not None:
            self._grace.schedule_by(self._session.loop.time() + self._options.grace_seconds)
        self._draining = True
        self.on_batch()

    async def _drain_on(self, stop: StopEvent) -> None:
        if isinstance(stop, asyncio.Event):
            await stop.wait()
        else:
            while not stop.is_set():  # another thread or process sets it
                await asyncio.sleep(_STOP_POLL_SECONDS)
        self.drain()

    def _takes_tasks(self) -> bool:
        stop = self._options.stop
        return not (self._draining or self._over.done() or (stop is not None and stop.is_set()))

    def _wants_slot(self) -> bool:
        """Whether a handler that waits should give up its slot at once."""
        if not self._takes_tasks():
            return True
        full = self._alone or self._busy >= self._options.concurrency
        return full and self._backoff.offer()[0] is not None

    def _end_grace(self) -> None:
        for runner in self._running:
            runner.expect_stop(wait_for_steps=False)
        self._stop_with(None)

    async def stop(self) -> None:
        """Cancel the running handlers, and wait until their tasks are handed back."""
        self._stop_with(None)
        for runner in self._running:
            runner.expect_stop(wait_for_steps=True)
        await self._slots.stop()

    def _stop_with(self, error: Exception | None) -> None:
        self._timer.stop()
        self._grace.stop()
        if not self._over.done():
            self._over.set_result(error)

    def on_failure(self, error: Exception) -> None:
        self._stop_with(error)

    def on_batch(self) -> None:
        self._claim_more(just_freed=False)

    def _claim_more(self, *, just_freed: bool) -> None:
        options = self._options
        free = min(options.concurrency - self._busy, self._window - self._claiming)
        if options.max_tasks is not None:
            free = min(free, options.max_tasks - self._started - (self._busy - len(self._running)))
            if self._started >= options.max_tasks and not self._busy:
                self._stop_with(None)
        if self._draining and not self._running:
            self._stop_with(None)
        if free <= 0 or self._alone or not self._takes_tasks():
            return
        task, backlog = self._backoff.offer()
        if task is not None and self._running and not self._may_join(task):
            task, backlog = self._backoff.first_that(self._may_join), 1
        if task is None:
            self._warn_of_named_tasks()
            self._stop_if_idle()
        elif backlog > self._claiming:
            turn = self._backoff.turn(task, backlog, just_freed=just_freed)
            if _may_be_poison(task):
                free, backlog = (0 if self._busy > len(self._running) else 1), 1
            for _ in range(min(free, backlog - self._claiming)):
                turn = max(turn, self._backoff.after_outage(task, self._busy, options.concurrency))
                if turn > self._session.loop.time():
                    self._timer.schedule_by(turn)
                    return
                self._busy += 1
                self._claiming += 1
                serving = self._serve(task.id if backlog == 1 else None)
                self._slots.spawn(serving, self._context.copy())

    def _warn_of_named_tasks(self) -> None:
        """`submit(f)` beside `work(f)`, where `work([f])` was meant, would wait in silence."""
        name, state = self._own_name, self._session.state
        if name is None or next_task(state, self._options.capabilities, (name,)) is None:
            return
        self._own_name = None  # look once
        served = any(name in names for _, names in self._session.presence.pools) or any(
            name in member.names and state.is_live(agent, state.clock)
            for agent, member in state.members.items()
        )
        if not served:
            logger.warning(
                "a task called %r is open, but a lone handler takes only tasks with no name: "
                "pass it in a list, as in work([handler]), or give `roomlog work` a --name",
                name,
            )

    def _stop_if_idle(self) -> None:
        if self._options.idle_seconds is not None and not self._busy:
            until = self._idle_since + self._options.idle_seconds
            if self._session.loop.time() >= until:
                self._stop_with(None)
            self._timer.schedule_by(until)

    async def _serve(self, task_id: str | None) -> None:
        session, holding, runner = self._session, LeaseState("a task"), None
        try:
            task_id = await self._claim(holding, task_id)
            if task_id is not None and self._admit(task := session.state.tasks[task_id]):
                options = self._by_name[task.name]
                runner = AttemptRunner(
                    session, options, holding, task, self._over.done, self._wants_slot
                )
                self._started += 1
                self._running[runner] = task
                with running(runner._task), tracing.attempt(runner._task) as span:
                    await runner.run()
                    tracing.note_report(span, runner._report)
        finally:
            session.leases.release_in_background(holding, refund=not runner or self._over.done())
            self._busy -= 1
            if runner is not None:
                del self._running[runner]
                self._alone = False
                self._idle_since = session.loop.time()
        self._claim_more(just_freed=runner is not None)

    def _admit(self, task: model.Task) -> bool:
        """Whether `task` may start now. A claim that names no task can be granted any."""
        if self._alone or not self._takes_tasks() or (self._running and not self._may_join(task)):
            return False
        self._alone = not self._running and _may_be_poison(task)
        self._passed_over.pop(task.id, None)
        return True

    def _may_join(self, task: model.Task) -> bool:
        """Whether `task` may start beside the running ones.

        A suspect waits for an idle pool while others go ahead. So that it cannot starve, after a
        while it may join neighbours that would all have an attempt left if it killed them.
        """
        if not _may_be_poison(task):
            return True
        now, tasks = self._session.loop.time(), self._session.state.tasks
        if task.id not in self._passed_over:
            waiting = self._passed_over.items()
            self._passed_over = {name: since for name, since in waiting if name in tasks}
        waited = now - self._passed_over.setdefault(task.id, now)
        return waited >= _SUSPECT_PATIENCE_LEASES * self._options.lease_seconds and all(
            each.attempts < each.max_attempts for each in self._running.values()
        )

    async def _claim(self, holding: LeaseState, task_id: str | None) -> str | None:
        session, options = self._session, self._options
        fields = compose(wire.TaskClaim, lease_seconds=options.lease_seconds)
        fields["capabilities"] = options.capabilities
        if self._names:
            fields["names"] = self._names
        if task_id is not None:
            fields["task_id"] = task_id
        try:
            if await self._backoff.wait_while_behind(options.lease_seconds):
                self._idle_since = session.loop.time()  # there was a task all along
                if not self._still_wants(task_id):
                    return None
            verdict = await session.leases.request(holding, fields, None)
        except LogUnreachable:
            return None
        finally:
            self._claiming -= 1
        if not verdict.ok or verdict.task_id is None:
            self._window = 1
            if verdict.code not in _LOST_RACE:  # asking again at once would get the same answer
                logger.warning("%s cannot claim: %r", session.agent, verdict.detail)
                await asyncio.sleep(RESEND_SECONDS)
            return None
        self._window = min(self._window + 1, _MAX_CLAIMS_IN_FLIGHT)
        self._claim_more(just_freed=False)
        if await session.leases.wait_granted(holding):
            return verdict.task_id
        if not holding.token:
            self._backoff.deprioritize(verdict.task_id)
        return None

    def _still_wants(self, task_id: str | None) -> bool:
        """Whether a claim that was put off is still worth sending."""
        tasks = self._session.state.tasks
        gone = task_id is not None and (task_id not in tasks or tasks[task_id].state != "open")
        return self._takes_tasks() and not gone and self._backoff.offer()[0] is not None


def _may_be_poison(task: model.Task) -> bool:
    """Its last worker died, and one attempt is left.

    That attempt runs alone, or a task that kills its workers would take its neighbours with it.
    """
    ended = task.attempts - (task.state == "running")
    if not ended or ended != task.max_attempts - 1:
        return False
    outcomes = [each.outcome for each in task.history if each.counted and each.outcome != "running"]
    return outcomes[-1:] == ["lapsed"]
