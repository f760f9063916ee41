"""Which task and step the running code belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task

TASK: "ContextVar[Task | None]" = ContextVar("roomlog_task", default=None)
STEP = ContextVar[str | None]("roomlog_step", default=None)  # set while its effect runs
# The labels of the steps inside that effect. Each run of it, as after a 429, counts them afresh.
INNER_LABELS = ContextVar[dict[str, int] | None]("roomlog_inner_labels", default=None)
BETWEEN_STEPS = ContextVar("roomlog_between_steps", default=False)


@contextmanager
def between_steps(inside: bool = True) -> Iterator[None]:
    """Around a framework's loop, whose queues and events only pass on what its steps give.

    A branch that is blocked in this block, or was started in it, does not delay a suspension.
    """
    outside = BETWEEN_STEPS.get()
    BETWEEN_STEPS.set(inside)
    try:
        yield
    finally:
        BETWEEN_STEPS.set(outside)


def current_task() -> Any:
    """Inside a handler or one of its steps: the `Task` or `SyncTask` that the handler was given."""
    if (task := TASK.get()) is None:
        raise RuntimeError("current_task() is for use inside a task's handler or its steps")
    return task if task._given is None else task._given
