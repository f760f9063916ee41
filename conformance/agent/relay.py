"""A TCP relay on loopback that can cut every connection, whatever is spoken over it."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

HOST = "127.0.0.1"
HISTORY_CHANGED = b"history_changed"
_REQUEST_OR_ERROR = re.compile(rb"(?:GET|POST) /[^ \r\n]*|HTTP/1\.1 [45]\d\d[^\r\n]*")


class Relay:
    """Passes connections from its own `port` on to `target`.

    `on_connect` runs before a new connection's first byte is passed on. `on_http` gets the first
    line of each HTTP request and error, and `HISTORY_CHANGED` whenever that code passes.
    """

    port: int

    def __init__(
        self, target: int, on_connect: Callable[[], None], on_http: Callable[[bytes], None]
    ) -> None:
        self._target = target
        self._on_connect = on_connect
        self._on_http = on_http
        self._down_until = 0.0
        self._ends: set[asyncio.StreamWriter] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._server = await asyncio.start_server(self._accept, HOST, 0)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self, seconds: float = 0) -> None:
        """New connections are cut too for `seconds`, so a client between polls notices."""
        self._down_until = time.monotonic() + seconds
        for end in self._ends:
            end.transport.abort()

    def _accept(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        if not self._server.is_serving() or time.monotonic() < self._down_until:
            return client.transport.abort()
        self._ends.add(client)
        self._on_connect()
        task = asyncio.create_task(self._join(reader, client))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _join(self, reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        ends = [client]
        try:
            answers, server = await asyncio.open_connection(HOST, self._target)
            ends.append(server)
            self._ends.add(server)
            await asyncio.gather(self._copy(reader, server), self._copy(answers, client))
        finally:
            for end in ends:
                end.close()
                self._ends.discard(end)

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while (data := await source.read(65_536)) and not sink.is_closing():
                if found := _REQUEST_OR_ERROR.match(data):
                    self._on_http(found[0])
                if HISTORY_CHANGED in data:
                    self._on_http(HISTORY_CHANGED)
                sink.write(data)
                await sink.drain()
        sink.close()
