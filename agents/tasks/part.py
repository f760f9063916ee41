"""The base of the objects that a `Task` is made of."""

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task


class TaskPart:
    """Refers to its `Task` weakly: in a cycle, each attempt would wait for the garbage collector.

    A part runs only under a call of the `Task`, its runner or its handler, which keeps it alive.
    """

    def __init__(self, task: "Task") -> None:
        self._owner, self._session = weakref.ref(task), task._session

    @property
    def _task(self) -> "Task":
        task = self._owner()
        assert task is not None
        return task
