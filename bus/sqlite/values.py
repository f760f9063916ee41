"""A room's table of large values, for an event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Set
from typing import TypeVar

from roomlog.bus.errors import LogUnreachable
from roomlog.bus.sqlite import value_table
from roomlog.bus.sqlite.store import SqliteStore
from roomlog.bus.value_store import ValueStore
from roomlog.protocol.messages import Ref

T = TypeVar("T")

_SMALL_BYTES = 128 * 1024  # a queue of larger values would hold up the renewals behind it


class SqliteValues(ValueStore):
    """Owns a connection that is opened on first use, and is used only in threads.

    Small values go to `put_small`, which stores them in the same commits as the log's entries.
    """

    def __init__(
        self, path: str, room: str, put_small: Callable[[Ref, bytes], Awaitable[None]]
    ) -> None:
        self._put_small = put_small
        self._path, self._room = path, room
        self._store: SqliteStore | None = None
        self._closed = False
        self._opening = threading.Lock()
        self._threads = asyncio.Semaphore(4)  # more would only queue for the connection

    async def _run(self, work: Callable[[SqliteStore], T]) -> T:
        def run() -> T:
            with self._opening:
                if self._closed:
                    raise LogUnreachable(f"the log of room {self._room!r} is closed")
                self._store = self._store or SqliteStore(self._path, self._room, create=False)
            return work(self._store)

        async with self._threads:
            return await asyncio.to_thread(run)

    async def put(self, ref: Ref, data: bytes) -> None:
        if len(data) <= _SMALL_BYTES:
            await self._put_small(ref, data)
        else:
            await self._run(lambda store: value_table.put(store, ref, data))

    async def get(self, ref: Ref) -> bytes | None:
        return await self._run(lambda store: value_table.get(store, ref))

    async def any(self) -> bool:
        return await self._run(value_table.has_any)

    async def sweep(self, keep: Set[str], before: int) -> int:
        return await self._run(lambda store: value_table.sweep(store, keep, before))

    async def close(self) -> None:
        def close() -> None:
            with self._opening:
                if self._store is not None:
                    self._store.close()

        self._closed = True
        if self._store is not None or self._opening.locked():
            await asyncio.to_thread(close)
