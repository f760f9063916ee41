"""Runs one attempt at a task: its handler, then the end of its steps, then one last message."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from roomlog.agents._session.lease_manager import CLOSE_TIMEOUT_SECONDS, LeaseState
from roomlog.agents._session.session import Session
from roomlog.agents.errors import GiveUp, LeaseLost, NeedsUpgrade, Park, RetryLater
from roomlog.agents.held import CancelOnLoss
from roomlog.agents.tasks.attempt import Task
from roomlog.agents.tasks.failures import HandBack, cause_of, describe_error
from roomlog.agents.values import Fields, compose, copy_of, to_logged
from roomlog.bus.errors import LogUnreachable, ValueLost
from roomlog.bus.values import refs_in
from roomlog.protocol import messages as wire
from roomlog.protocol import model

_NO_LIMIT = nullcontext()

logger = logging.getLogger("roomlog")


class StopEvent(Protocol):
    """An `asyncio.Event`, a `threading.Event`, or anything like them."""

    def is_set(self) -> bool:
        """Whether the worker should stop."""


@dataclass(frozen=True)
class WorkerOptions:
    """The arguments of `Room.work`, checked."""

    handler: Callable[[Task], Awaitable[Any]]
    concurrency: int
    capabilities: tuple[str, ...]
    lease_seconds: float
    time_limit_seconds: float | None
    payload_model: Any
    returns: Any
    adopt: bool
    max_tasks: int | None
    idle_seconds: float | None
    stop: StopEvent | None
    grace_seconds: float | None
    strict_steps: bool


class AttemptRunner:
    """Owns one attempt, from its grant to the message that ends its lease.

    However the handler ends, the order is the same. Its outcome picks the last message, no further
    step may start, the running steps end, and only then is that message sent. So the next attempt
    does not run beside a step of this one, unless the lease was lost or a limit has passed: the
    time limit and one lease more, or a short wait when the worker stops.
    """

    def __init__(
        self,
        session: Session,
        options: WorkerOptions,
        holding: LeaseState,
        task: model.Task,
        stopping: Callable[[], bool],
        slot_wanted: Callable[[], bool] = bool,
    ) -> None:
        self._session, self._options, self._holding = session, options, holding
        self._stopping, self._slot_wanted = stopping, slot_wanted
        self._limit = limit = asyncio.timeout(options.time_limit_seconds)
        # Not a method, since the task would then be in a cycle with this runner.
        self._interrupted: Callable[[], bool] = lambda: stopping() or limit.expired()
        self._task = Task(session, holding, task, self._interrupted, strict=options.strict_steps)
        self._report: Fields | None = None  # stays None if the lease's loss ends the attempt
        self._cut_offs: list[asyncio.TimerHandle] = []
        self._stop_wait = CLOSE_TIMEOUT_SECONDS

    async def run(self) -> None:
        """Run the attempt and report it. To stop it, call `expect_stop` and cancel this."""
        try:
            task = self._task._task
            if task.payload_ref or ((task.steps or task.late_results) and any(refs_in(task))):
                with CancelOnLoss(self._session, self._holding):
                    await self._task._fetch_values()
        except (LeaseLost, LogUnreachable):  # the pool gives back what is left of the lease
            return
        except ValueLost as error:
            self._report = self._failure(error)
        else:
            self._report = self._outcome_without_handler()
        if self._report is None:
            if (due := self._limit.when()) is not None:
                self._cut_off_at(due + self._holding.length)
            try:
                await self._handle()
            finally:
                for timer in self._cut_offs:
                    timer.cancel()
        if self._report is not None:
            await self._send(self._report)

    def expect_stop(self, *, wait_for_steps: bool) -> None:
        """The worker is about to cancel this attempt."""
        if not wait_for_steps:
            self._stop_wait = 0
        self._cut_off_at(self._session.loop.time() + self._holding.length)

    def _outcome_without_handler(self) -> Fields | None:
        task, options = self._task, self._options
        for late in task.late_results if options.adopt else ():
            done = {name for name, step in task.steps.items() if step.status == "succeeded"}
            if late.step is None and done.issuperset(task.required_steps):
                return task._complete_message(late.result)
        if options.payload_model is not None:
            try:
                task.payload = copy_of(task.payload, options.payload_model)
            except ValueError as error:
                return task._fail_message(describe_error(error)) | {"retry": False}
        return None

    async def _handle(self) -> None:
        steps, suspension = self._task._running, self._task._suspension
        try:
            with CancelOnLoss(self._session, self._holding):
                async with self._limit:
                    await self._call_handler()
                    await steps.finish()
        except (Exception, asyncio.CancelledError) as error:
            self._report = self._report or suspension.message or self._failure(error)
        steps.cancel()
        # A thread cannot be cancelled. Past the time limit, `_cut_off` ends this wait.
        if steps and not self._holding.ended:
            with suppress(LeaseLost, TimeoutError), CancelOnLoss(self._session, self._holding):
                async with asyncio.timeout(self._stop_wait if self._stopping() else None):
                    await steps.finish()
        if self._report is not None and _is_wait(self._report):
            with suppress(asyncio.CancelledError):  # the worker stops: the wait is still sent
                await suspension.unwind()

    async def _call_handler(self) -> None:
        task = self._task
        try:
            handler, due = self._options.handler, self._limit.when()
            result = await task._suspension.run_handler(handler, self._slot_wanted, due)
            if task._suspension.message is not None:  # whatever it made of its suspension
                raise asyncio.CancelledError
            if (kind := self._options.returns) is not None:
                with suppress(ValueError):  # its readers name the type, so it need not be this one
                    result = to_logged(result, kind, where="a task's result")
            self._report = task._complete_message(result)
        except (KeyboardInterrupt, GeneratorExit, asyncio.CancelledError):
            raise
        except BaseException as error:  # sys.exit() too: one task must not end its worker
            task._running.closed = True
            self._report = task._suspension.message or self._failure(cause_of(error))
            if self._report is not None and _is_wait(self._report):
                return
            try:
                if not self._interrupted() and not self._holding.ended:
                    await task._branches.on_failure(error)
                    await task._waits.on_failure(error)
            except Park as off_branch:
                self._report = self._failure(off_branch)
        if self._interrupted() or self._holding.ended:  # the handler swallowed its cancellation
            raise asyncio.CancelledError

    def _failure(self, error: BaseException) -> Fields | None:
        task, holding = self._task, self._holding
        if isinstance(error, Park | ValueLost):  # another attempt would find it lost too
            return task._fail_message(str(error)) | {"park": True}
        if isinstance(error, RetryLater):
            if self._session.state.protocol > 1:
                return compose(
                    wire.TaskWait, task_id=task.id, token=task.token, seconds=error.seconds
                )
            error = NeedsUpgrade("RetryLater")
        if isinstance(error, GiveUp | NeedsUpgrade):
            return task._fail_message(str(error)) | {"retry": False}
        self._session.leases.check_expiry(holding)
        if holding.ended and isinstance(error, LeaseLost):
            return None
        timed_out = self._limit.expired()
        if isinstance(error, HandBack) or (self._stopping() and not timed_out):
            return holding.release_message(refund=True)
        text = self._overrun() if timed_out else describe_error(error)
        logger.warning("task %r failed: %r", task.id, text, exc_info=not timed_out)
        return task._fail_message(text)

    async def _send(self, report: Fields) -> None:
        session, task = self._session, self._task
        session.leases.expect_release(self._holding)
        # Sent even if the lease has gone: the room keeps the result for the next holder.
        with suppress(LogUnreachable, TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS) if self._stopping() else _NO_LIMIT:
                try:
                    verdict = await session.outbox.request(report, None, persist=True)
                    refused_wait = _is_wait(report) and not verdict.ok and not self._holding.ended
                    if verdict.code != "missing_evidence" and not refused_wait:
                        return
                    report = task._fail_message(verdict.detail or "")
                except ValueError as error:  # a retry would repeat the work, and end the same way
                    text = f"its handler succeeded, but its result cannot be sent: {error}"
                    report = task._fail_message(text) | {"retry": False}
                await session.outbox.request(report, None, persist=True)

    def _overrun(self) -> str:
        return f"it ran past its time limit of {self._options.time_limit_seconds:g} s"

    def _cut_off_at(self, when: float) -> None:
        self._cut_offs.append(self._session.loop.call_at(when, self._cut_off))

    def _cut_off(self) -> None:
        """It was cancelled a lease ago, and the handler or a step is still running."""
        holding = self._holding
        if holding.ended:
            return
        if self._limit.expired():
            text = f"{self._overrun()}, and did not stop when it was cancelled"
            report = self._task._fail_message(text)
        else:
            text, report = "its worker stopped", holding.release_message(refund=True)
        self._session.leases.abort(holding, text)
        self._session.outbox.send_nowait(self._report or report, holding.length)
        self._report = None


def _is_wait(report: Fields) -> bool:
    return bool(report["type"] == "task.wait")
