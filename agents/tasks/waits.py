"""A handler's waits, and the steps that make them end the same way on replay (spec section 14)."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from roomlog.agents._session import fetching
from roomlog.agents.barriers import Barrier, Passage
from roomlog.agents.decisions import Decision
from roomlog.agents.errors import BarrierAborted, DecisionFailed, NotFound, TaskFailed
from roomlog.agents.tasks.branches import chain_of
from roomlog.agents.tasks.current import STEP
from roomlog.agents.tasks.failures import (
    MAX_LABEL,
    Misuse,
    UnreadableSignal,
    describe_error,
    fit_label,
)
from roomlog.agents.tasks.handle import TaskHandle
from roomlog.agents.tasks.part import TaskPart
from roomlog.agents.tasks.suspension import Want
from roomlog.agents.values import check_model, check_seconds, compose, copy_of
from roomlog.protocol import messages as wire
from roomlog.protocol import model
from roomlog.protocol.model import FINISHED_STATES, KeptStep
from roomlog.protocol.rules.task_states import ancestors
from roomlog.protocol.times import format_time, micros, parse_time

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task

_HEAD_START = 32  # turns of the event loop


def check_label(what: str, text: object) -> None:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_LABEL:
        raise Misuse(f"{what} is 1 to {MAX_LABEL} characters of text, not {text!r}")


class Waits(TaskPart):
    """The waits of one attempt. Each outcome that could change is logged as a step."""

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self._counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._errors: dict[str, Exception] = {}  # given to the handler, by step
        self._not_acted_on: set[str] = set()  # failed tasks, since the last step, spawn or wait
        self._fetching = self._fetches = 0  # large results for replays: on their way, and come

    def went_on(self) -> None:
        """The handler has reached a step, a spawn or a wait, so what it has seen binds it."""
        self._not_acted_on.clear()

    async def on_failure(self, error: BaseException) -> None:
        """Drop the outcomes that the attempt failed of, so that the next one looks again."""
        causes = {id(each) for each in chain_of(error, contexts=True)}
        for step, given in self._errors.items():
            if id(given) in causes or step in self._not_acted_on:
                await self._task._log(step, "failed", describe_error(given))

    async def sleep(self, name: str, seconds: float) -> None:
        check_label("a sleep's name", name)
        _check(check_seconds, "seconds", seconds, zero=True)
        step = self._name("sleep", name)
        await self._enter(step)
        if self._outcome(step) is None:
            await self._task._suspension.wait(Want(until=await self._timer(step, seconds)))
            await self._task._log(step, "succeeded")

    async def receive(self, name: str, model: Any, within_seconds: float | None) -> Any:
        check_label("a signal's name", name)
        _check(check_model, "model", model)
        if within_seconds is not None:
            _check(check_seconds, "within_seconds", within_seconds, zero=True)
        task, step = self._task, self._name("signal", name)
        await self._enter(step)
        if self._outcome(step) is None:
            await self._take(name, step, within_seconds)
        outcome = task._task.steps[step]
        if outcome.status == "failed":
            text = f"task {task.id} got no signal {name!r} in time"
            raise self._give(step, TimeoutError(text))
        try:
            return copy_of(await task._values.result_of(outcome), model)
        except ValueError as error:
            raise UnreadableSignal(
                f"signal {name!r} from {outcome.by} is not of the type that task {task.id} takes; "
                f"send another, and retry with --redo {step}: {describe_error(error)}"
            ) from error

    async def _take(self, name: str, step: str, within_seconds: float | None) -> None:
        task = self._task
        receive = compose(
            wire.TaskReceive, task_id=task.id, token=task.token, signal=name, step=step
        )
        while self._outcome(step) is None:
            want = Want(signal=name)
            if within_seconds is not None and name not in task._task.signals:
                want.until = await self._timer(step, within_seconds)
            await task._suspension.wait(want, lambda: name in task._task.signals)
            if name not in task._task.signals:
                await task._log(step, "failed", {"state": "timed_out"})
                continue
            verdict = await self._session.outbox.request(dict(receive), None)
            if not verdict.ok and verdict.code != "no_signal":  # another branch may have been first
                task._raise_refusal(verdict)

    async def gather(self, handles: Iterable[Any], return_exceptions: bool) -> list[Any]:
        listed = list(handles) if isinstance(handles, Iterable) else [None]
        if not all(isinstance(each, TaskHandle) for each in listed):
            raise Misuse(
                "gather takes a list of tasks' handles, such as `await task.spawn()` gives"
            )
        task, state = self._task, self._session.state
        own = {task.id, *(each.id for each in ancestors(state, task._task))}
        for name in own.intersection(each.id for each in listed):
            whom = "itself" if name == task.id else f"{name}, which it is part of"
            raise Misuse(f"task {task.id} cannot wait for {whom}")
        if not listed:
            return []
        steps = [(self._name("task", each.id), each) for each in listed]
        done = fit_label(f"done:{steps[0][0]}")
        await self._enter(done)
        for index, (step, _) in enumerate(() if return_exceptions else steps):
            if (outcome := self._outcome(step)) is not None and outcome.status == "failed":
                steps = steps[: index + 1]  # the rest may have been retried since
                break
        ends = await self._ends([each.id for step, each in steps if self._outcome(step) is None])
        results: list[Any] = []
        for step, handle in steps:
            if (outcome := self._outcome(step)) is None:
                outcome, is_child = ends[handle.id]
                result = await self._child_result(outcome, replay=self._outcome(done) is not None)
                # A child's success is final, and is remembered for as long as its parent needs it.
                if outcome.status == "failed" or not is_child:
                    await task._log(step, outcome.status, result)
            else:
                result = await task._values.result_of(outcome)
            if outcome.status == "succeeded":
                results.append(copy_of(result, handle._returns))
                continue
            failure = TaskFailed(handle.id, outcome.result["state"], outcome.result.get("error"))
            self._not_acted_on.add(step)
            results.append(self._give(step, failure))
            if not return_exceptions:
                break
        if self._outcome(done) is None:
            await task._log(done, "succeeded")
        if not return_exceptions and isinstance(results[-1], TaskFailed):
            raise results[-1]
        return results

    async def _ends(self, names: list[str]) -> dict[str, tuple[KeptStep, bool]]:
        """Wait until each task has finished. Gives its outcome, and whether it is a child."""
        session, ends = self._session, {}
        if any(name not in session.state.tasks for name in names):
            await session.catch_up(forever=True)
        for name in names:
            _find(session.state.tasks, name)
        want = Want(tasks=list(dict.fromkeys(reversed(names))))

        def over() -> bool:
            while want.tasks:
                if _find(session.state.tasks, want.tasks[-1]).state not in FINISHED_STATES:
                    return False
                want.tasks.pop()
            return True

        while want.tasks:  # again if one that had failed has been retried since
            await self._task._suspension.wait(want, over)
            for name in names:
                known = _find(session.state.tasks, name)
                if known.state not in FINISHED_STATES:
                    want.tasks.append(name)
                outcome = KeptStep("succeeded", "", known.result, known.result_ref)
                if known.state != "completed":
                    outcome = KeptStep("failed", "", {"state": known.state, "error": known.error})
                ends[name] = outcome, known.parent == self._task.id
            want.tasks = list(dict.fromkeys(want.tasks))
        return ends

    async def wait_for(self, what: object) -> Any:
        if isinstance(what, TaskHandle):
            return (await self.gather([what], False))[0]
        if isinstance(what, Decision):
            step = self._name("decision", what.id)
            outcome = await self._await(step, Want(decision=what.id), what, ("open", "locked"))
            if outcome.status == "failed":
                text = f"proposal {what.id} failed: no choice was committed"
                raise self._give(step, DecisionFailed(text))
            return await self._task._values.result_of(outcome)
        if isinstance(what, Barrier):
            step = self._name("barrier", what.phase)
            outcome = await self._await(step, Want(barrier=what.phase), what, ("open", "escalated"))
            if outcome.status == "failed":
                raise self._give(step, BarrierAborted(f"barrier {what.phase} was aborted"))
            passage = await self._task._values.result_of(outcome)
            return Passage(copy_of(passage["arrived"]), tuple(passage["dropped"]))
        raise Misuse(f"wait_for takes the handle of a task, a decision or a barrier, not {what!r}")

    async def _await(
        self, step: str, want: Want, what: Decision | Barrier, undecided: tuple[str, ...]
    ) -> KeptStep:
        task = self._task
        await self._enter(step)
        if self._outcome(step) is None:
            await self._session.catch_up(forever=True)
            await task._suspension.wait(want, lambda: what._known().state not in undecided)
            if (state := what._known().state) in ("failed", "aborted"):
                await task._log(step, "failed", {"state": state})
            elif isinstance(what, Decision):
                await task._log(step, "succeeded", what._known().choice)
            else:
                barrier = what._known()
                passage = {"arrived": barrier.arrived, "dropped": list(barrier.missing)}
                await task._log(step, "succeeded", passage)
        return task._task.steps[step]

    def _name(self, kind: str, name: str) -> str:
        self._counts[kind, name] += 1
        return fit_label(f"{kind}:{self._counts[kind, name]}:{name}")

    async def _enter(self, step: str) -> None:
        if (inside := STEP.get()) is not None:
            raise Misuse(f"step {inside!r} cannot wait: wait in the handler, between its steps")
        self._task._suspension.reached = step
        # It may have been reached before and have left no step.
        await self._task._reach(step, "a durable wait", new=False)
        if self._outcome(step) is None:
            await self._let_replays_pass()

    async def _let_replays_pass(self) -> None:
        """In a race, the branch that won before replays first, and cancels this one in time."""
        while True:
            fetches = self._fetches
            for _ in range(_HEAD_START):  # not a time, which one turn of a busy loop would use up
                await asyncio.sleep(0)
            if not self._fetching and fetches == self._fetches:
                return
            await asyncio.sleep(0.01)

    async def _child_result(self, outcome: KeptStep, *, replay: bool) -> Any:
        if outcome.result_ref is None:
            return outcome.result
        self._fetching += replay
        try:
            return await fetching.value_of(self._session, None, outcome.result_ref, forever=True)
        finally:
            self._fetching -= replay
            self._fetches += replay

    def _outcome(self, step: str) -> KeptStep | None:
        logged = self._task._task.steps.get(step)
        if logged is None or logged.status == "succeeded":
            return logged
        holds_one = isinstance(logged.result, dict) and "state" in logged.result
        return logged if logged.status == "failed" and holds_one else None

    async def _timer(self, step: str, seconds: float) -> int:
        """When the timer of `step` ends: as it was first logged."""
        name = fit_label(f"timer:{step}")
        if self._outcome(name) is None:
            until = format_time(self._session.reader.log_time() + micros(seconds))
            await self._task._log(name, "succeeded", until)
        return parse_time(self._task._task.steps[name].result)

    def _give(self, step: str, error: Exception) -> Exception:
        self._errors[step] = error
        return error


def _find(known: Mapping[str, model.Task], name: str) -> model.Task:
    if name not in known:
        raise NotFound(f"the room knows no task {name}")
    return known[name]


def _check(check: Callable[..., object], *args: Any, **kwargs: Any) -> None:
    try:
        check(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise Misuse(str(error)) from error
