"""What every adapter does inside a task: model calls and tool calls as steps, and questions.

A step's name must be the same on every attempt, in whatever order parallel calls finish. So it is a
path of labels that the log fixes, such as a tool call's id, and only equal labels are numbered.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import msgspec

from roomlog.agents.errors import NeedsUpgrade, Park, RetryLater
from roomlog.agents.frameworks.questions import APPROVAL, APPROVAL_ANSWER, PREFIX, Approval
from roomlog.agents.frameworks.retry_after import retry_after
from roomlog.agents.frameworks.streaming import batched
from roomlog.agents.tasks.attempt import Task
from roomlog.agents.tasks.current import INNER_LABELS, STEP, TASK, between_steps
from roomlog.agents.tasks.failures import fit_label
from roomlog.agents.tasks.waits import check_label

T = TypeVar("T")
OnText = Callable[[str], None]

_MAX_ANNOUNCED_BYTES = 64_000  # of a question in an update; its step has all of it
_COUNTS: WeakKeyDictionary[Task, dict[str, int]] = WeakKeyDictionary()  # of an attempt's labels


class _OverBudget(BaseException):
    """Leaves a step without being its error, which a replay could raise under a larger budget."""


@dataclass(frozen=True)
class Options:
    """What every adapter's `durable` takes: a limit's name, and a budget in tokens."""

    limit: str | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None:
            check_label("a limit's name", self.limit)
        if self.budget is not None and (type(self.budget) is not int or self.budget < 0):
            raise ValueError(f"a budget is a whole number of tokens, not {self.budget!r}")


def fingerprint(value: Any) -> str:
    """A short label for a prompt. An object that is not JSON counts only by its type."""
    text = msgspec.json.encode(value, order="sorted", enc_hook=lambda each: type(each).__name__)
    return sha256(text).hexdigest()[:8]


def current_run(options: Options) -> "Run | None":
    """The running task as a `Run`. None outside a task."""
    return None if (task := TASK.get()) is None else Run(task, options)


class Run:
    """An agent's use of one attempt. Effects are async, give JSON, and run on the caller's loop.

    That need not be the room's loop: a blocking handler runs its agent on one of its own.
    """

    def __init__(self, task: Task, options: Options, name: str = "") -> None:
        self.task, self._options, self._name = task, options, name
        self._counts: dict[str, int] = {}  # of the labels under its name

    def within(self, label: str) -> "Run":
        """A part of this run, whose steps' names start with `label`."""
        return Run(self.task, self._options, self._number(label))

    def afresh(self) -> "Run":
        """This part of a run again, with its steps numbered from the start."""
        return Run(self.task, self._options, self._name)

    async def model(self, call: Callable[[OnText], Awaitable[Any]], label: str = "model") -> Any:
        """`call(on_text)` as a step, within the budget and the limit. A 429 is waited out.

        `call` gives `on_text` whatever text it streams, and tells `spent` of its tokens.
        """
        task, name, loop = self.task, self._number(label), asyncio.get_running_loop()

        async def effect() -> Any:
            try:
                async with AsyncExitStack() as stack:
                    if self._options.limit is not None:
                        await stack.enter_async_context(task.room.limit(self._options.limit))
                        self._check_budget(name)  # the calls ahead of it may have used it up
                    on_text: OnText = lambda text: None  # noqa: E731
                    if task._session.state.protocol > 1:
                        on_text = await stack.enter_async_context(batched(task, name))
                    return await _on(loop, lambda: call(on_text))
            except Exception as error:
                if (seconds := retry_after(error)) is None:
                    raise
                raise RetryLater(seconds) from error

        async def within_budget() -> Any:
            try:
                self._check_budget(name)
                return await self._step(name, effect)
            except _OverBudget as over:
                raise Park(str(over)) from None

        return await self.on_room_loop(within_budget)

    def spent(self, input_tokens: int | None, output_tokens: int | None) -> None:
        """In a model call: count it, and its tokens."""
        self.task.add_usage(
            model_calls=1, input_tokens=input_tokens or 0, output_tokens=output_tokens or 0
        )

    async def tool(self, tool: str, call_id: str, call: Callable[[], Awaitable[Any]]) -> Any:
        """`call()` as a step. `call_id` is from the model's logged reply, so it is stable."""
        name, loop = self._number(f"tool:{tool}:{call_id}"), asyncio.get_running_loop()

        async def effect() -> Any:
            return await _on(loop, call)

        return await self.on_room_loop(lambda: self._step(name, effect))

    async def approve(self, tool: str, call_id: str, arguments: Any) -> Approval:
        """Wait, without a worker, for a person to allow or refuse one tool call."""
        asked = {"tool": tool, "arguments": arguments}
        answer = await self._ask(APPROVAL, f"{tool}:{call_id}", asked, APPROVAL_ANSWER)
        return answer if isinstance(answer, Approval) else Approval(answer in (True, "yes"))

    async def ask(self, label: str, value: Any) -> Any:
        """Wait, without a worker, for any JSON as the answer to the question `value`."""
        return await self._ask("answer", label, {"value": value}, None)

    async def on_room_loop(self, start: Callable[[], Awaitable[T]]) -> T:
        """Await `start()` where the task's own methods may be called."""

        async def at_work() -> T:
            with between_steps(False):  # or the task could be suspended on its way to a wait
                return await start()

        return await _on(self.task._session.loop, at_work)

    async def _ask(self, word: str, label: str, asked: dict[str, Any], kind: Any) -> Any:
        name = self._number(f"{word}:{label}")
        signal = f"{word}-{fingerprint([self.task.key(name), asked.get('arguments')])}"

        async def announce() -> Any:
            fits = len(msgspec.json.encode(asked)) <= _MAX_ANNOUNCED_BYTES
            await self.task.emit({"signal": signal, **(asked if fits else {})})
            return asked

        async def ask() -> Any:
            if STEP.get() is None:  # else `receive` says that a step cannot wait
                await self._step(PREFIX + signal, announce)
            return await self.task.receive(signal, kind)

        return await self.on_room_loop(ask)

    async def _step(self, name: str, effect: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await self.task.step(name, effect)
        finally:
            self.task._in_use.discard(name)  # only a rerun of the step around it gets it again

    def _number(self, label: str) -> str:
        within, counts = self._name, self._counts
        if not within:
            within, inner = STEP.get() or "", INNER_LABELS.get()
            whole = _COUNTS.setdefault(self.task, {})
            counts = inner if within and inner is not None else whole
        path = f"{within}/{label}" if within else label
        counts[path] = counts.get(path, 0) + 1
        return fit_label(f"{path}:{counts[path]}")

    def _check_budget(self, name: str) -> None:
        known, budget = self.task._task, self._options.budget
        if budget is None or (name in known.steps and known.steps[name].status == "succeeded"):
            return
        if self.task._session.state.protocol == 1:
            raise NeedsUpgrade("a budget")
        spent = known.usage.get("input_tokens", 0) + known.usage.get("output_tokens", 0)
        if spent >= budget:
            raise _OverBudget(
                f"task {known.id} and its children have used {spent:,} tokens of a budget of "
                f"{budget:,}; raise the budget and retry the task, or cancel it"
            )


async def _on(loop: asyncio.AbstractEventLoop, start: Callable[[], Awaitable[T]]) -> T:
    async def run() -> T:
        return await start()

    if asyncio.get_running_loop() is loop:
        return await start()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
