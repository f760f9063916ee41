"""A handler is its own definition: its name routes a task, and its annotations type it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from roomlog.agents.held import LeaseHandle
from roomlog.agents.values import check_model, once_a_function, returned_model

if TYPE_CHECKING:
    import typing_extensions

    from roomlog.agents.sync.held import SyncTask
    from roomlog.agents.tasks.attempt import Task

    # The defaults keep a bare `Task` or `TaskHandle` valid under strict checking.
    Payload = typing_extensions.TypeVar("Payload", default=Any)
    Result = typing_extensions.TypeVar("Result", default=Any, covariant=True)
else:
    Payload = TypeVar("Payload")
    Result = TypeVar("Result", covariant=True)

P = TypeVar("P")
R = TypeVar("R")
AsyncHandler: TypeAlias = Callable[["Task[P]"], Awaitable[R]]
SyncHandler: TypeAlias = Callable[["SyncTask[P]"], R]
AnyHandler: TypeAlias = Callable[[Any], Any]
Handlers: TypeAlias = AnyHandler | Sequence[AnyHandler] | Mapping[str, AnyHandler]

_MAX_NAME = 256


@dataclass(frozen=True)
class Definition:
    """A kind of task. A `name` of None is that of `announce`, and a type of None means JSON."""

    name: str | None
    payload_model: Any = None
    returns: Any = None


@once_a_function
def define(handler: AnyHandler | str) -> Definition:
    """The definition of a handler, or of a name that stands for one in another codebase."""
    if isinstance(handler, str):
        return Definition(_checked(handler))
    _check_handler(handler)
    return _typed(_name_of(handler), handler)


def define_pool(handlers: Handlers) -> list[tuple[Definition, AnyHandler]]:
    """What `work` is given: one handler for unnamed tasks, or several by name."""
    named: Iterable[tuple[str | None, AnyHandler]]
    if callable(handlers) or isinstance(handlers, str) or not isinstance(handlers, Iterable):
        named = [(None, _check_handler(handlers))]
    elif isinstance(handlers, Mapping):
        named = [(_checked(name), _check_handler(each)) for name, each in handlers.items()]
    else:
        named = [(_name_of(_check_handler(each)), each) for each in handlers]
    pool: dict[str | None, AnyHandler] = {}
    for name, handler in named:
        if pool.setdefault(name, handler) != handler:
            raise ValueError(f"two handlers are called {name!r}: name them apart in a mapping")
    if not pool:
        raise ValueError("there are no handlers")
    return [(_typed(name, handler), handler) for name, handler in pool.items()]


def _typed(name: str | None, handler: AnyHandler) -> Definition:
    return Definition(name, _payload_model(handler), returned_model(handler))


def _checked(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME:
        raise ValueError(f"a task's name is 1 to {_MAX_NAME} characters of text, not {name!r}")
    return name


def _check_handler(handler: Any) -> AnyHandler:
    """One that cannot be called would use up the attempts of every task."""
    try:
        with suppress(ValueError):  # some built-in functions do not say
            inspect.signature(handler, follow_wrapped=False).bind(None)
    except TypeError:
        raise TypeError(f"a handler is a function that takes the task, not {handler!r}") from None
    checked: AnyHandler = handler
    return checked


def _name_of(handler: AnyHandler) -> str:
    while isinstance(handler, partial):
        handler = handler.func
    name = getattr(handler, "__name__", "<lambda>")
    if name == "<lambda>":
        raise TypeError(
            f"{handler!r} has no name to route tasks by: write it with `def`, or name it in a "
            "mapping, as in work({'name': handler}), and submit that name"
        )
    return _checked(name)


def _payload_model(handler: AnyHandler) -> Any:
    """The `Query` of a handler that takes a `Task[Query]`."""
    try:
        written = next(iter(inspect.signature(handler).parameters.values())).annotation
    except (StopIteration, TypeError, ValueError):
        return None
    while isinstance(handler := inspect.unwrap(handler), partial):
        handler = handler.func
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    # Alone, since another parameter's type may be imported only for type checkers.
    only = SimpleNamespace(__annotations__={"task": written})
    try:
        kind = get_type_hints(only, getattr(function, "__globals__", {}), include_extras=True)
    except Exception as error:  # annotations are arbitrary expressions
        if re.search(r"Task\[(?!(typing\.)?Any\])", str(written)):
            raise TypeError(
                f"{handler!r} takes a {written}, but {error}: define or import the types at the "
                "top of its module, where they can be found at run time"
            ) from error
        return None
    origin = get_origin(kind["task"])
    if not (isinstance(origin, type) and issubclass(origin, LeaseHandle)):
        return None
    model = get_args(kind["task"])[0]
    if model in (Any, object) or isinstance(model, TypeVar):
        return None
    check_model(f"the payload type of {handler!r}", model)
    return model
