"""The steps that an attempt has in flight, so that none outlives it unnoticed."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class RunningSteps:
    """Each call of `Task.step` that has not returned, and the work that goes on without one.

    Cancelling a call stops neither its thread nor the logging of its result.
    """

    def __init__(self) -> None:
        self.closed = False  # no further step may start
        self._callers: dict[asyncio.Future[None], asyncio.Task[Any]] = {}  # by the call's end
        self._detached: dict[asyncio.Task[Any], str] = {}  # with the step's name

    def __bool__(self) -> bool:
        return bool(self._callers or self._detached)

    def begin_call(self) -> asyncio.Future[None]:
        """Count the current asyncio task as being in a step, until `end_call` gets the result."""
        caller = asyncio.current_task()
        assert caller is not None
        ended: asyncio.Future[None] = caller.get_loop().create_future()
        self._callers[ended] = caller
        return ended

    def end_call(self, ended: asyncio.Future[None]) -> None:
        del self._callers[ended]
        if not ended.get_loop().is_closed():
            ended.set_result(None)

    def detach(self, name: str, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run `work` for the step `name`, to its end whatever becomes of the caller."""
        task = asyncio.create_task(work)
        self._detached[task] = name
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._detached[task]
        if not task.cancelled():
            task.exception()  # its caller may have gone

    async def wait_for(self, name: str) -> None:
        """Wait until nothing is left of earlier calls of this step."""
        while name in self._detached.values():
            await asyncio.wait([task for task, step in self._detached.items() if step == name])

    async def finish(self) -> None:
        """Let no step start, and wait for the running ones."""
        self.closed = True
        await self.wait_for_all()

    async def wait_for_all(self) -> None:
        """Wait until no step is running."""
        while self:
            await asyncio.wait([*self._callers, *self._detached])

    def cancel(self) -> None:
        """Let no step start, and cancel the calls that have not been cancelled yet."""
        self.closed = True
        for caller in self._callers.values():
            if not caller.cancelling():
                caller.cancel()
