"""Child processes that stay for a whole case and take orders, so that starting is not timed."""

import asyncio
import multiprocessing
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from stage import Failed


class Line:
    """One end of the pipe between the run and a child."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.send = pipe.send

    async def receive(self) -> Any:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._pipe.fileno())
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failed("a process of this case ended early") from None


async def order(lines: Sequence[Line], what: object) -> list[Any]:
    for line in lines:
        line.send(what)
    return [await line.receive() for line in lines]


Part = Callable[..., Coroutine[Any, Any, None]]


@asynccontextmanager
async def crew(part: Part, size: int, *arguments: object) -> AsyncIterator[list[Line]]:
    """Each child runs `part(line, its number, *arguments)`, and sends one word once it is ready."""
    context = multiprocessing.get_context("spawn")
    children, lines = [], []
    try:
        for number in range(size):
            ours, theirs = context.Pipe()
            child = context.Process(target=_play, args=(part, theirs, number, *arguments))
            child.start()
            theirs.close()
            children.append(child)
            lines.append(Line(ours))
        for line in lines:
            await line.receive()
        yield lines
    finally:
        for child in children:
            child.kill()
            child.join()


def _play(part: Part, pipe: Connection, *arguments: object) -> None:
    with suppress(KeyboardInterrupt):
        asyncio.run(part(Line(pipe), *arguments))
