"""A task as its handler sees it: one attempt, made of durable steps."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Unpack, overload

from roomlog.agents import tracing, values
from roomlog.agents._session import fetching, threads
from roomlog.agents._session.lease_manager import LeaseState
from roomlog.agents._session.session import Session
from roomlog.agents.barriers import Barrier, Passage
from roomlog.agents.decisions import Decision
from roomlog.agents.errors import GiveUp, NeedsUpgrade, Park, Refused, RetryLater, TaskFailed
from roomlog.agents.held import LeaseHandle
from roomlog.agents.tasks.announcing import TaskOptions
from roomlog.agents.tasks.arguments import ArgumentCheck, digest
from roomlog.agents.tasks.branches import Branches
from roomlog.agents.tasks.children import Children
from roomlog.agents.tasks.current import INNER_LABELS, STEP
from roomlog.agents.tasks.definitions import AnyHandler, AsyncHandler, P, Payload, R, SyncHandler
from roomlog.agents.tasks.failures import Misuse, describe_error, fit_text
from roomlog.agents.tasks.handle import TaskHandle
from roomlog.agents.tasks.running_steps import RunningSteps
from roomlog.agents.tasks.step_types import typed_step
from roomlog.agents.tasks.suspension import Suspension, Want
from roomlog.agents.tasks.task_values import TaskValues
from roomlog.agents.tasks.waits import Waits
from roomlog.agents.values import Fields, check_model, compose, copy_of, returned_model, to_json
from roomlog.protocol import messages as wire
from roomlog.protocol import model
from roomlog.protocol.codec import InvalidMessage
from roomlog.protocol.rules.attempts import MAX_STEPS
from roomlog.protocol.times import format_time, micros, parse_time
from roomlog.protocol.verdicts import LateResult, Step, Verdict

if TYPE_CHECKING:
    from roomlog.agents.room import Room

Reconcile = Callable[[str], Any]


class Task(LeaseHandle, Generic[Payload]):
    """One attempt at a task, as its handler gets it.

    It has `id`, `name`, `parent`, `meta`, `payload`, `attempt` (from 1), `resources`,
    `required_steps` and `token`. A step's start is in the log before its effect runs, so a later
    attempt knows what may have happened. A task that waits gives up its worker, and later runs from
    the top: its steps, spawns and waits then replay.
    """

    def __init__(
        self,
        session: Session,
        holding: LeaseState,
        task: model.Task,
        interrupted: Callable[[], bool] = bool,
        *,
        strict: bool = False,
    ) -> None:
        super().__init__(session, holding)
        self._known = task
        self._in_use: set[str] = set()
        self._writers: dict[str, Callable[[Any], Any]] = {}  # each step's result to its JSON
        self._interrupted = interrupted  # whether the worker is cancelling this attempt
        self._running = RunningSteps()
        self._strict, self._granted_at = strict, session.state.position
        self._suspension = Suspension(self)
        self._waits = Waits(self)
        self._given: object = None  # what the handler was given, if not this object
        self._usage: dict[str, dict[str, int]] = {}  # by step, until it is logged
        self._emitted = 0
        self._values = TaskValues(session)
        self.id = task.id
        self.name = task.name
        self.parent = task.parent
        self.meta: Any = copy_of(tracing.own_meta(task.meta))
        self.payload: Payload = copy_of(task.payload)
        self.attempt = task.attempts
        self.resources = task.resources
        self.required_steps = task.required_steps

    @cached_property
    def _branches(self) -> Branches:
        return Branches(self)

    @cached_property
    def _children(self) -> Children:
        return Children(self)

    @cached_property
    def _arguments(self) -> ArgumentCheck:
        return ArgumentCheck(self._session, self._known, self._granted_at, strict=self._strict)

    @property
    def _task(self) -> model.Task:
        """A handler's thread may ask, so this must open no page."""
        return self._session.state.decoded_tasks.get(self.id, self._known)

    @cached_property
    def room(self) -> "Room":
        """The room, as this task's worker has joined it."""
        from roomlog.agents.room import Room

        return Room(self._session)

    @property
    def steps(self) -> dict[str, Step]:
        """The latest status and result of each step, from this attempt and earlier ones."""
        return self._values.steps(self._task)

    @property
    def late_results(self) -> list[LateResult]:
        """Results sent after their holder's lease ended. One with no `step` is the task's own."""
        return self._values.late_results(self._task)

    async def _fetch_values(self) -> None:
        """Before the handler runs, since it reads them without waiting. Raises `ValueLost`."""
        await self._values.load(self._task)
        if (ref := self._task.payload_ref) is not None:
            self.payload = await fetching.value_of(self._session, None, ref, forever=True)

    def key(self, step: str) -> str:
        """An idempotency key for an outside service: the same on every attempt at this step."""
        room = self._session.state.settings.room_id or self._session.reader.log.room
        return sha256(to_json([room, self.id, step])).hexdigest()[:32]

    @typed_step
    async def step(
        self,
        name: str,
        effect: Callable[..., Any],
        /,
        *args: Any,
        reconcile: Callable[[str], Any] | None = None,
        once: bool = False,
        returns: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Log the start, run `effect(*args, **kwargs)`, log its result and return it.

        A step that has succeeded, even too late, is not run again. One that started and never
        succeeded may have had its effect. Then `reconcile(key)` is asked: it returns the result
        if the effect happened, and None or False if not. With no `reconcile`, the effect runs
        again, unless `once` is set: that parks the task for a person.

        If the handler catches the step's error and starts another step, later attempts get that
        error again, without the effect. The attempt does not end while a step is running.

        The result comes back as the type `returns`, which defaults to `effect`'s return annotation,
        or else as JSON. One that would come back as another value parks the task.
        """
        if not callable(effect):
            raise TypeError(
                f"step {name!r} needs a function and its arguments, not a call's result"
            )
        check_model("returns", returns)
        if name in self._in_use:
            raise ValueError(f"step {name!r} is used twice in task {self.id}: name each step apart")
        self._check_open(f"step {name}")
        self._waits.went_on()
        kind = returned_model(effect) if returns is None else returns
        self._writers[name] = partial(values.to_logged, kind=kind, where=values.result_of(effect))
        self._in_use.add(name)
        try:
            result = await self._persevere(name, partial(effect, *args, **kwargs), reconcile, once)
        except BaseException:
            self._in_use.discard(name)
            raise
        # A step that a person marked as succeeded has no result, whatever its type.
        return None if result is None else copy_of(result, kind)

    def add_usage(self, **amounts: int) -> None:
        """In a step's effect: count what it spent, as in `add_usage(input_tokens=812)`.

        It is logged with the step's end, and summed for the task and its ancestors. A protocol 1
        room keeps none.
        """
        if (step := STEP.get()) is None:
            raise Misuse("add_usage is for use inside a step's effect")
        usage = self._usage.get(step, {})
        values.check_message(self._step_message(step, "failed", None) | {"usage": usage | amounts})
        self._usage[step] = usage | {
            unit: min(usage.get(unit, 0) + amount, wire.MAX_INTEGER)
            for unit, amount in amounts.items()
        }

    @overload
    async def spawn(
        self,
        handler: "AsyncHandler[P, R]",
        payload: P = ...,
        *,
        key: str | int,
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[R]: ...
    @overload
    async def spawn(
        self,
        handler: "SyncHandler[P, R]",
        payload: P = ...,
        *,
        key: str | int,
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[R]: ...
    @overload
    async def spawn(
        self, handler: str, payload: Any = None, *, key: str | int, **options: Unpack[TaskOptions]
    ) -> TaskHandle[Any]: ...
    async def spawn(
        self,
        handler: AnyHandler | str,
        payload: Any = None,
        *,
        key: str | int,
        **options: Unpack[TaskOptions],
    ) -> TaskHandle[Any]:
        """Submit a child, with the keywords of `Room.submit`. `key` tells it from its siblings.

        On replay it gives the same child. A child inherits `priority` and `meta`, and is cancelled
        with this task.
        """
        return await self._children.spawn(handler, payload, key, options)

    @overload
    async def gather(
        self, tasks: Iterable[TaskHandle[R]], *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    async def gather(
        self, tasks: Iterable[TaskHandle[R]], *, return_exceptions: bool
    ) -> list[R | TaskFailed]: ...
    async def gather(
        self, tasks: Iterable[TaskHandle[Any]], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Wait, without a worker, until all of `tasks` have finished; give their results.

        Then the first that failed raises `TaskFailed`. With `return_exceptions` each such error
        takes its task's place in the list.
        """
        return await self._waits.gather(tasks, return_exceptions)

    @overload
    async def wait_for(self, what: TaskHandle[R]) -> R: ...
    @overload
    async def wait_for(self, what: Decision) -> str: ...
    @overload
    async def wait_for(self, what: Barrier) -> Passage: ...
    async def wait_for(self, what: TaskHandle[Any] | Decision | Barrier) -> Any:
        """As `what.result()`, but it holds no worker, and ends the same way on replay."""
        return await self._waits.wait_for(what)

    async def sleep(self, name: str, seconds: float) -> None:
        """Wait, without a worker, until `seconds` after this sleep was first reached."""
        await self._waits.sleep(name, seconds)

    @overload
    async def receive(
        self, name: str, model: type[R], *, within_seconds: float | None = None
    ) -> R: ...
    @overload
    async def receive(
        self, name: str, model: object = None, *, within_seconds: float | None = None
    ) -> Any: ...
    async def receive(
        self, name: str, model: Any = None, *, within_seconds: float | None = None
    ) -> Any:
        """Wait, without a worker, for the next signal called `name`; return its payload as `model`.

        Raises `TimeoutError` after `within_seconds`. A payload that is no `model` raises a
        `ValueError`, which parks the task unless it is caught.
        """
        return await self._waits.receive(name, model, within_seconds)

    async def emit(self, update: Any) -> None:
        """Report progress to readers of `updates()`. A replay does not send it again."""
        self._check_open("an update")
        fields = compose(wire.TaskUpdate, task_id=self.id, token=self.token, payload=update)
        if STEP.get() is None:  # an effect does not replay, so it would put the count out
            fields["sequence"] = self._emitted = self._emitted + 1
            if self._emitted <= self._task.update_sequence:
                return
        verdict = await self._session.outbox.request(fields, None)
        if not verdict.ok and verdict.code != "already_exists":
            self._raise_refusal(verdict)

    def _check_open(self, what: str) -> None:
        self._suspension.check()
        self.check()
        if self._running.closed:
            raise self._holding.loss(f"its handler has ended, so {what} may not start")

    async def _reach(self, name: str, what: str, *, new: bool) -> None:
        """The handler is at a spawn or a wait, which keeps it on its branch like a step."""
        self._check_open(what)
        if self._session.state.protocol == 1:
            raise NeedsUpgrade(what)
        self._waits.went_on()
        await self._branches.reach(name, new=new)
        await self._branches.go_on_to(name, self._task.steps)

    async def _persevere(
        self, name: str, effect: partial[Any], reconcile: Reconcile | None, once: bool
    ) -> Any:
        """Resolve the step, waiting out each `RetryLater` of its effect."""
        nested = STEP.get() is not None  # then the outer step waits
        while True:
            if (until := _retry_at(self._task.steps.get(name))) is not None and not nested:
                await self._suspension.wait(Want(until=until))
                self._check_open(f"step {name}")
            call = self._running.begin_call()
            try:
                return await self._resolve(name, effect, reconcile, once)
            except RetryLater:
                if nested or _retry_at(self._task.steps.get(name)) in (None, until):
                    raise
            finally:
                self._running.end_call(call)

    async def _resolve(
        self, name: str, effect: partial[Any], reconcile: Reconcile | None, once: bool
    ) -> Any:
        await self._running.wait_for(name)
        await self._branches.enter(name, self._task.steps)
        earlier = self._task.steps.get(name)
        if _retry_at(earlier) is not None:
            earlier = None  # its effect said that nothing happened
        arguments = digest(effect, self.key(name)) if effect.args or effect.keywords else None
        if earlier is not None and earlier.status == "succeeded":
            await self._arguments.check(name, arguments)
            return await self._values.result_of(earlier)
        for late in self._task.late_results:
            if late.step == name:
                await self._arguments.check(name, arguments)
                return await self._log(name, "succeeded", await self._values.result_of(late))
        if earlier is not None and reconcile is not None:
            found = await threads.call(reconcile, self.key(name))
            if found is not None and found is not False:
                await self._arguments.check(name, arguments)
                return await self._succeed(name, found)
        elif earlier is not None and earlier.status == "started" and once:
            # A retry runs every step in doubt again, so the error names them all.
            doubts = (n for n, s in self._task.steps.items() if s.status == "started" and n != name)
            others = "".join(f"; so may {other}" for other in doubts)
            raise Park(f"step {name} was started by {earlier.by} and may have happened{others}")
        await self._branches.go_on_to(name, self._task.steps)
        began = self._session.loop.time()
        await self._log(name, "started", arguments)
        self.check()
        try:
            with _Inside(name), tracing.step(self, name):
                result = await self._run(name, effect)
        except RetryLater as later:
            note: Any = describe_error(later)
            if self._session.state.protocol > 1:
                until = self._session.reader.log_time() + micros(later.seconds)
                note = {"retry_at": format_time(until)}
            await self._log(name, "failed", note)
            raise
        except (Exception, asyncio.CancelledError) as error:
            # An error does not prove that nothing happened, so a once-only step stays in doubt.
            in_doubt = once or isinstance(error, asyncio.CancelledError)
            if not in_doubt:
                await self._log(name, "failed", describe_error(error))
            elif name in self._usage and isinstance(error, Exception):
                await self._log(name, "started", arguments)
            # No branch that leaves out a required step can complete the task.
            if not self._interrupted() and name not in self.required_steps:
                took = self._session.loop.time() - began
                self._branches.raised(name, error, "started" if in_doubt else "failed", took)
            raise
        try:
            return await self._succeed(name, result)
        except asyncio.CancelledError:
            # The message is still sent, but the attempt must not end before it is in the log.
            # So it waits for a second copy. The room refuses whichever of the two comes last.
            if not self._holding.ended and self._task.steps[name].status != "succeeded":
                self._running.detach(name, self._succeed(name, result))
            raise

    async def _succeed(self, name: str, result: Any) -> Any:
        try:
            return await self._log(name, "succeeded", self._writers[name](result))
        except InvalidMessage as error:  # a retry would repeat the effect, and fail the same way
            raise Park(f"step {name} ran, but its result cannot be logged: {error}") from error

    async def _run(self, name: str, effect: Callable[[], Any]) -> Any:
        if threads.is_async(effect):
            result = effect()
        else:
            thread = threads.in_thread(effect)
            try:
                result = await threads.shield(thread)
            except asyncio.CancelledError:
                self._running.detach(name, self._outlast(name, thread))  # it cannot be stopped
                raise
        try:
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:  # in a parallel step, asyncio would let it end the loop
            raise RuntimeError(f"it raised {error!r}") from error

    async def _outlast(self, name: str, thread: asyncio.Future[Any]) -> None:
        """Log what a step's thread returns after its caller has gone."""
        if inspect.iscoroutine(result := await thread):
            result.close()
        else:
            await self._succeed(name, result)

    def _report_late(self, finished: asyncio.Future[Any]) -> None:
        """Send what a handler's thread returned after it was given up."""
        # What a handler returns once it knows of the loss is how it gave up, not a result.
        if finished.cancelled() or finished.exception() is not None or self._holding.loss_reported:
            return
        if inspect.iscoroutine(result := finished.result()):
            result.close()
            return
        with suppress(ValueError):  # a result that is not JSON: no caller is left to raise at
            self._session.outbox.send_nowait(self._complete_message(result))

    def _complete_message(self, result: Any) -> Fields:
        return compose(wire.TaskComplete, task_id=self.id, token=self.token, result=result)

    def _fail_message(self, error: str) -> Fields:
        return compose(wire.TaskFail, task_id=self.id, token=self.token, error=fit_text(error))

    def _step_message(self, name: str, status: wire.StepStatus, result: Any) -> Fields:
        return compose(
            wire.TaskStep,
            task_id=self.id,
            token=self.token,
            step=name,
            status=status,
            result=result,
        )

    async def _log(self, name: str, status: wire.StepStatus, result: Any = None) -> Any:
        fields = self._step_message(name, status, result)
        # A success may be sent twice, and is applied once.
        usage = self._usage.get(name) if status == "succeeded" else self._usage.pop(name, None)
        if usage and self._session.state.protocol > 1:
            fields["usage"] = usage
        self._values.sending(name, fields)
        # A result is sent even after the lease has gone: the room keeps it for the next holder.
        verdict = await self._session.outbox.request(fields, None, persist=status == "succeeded")
        if not verdict.ok:
            self._raise_refusal(verdict)
        return fields["result"]

    def _raise_refusal(self, verdict: Verdict) -> NoReturn:
        self.check()
        protocol = self._session.state.protocol
        full = protocol > 1 and len(self._task.steps) >= MAX_STEPS[protocol]
        if verdict.code == "limit_exceeded" and full:
            raise GiveUp(
                f"task {self.id} has {MAX_STEPS[protocol]:,} steps, the most that a task can: "
                "spawn children for parts of the work"
            )
        raise Refused(verdict)


class _Inside:
    """Marks the code in its block as the effect of `step`."""

    def __init__(self, step: str) -> None:
        self._step, self._outer, self._labels = step, STEP.get(), INNER_LABELS.get()

    def __enter__(self) -> None:
        STEP.set(self._step)
        INNER_LABELS.set({})

    def __exit__(self, *error: object) -> None:
        STEP.set(self._outer)
        INNER_LABELS.set(self._labels)


def _retry_at(step: model.KeptStep | None) -> int | None:
    """When a step whose effect raised `RetryLater` may run again."""
    if step is not None and step.status == "failed" and isinstance(step.result, dict):
        with suppress(KeyError, TypeError, ValueError):
            return parse_time(step.result["retry_at"])
    return None
