"""The embedded log: many processes, one machine, no daemon."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Self, TypeVar

from roomlog.bus import contract
from roomlog.bus.errors import LogUnreachable, OutcomeUnknown, StoreFull
from roomlog.bus.sqlite import value_table
from roomlog.bus.sqlite.file import BUSY_SECONDS
from roomlog.bus.sqlite.store import ROWS_PER_INSERT, SqliteStore
from roomlog.bus.sqlite.values import SqliteValues
from roomlog.bus.sqlite.wakeup import WakeupPipe
from roomlog.bus.stored import StoredLog
from roomlog.protocol.entry import Entry
from roomlog.protocol.packing import Sliceable

T = TypeVar("T")
_Row = tuple[str, bytes] | value_table.Chunk  # an entry's sender and body, or a value
_Write = tuple[_Row, int, asyncio.Future[int]]  # with its size, and its caller's answer

POLL_SECONDS = 0.5  # the backstop for a writer that died between its commit and its wake-up
_POLL_SECONDS_WITHOUT_PIPE = 0.02
_RETRY_SECONDS = 0.005
_APPEND_SECONDS = 2 * BUSY_SECONDS
_MAX_QUEUED = 65_536


class SqliteLog(StoredLog):
    """A `Log` on a SQLite file. It owns a connection that reads, and one that commits.

    Commits run in a thread, as they wait for locks and the disk. Reads wait for neither.
    """

    def __init__(self, reader: SqliteStore, writer: SqliteStore) -> None:
        self.room = reader.room
        self._reader = reader
        reader.file.busy_seconds = 0
        self._writer = writer
        self._values = SqliteValues(reader.file.path, reader.room, self._store)
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unanswered: dict[asyncio.Future[int], float] = {}
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._closed = False
        self._wakeup_pipe: WakeupPipe | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._followers = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._changes = 0  # counts reasons to look again
        self._ticks = 0
        # This log's last two commits, by change: both can end in one turn of the loop.
        self._commits: dict[int, tuple[int | None, list[Entry]]] = {}

    @classmethod
    async def open(cls, path: str, room: str, *, create: bool = True) -> Self:
        def connect() -> tuple[SqliteStore, SqliteStore]:
            writer = SqliteStore(path, room, create=create)
            try:
                return SqliteStore(path, room, create=create), writer
            except BaseException:
                writer.close()
                raise

        return cls(*await asyncio.to_thread(connect))

    def _check_open(self) -> None:
        self._reader.file.check_process()
        if self._closed:
            raise LogUnreachable(f"the log of room {self.room!r} is closed")

    async def append(self, sender: str, body: bytes) -> int:
        contract.check_append(sender, body)
        return await self._store((sender, body))

    async def _store(self, row: _Row) -> int:
        """Returns an entry's position."""
        self._check_open()
        if self._queue.qsize() >= _MAX_QUEUED:
            raise LogUnreachable(f"{_MAX_QUEUED} appends already wait for {self._reader.file.path}")
        if self._thread is None:
            self._thread = threading.Thread(target=self._write, name="roomlog-sqlite", daemon=True)
            self._thread.start()
        answer: asyncio.Future[int] = self._loop.create_future()
        self._unanswered[answer] = self._loop.time() + _APPEND_SECONDS
        self._keep_ticking()
        self._queue.put((row, len(row[-1]), answer))
        try:
            return await answer
        finally:
            del self._unanswered[answer]

    def _write(self) -> None:
        """The writer thread: whatever has queued up shares one commit."""
        running = True
        while running:
            taken = [self._queue.get()]
            size = 0
            while len(taken) < ROWS_PER_INSERT and size < contract.BATCH_BYTES:
                if self._queue.empty() or taken[-1] is None:
                    break
                size += taken[-1][1]
                taken.append(self._queue.get())
            running = taken[-1] is not None
            if batch := [write for write in taken if write and not write[2].done()]:
                self._commit(batch)
        self._writer.close()
        self._tell_loop(self._stopped.set_result, None)

    def _commit(self, batch: list[_Write]) -> None:
        store = self._writer
        messages = [row for row, _, _ in batch if len(row) == 2]
        chunks = [row for row, _, _ in batch if len(row) == 3]

        def work() -> tuple[int | None, list[Entry]]:
            if chunks:
                value_table.insert(store, chunks)
            return store.add(messages) if messages else (None, [])

        try:
            previous_ts, entries = store.space.adding(sum(size for _, size, _ in batch), work)
        except Exception as error:
            if isinstance(error, StoreFull) and messages and chunks:  # a renewal may still fit
                self._commit([write for write in batch if len(write[0]) == 2])
                batch = [write for write in batch if len(write[0]) == 3]
            self._tell_loop(self._failed, batch, error)
            return
        if entries:
            wakeup_pipe = self._wakeup_pipe
            store.wake_others(skip=wakeup_pipe.name if wakeup_pipe else None)
        self._tell_loop(self._committed, batch, previous_ts, entries)

    def _tell_loop(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop ended without closing the log
            self._loop.call_soon_threadsafe(callback, *args)

    def _failed(self, batch: list[_Write], error: Exception) -> None:
        for _, _, answer in batch:
            if not answer.done():
                answer.set_exception(error)

    def _committed(
        self, batch: list[_Write], previous_ts: int | None, entries: list[Entry]
    ) -> None:
        if entries:
            self._wake()  # followers first, so that a sender wakes once, to find its verdict there
            self._commits[self._changes] = previous_ts, entries
            if len(self._commits) > 2:
                del self._commits[next(iter(self._commits))]
        stored = iter(entries)
        for row, _, answer in batch:
            position = next(stored).position if len(row) == 2 else 0
            if not answer.done():
                answer.set_result(position)

    async def _read(self, work: Callable[..., T], *args: object) -> T:
        # A reader finds the file locked only while another process recovers or checkpoints it.
        deadline = self._loop.time() + BUSY_SECONDS
        while True:
            self._check_open()
            try:
                return work(*args)
            except LogUnreachable:
                if self._loop.time() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def _aside(self, work: Callable[[SqliteStore], T]) -> T:
        """Run a long job on a connection of its own, so that appends do not queue behind it."""

        def run() -> T:
            with SqliteStore(self._reader.file.path, self.room, create=False) as store:
                return work(store)

        await self.last_position()
        return await asyncio.to_thread(run)

    async def first_position(self) -> int:
        return await self._read(self._reader.first_position)

    async def last_position(self) -> int:
        return await self._read(self._reader.last_position)

    async def read(self, after: int, limit: int) -> list[Entry]:
        return await self._read(self._reader.read, after, limit)

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        self._check_open()
        self._listen()
        self._followers += 1
        caught_up_at, checked_at = -2, self._ticks
        try:
            while True:
                if caught_up_at == self._changes:
                    waiter = self._loop.create_future()
                    self._waiters.append(waiter)
                    await waiter
                self._check_open()
                caught_up_at += 1
                if (batch := self._own_entries(caught_up_at, last_seen)) is None:
                    caught_up_at = self._changes
                    try:
                        if checked_at != self._ticks:
                            # Cached pages would hide a file that was overwritten in place.
                            self._reader.file.query("PRAGMA shrink_memory")
                            self._reader.check_reported_damage()
                            checked_at = self._ticks
                        batch = self._reader.read_after(last_seen)
                    except LogUnreachable:
                        caught_up_at = -2
                        await asyncio.sleep(_RETRY_SECONDS)
                        continue
                    if self._reader.has_more:
                        caught_up_at = -2
                if batch:
                    last_seen = batch[-1]
                    yield batch
                if caught_up_at < 0:
                    await asyncio.sleep(0)  # a long replay must not starve the loop
        finally:
            self._followers -= 1

    def _own_entries(self, change: int, last_seen: Entry | None) -> list[Entry] | None:
        """That change, if it was this log's own commit and comes next: that saves a query."""
        previous_ts, entries = self._commits.get(change, (None, []))
        if last_seen is None or last_seen.ts != previous_ts:
            return None
        return entries.copy() if entries[0].position == last_seen.position + 1 else None

    def _listen(self) -> None:
        if self._wakeup_pipe is None:
            with suppress(OSError):  # then polling has to do
                self._wakeup_pipe = WakeupPipe(self._reader.wakeup_pipes)
                self._loop.add_reader(self._wakeup_pipe.fd, self._rung, self._wakeup_pipe)
        self._keep_ticking()

    def _rung(self, wakeup_pipe: WakeupPipe) -> None:
        wakeup_pipe.clear()
        self._wake()

    def _wake(self) -> None:
        self._changes += 1
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def _keep_ticking(self) -> None:
        if self._timer is None:
            seconds = POLL_SECONDS if self._wakeup_pipe else _POLL_SECONDS_WITHOUT_PIPE
            self._timer = self._loop.call_later(seconds, self._tick)

    def _tick(self) -> None:
        """One timer polls for all followers and times out all appends."""
        self._timer = None
        self._ticks += 1
        now = self._loop.time()
        for answer, deadline in self._unanswered.items():
            if deadline > now:
                break
            if not answer.done():
                path = self._reader.file.path
                answer.set_exception(OutcomeUnknown(f"a write to {path} is stuck: check the disk"))
        self._wake()
        if self._followers or self._unanswered:
            self._keep_ticking()

    @property
    def values(self) -> SqliteValues:
        self._check_open()
        return self._values

    async def load_slot(self, slot: contract.Slot) -> bytes | None:
        return await self._aside(lambda store: store.load_snapshot(slot))

    async def save_slot(self, slot: contract.Slot, position: int, snapshot: bytes) -> None:
        await self._aside(lambda store: store.save_snapshot(position, snapshot, slot))

    async def _load_spooled(self, *, base: bool) -> Sliceable | None:
        return await self._aside(lambda store: store.load_spooled("base" if base else "newest"))

    async def _save_spooled(self, position: int, snapshot: Sliceable) -> None:
        await self._aside(lambda store: store.save_snapshot(position, snapshot))

    async def trim(self, before: int, protocol: int = 1) -> None:
        await self._aside(lambda store: store.trim(before, protocol))

    async def append_upgrade(self, sender: str, body: bytes) -> int:
        return await self._aside(lambda store: store.append(sender, body, upgrade=True))

    async def close(self) -> None:
        if self._closed or self._reader.file.forked:  # the pipe and the thread are the parent's
            return
        self._closed = True
        self._wake()
        if self._timer:
            self._timer.cancel()
        if self._wakeup_pipe:
            self._loop.remove_reader(self._wakeup_pipe.fd)
            self._wakeup_pipe.close()
        self._reader.close()
        await self._values.close()
        # The last connection to close checkpoints the file, which waits for the disk.
        if self._thread is None:
            await asyncio.to_thread(self._writer.close)
        else:
            self._queue.put(None)
            await asyncio.shield(self._stopped)
