"""Keeps a handler on the branch that it took after a step's error.

A handler has gone on past an error when it starts another step. Just before that, the failed step
is logged again with a `Caught` as its result, and later attempts get the same error from it without
running it. An error that ends the attempt after all is a plain failure, and its note is removed.

A handler may call the step again, which overwrites the note. So the note first moves to a step of
its own, `caught:N:NAME`, and on replay each call gets the error that it had.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec

from roomlog.agents.errors import Park
from roomlog.agents.tasks.failures import describe_error, fit_label
from roomlog.agents.tasks.part import TaskPart
from roomlog.protocol.messages import MAX_TEXT, StepStatus
from roomlog.protocol.model import KeptStep

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task

Scalar = str | int | float | bool | None
_CANCEL_MARGIN_SECONDS = 5.0


class Caught(msgspec.Struct, omit_defaults=True):
    """An error that the handler went on past. Other workers read it: it is a stored format."""

    error: str
    went_on_to: str
    kind: str = ""  # none from a worker in another language
    args: list[Scalar] = []
    attributes: dict[str, Scalar] = {}
    exact: bool = True  # the fields above hold all of it
    cancelled_after: float | None = None  # seconds, if the handler cancelled the step
    call: int = 1  # which call of the step raised it; it stands for earlier ones with no note too


class _Failure(msgspec.Struct):
    step: str  # the one that holds its note
    error: BaseException
    status: StepStatus
    seconds: float = 0
    note: Caught | None = None
    on_branch: bool = True  # False from its replay until the handler reaches `went_on_to`

    def among(self, errors: list[BaseException]) -> bool:
        # asyncio makes a copy of a `TimeoutError` that leaves a blocking handler's thread.
        return any(
            each is self.error
            or (type(each) is type(self.error) is TimeoutError and each.args == self.error.args)
            for each in errors
        )


class Branches(TaskPart):
    """The errors that one attempt's steps have raised at its handler, and their notes."""

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self._failures: dict[str, _Failure] = {}
        self._called: set[str] = set()
        self._raised: dict[str, int] = defaultdict(int)  # how many calls of each step have failed
        self._moved: dict[str, int] = defaultdict(int)  # its moved notes that the handler is past
        self._noting = asyncio.Lock()

    def raised(self, name: str, error: BaseException, status: StepStatus, seconds: float) -> None:
        """The step `name`, which stands as `status` in the log, raises `error` at the handler."""
        self._keep(name, _Failure(name, error, status, seconds))

    def _keep(self, name: str, failure: _Failure) -> None:
        self._failures[name] = failure
        self._raised[name] += 1

    async def reach(self, name: str, *, new: bool) -> None:
        """The handler is at the step, spawn or wait `name`; `new` if no attempt was before."""
        self._called.add(name)
        self._failures.pop(name, None)  # the handler itself tries it again
        for failure in tuple(self._failures.values()):
            if (note := failure.note) is not None and not failure.on_branch:
                failure.on_branch = note.went_on_to == name
                if new and not note.exact and not failure.on_branch:
                    await self._park(failure.step, note, f"this attempt went on to step {name}")

    async def enter(self, name: str, steps: Mapping[str, KeptStep]) -> None:
        """The handler calls the step `name`. Raises this call's error again, if it was caught."""
        await self.reach(name, new=name not in steps)
        if name not in steps:
            return
        call = self._raised[name] + 1
        while (aside := fit_label(f"caught:{self._moved[name] + 1}:{name}")) in steps:
            if (note := _note_in(steps[aside])) is not None and note.call >= call:
                await self._replay(name, aside, steps[aside].status, note)
            self._moved[name] += 1
        if (note := _note_in(steps[name])) is not None:
            if note.call >= call:
                await self._replay(name, name, steps[name].status, note)
            await self._task._log(aside, "failed", msgspec.to_builtins(note))

    async def go_on_to(self, name: str, steps: Mapping[str, KeptStep]) -> None:
        """The effect of `name` is about to run: note each error that the handler has survived."""
        if not self._failures:
            return
        async with self._noting:  # a parallel step must not run before the notes are in the log
            for other, failure in tuple(self._failures.items()):
                if failure.note is None and steps[other].status != "succeeded":
                    note = _note(failure, name, self._raised[other])
                    if self._failures.get(other) is failure:
                        await self._task._log(other, failure.status, msgspec.to_builtins(note))
                        failure.note = note

    async def on_failure(self, error: BaseException) -> None:
        """The handler raised `error`. Raises `Park` if it did so in place of its earlier branch."""
        async with self._noting:
            failures, self._failures = self._failures, {}
        noted = [(f.step, f, f.note) for f in failures.values() if f.note is not None]
        causes, contexts = list(chain_of(error)), list(chain_of(error, contexts=True))
        for name, failure, note in noted:
            if not failure.on_branch and failure.among(causes if note.exact else contexts):
                await self._park(name, note, f"this attempt raised {describe_error(error)}")
        ended = {note.went_on_to for _, failure, note in noted if failure.among(causes)}
        for name, failure, note in noted:
            # A task group cancels the siblings of a step that fails.
            cancelled_with_it = note.cancelled_after is not None and note.went_on_to in ended
            if failure.among(causes) or cancelled_with_it:
                await self._task._log(name, failure.status, note.error)

    async def _replay(self, name: str, step: str, status: StepStatus, note: Caught) -> NoReturn:
        if note.cancelled_after is not None:
            try:  # the handler's own time-out, or whatever else it was, must come again
                await asyncio.sleep(2 * note.cancelled_after + _CANCEL_MARGIN_SECONDS)
            except asyncio.CancelledError as cancelled:
                self._keep(name, _Failure(step, cancelled, status, note=note))
                raise
            await self._park(step, note, "this attempt did not cancel it")
        if (error := _rebuild(note)) is None:
            await self._park(step, note, f"this worker cannot make a {note.kind} to raise again")
        on_branch = note.went_on_to in self._called
        self._keep(name, _Failure(step, error, status, note=note, on_branch=on_branch))
        raise error

    async def _park(self, name: str, note: Caught, why: str) -> NoReturn:
        # A person's retry of a parked task clears each step that stands as started.
        await self._task._log(name, "started", msgspec.to_builtins(note))
        raise Park(
            f"an earlier attempt went on to step {note.went_on_to} after step {name} raised "
            f"{note.error[:200]}, but {why}; a retry runs {name} again, so both may take effect"
        )


def _kind(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _fits(value: object) -> bool:
    if type(value) is str:
        return len(value) <= MAX_TEXT and value.encode(errors="replace").decode() == value
    if type(value) in (int, float):
        return abs(value) < 2**53  # type: ignore[arg-type]
    return value is None or type(value) is bool


def _note_in(step: KeptStep) -> Caught | None:
    if step.status == "succeeded" or not isinstance(mark := step.result, dict):
        return None
    # Another language may use the other keys in its own way (spec section 14).
    shared = {key: mark[key] for key in ("error", "went_on_to", "call") if key in mark}
    for fields in (mark, shared):
        with suppress(msgspec.ValidationError):
            note = msgspec.convert(fields, Caught)
            note.exact &= bool(note.kind)
            return note
    return None


def _note(failure: _Failure, went_on_to: str, call: int) -> Caught:
    error = failure.error
    note = Caught(describe_error(error), went_on_to, _kind(type(error)), call=call)
    if isinstance(error, asyncio.CancelledError):
        note.cancelled_after = round(failure.seconds, 3)
        return note
    args = error.args
    if isinstance(error, OSError) and error.filename is not None and len(args) == 2:
        args = (*args, error.filename)
    note.args = [each if _fits(each) else None for each in args[:20]]
    note.attributes = dict([item for item in vars(error).items() if _fits(item[1])][:20])
    whole = all(map(_fits, args)) and len(note.attributes) == len(vars(error))
    note.exact = whole and describe_error(_rebuild(note) or Exception()) == note.error
    return note


def _rebuild(note: Caught) -> Exception | None:
    """Only a class that is already loaded is used: the log never causes an import."""
    if not note.kind:
        return RuntimeError(note.error)
    kinds: list[type[Exception]] = [Exception]
    for kind in kinds:
        kinds += kind.__subclasses__()
    for kind in reversed(kinds):
        if _kind(kind) == note.kind:
            with suppress(Exception):
                # A class's own `__init__` often takes other arguments than it keeps in `args`.
                error = kind.__new__(kind, *note.args)
                builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
                builtin.__init__(error, *note.args)
                vars(error).update(note.attributes)
                return error
    return None


def chain_of(error: BaseException, *, contexts: bool = False) -> Iterator[BaseException]:
    """`error`, the errors that it groups, and those that it was raised from."""
    found = [error]
    for each in found:
        yield each
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        for other in (*grouped, each.__cause__, each.__context__ if contexts else None):
            if other is not None and other not in found:
                found.append(other)
