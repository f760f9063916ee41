"""The embedded log: many processes, one machine, no daemon."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

from msgspec import Struct

from roomlog.bus import contract
from roomlog.bus.errors import LogBroken, LogUnreachable, OutcomeUnknown, StoreFull
from roomlog.bus.sqlite import value_table
from roomlog.bus.sqlite.file import BUSY_SECONDS
from roomlog.bus.sqlite.store import ROWS_PER_INSERT, SqliteStore
from roomlog.bus.sqlite.values import SqliteValues
from roomlog.bus.sqlite.wakeup import WakeupPipe
from roomlog.bus.stored import StoredLog
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import Ref
from roomlog.protocol.packing import Sliceable

T = TypeVar("T")

POLL_SECONDS = 0.5  # the backstop for a writer that died between its commit and its wake-up
_POLL_SECONDS_WITHOUT_PIPE = 0.02
_RETRY_SECONDS = 0.005
_WRITE_SECONDS = 2 * BUSY_SECONDS
_MAX_QUEUED = 65_536


class _Append(Struct):
    sender: str
    data: bytes
    answer: asyncio.Future[int]  # its position


class _PutValue(Struct):
    ref: Ref
    data: bytes
    answer: asyncio.Future[None]


_Write = _Append | _PutValue


class SqliteLog(StoredLog):
    """A `Log` on a SQLite file. It owns a connection that reads, and one that commits.

    Commits run in a thread, as they wait for locks and the disk. Reads wait for neither.
    """

    def __init__(self, reader: SqliteStore, writer: SqliteStore) -> None:
        self.room = reader.room
        self._reader = reader
        reader.file.busy_seconds = 0
        self._writer = writer
        self._values = SqliteValues(reader.file.path, reader.room, self._put_small_value)
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unanswered: dict[asyncio.Future[Any], float] = {}
        self._stopped: asyncio.Future[None] = self._loop.create_future()
        self._closed = False
        self._wakeup_pipe: WakeupPipe | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._followers = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._changes = 0  # counts reasons to look again
        self._ticks = 0
        # This log's last two commits, as both can end in one turn of the loop. Each is under the
        # value that it gave `_changes`, and has the time of the entry before it, and its entries.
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
        answer: asyncio.Future[int] = self._loop.create_future()
        await self._submit(_Append(sender, body, answer))
        return answer.result()

    async def _put_small_value(self, ref: Ref, data: bytes) -> None:
        await self._submit(_PutValue(ref, data, self._loop.create_future()))

    async def _submit(self, write: _Write) -> None:
        """Queue `write` for the writer thread, and wait until it is durable."""
        self._check_open()
        if self._queue.qsize() >= _MAX_QUEUED:
            raise LogUnreachable(f"{_MAX_QUEUED} writes already wait for {self._reader.file.path}")
        if self._thread is None:
            self._thread = threading.Thread(target=self._write, name="roomlog-sqlite", daemon=True)
            self._thread.start()
        self._unanswered[write.answer] = self._loop.time() + _WRITE_SECONDS
        self._keep_ticking()
        self._queue.put(write)
        try:
            await write.answer
        finally:
            del self._unanswered[write.answer]

    def _write(self) -> None:
        """The writer thread: whatever has queued up shares one commit."""
        running = True
        while running:
            taken = [self._queue.get()]
            size = 0
            while len(taken) < ROWS_PER_INSERT and size < contract.BATCH_BYTES:
                if self._queue.empty() or taken[-1] is None:
                    break
                size += len(taken[-1].data)
                taken.append(self._queue.get())
            running = taken[-1] is not None
            if batch := [write for write in taken if write and not write.answer.done()]:
                self._commit(batch)
        self._writer.close()
        self._tell_loop(self._stopped.set_result, None)

    def _commit(self, batch: list[_Write]) -> None:
        store = self._writer
        appends = [write for write in batch if isinstance(write, _Append)]
        values = [write for write in batch if isinstance(write, _PutValue)]

        def work() -> tuple[int | None, list[Entry]]:
            if values:
                value_table.insert(store, [(each.ref, 0, each.data) for each in values])
            if not appends:
                return None, []
            return store.add([(each.sender, each.data) for each in appends])

        try:
            previous_ts, entries = store.space.adding(sum(len(each.data) for each in batch), work)
        except Exception as error:
            if appends and values and isinstance(error, StoreFull | LogBroken):
                # Nothing was stored, and one kind may be to blame: a value must not cost a lease.
                self._commit([*appends])
                self._commit([*values])
            else:
                self._tell_loop(self._failed, batch, error)
            return
        if entries:
            wakeup_pipe = self._wakeup_pipe
            store.wake_others(skip=wakeup_pipe.name if wakeup_pipe else None)
        self._tell_loop(self._committed, appends, values, previous_ts, entries)

    def _tell_loop(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop ended without closing the log
            self._loop.call_soon_threadsafe(callback, *args)

    def _failed(self, batch: list[_Write], error: Exception) -> None:
        for write in batch:
            if not write.answer.done():
                write.answer.set_exception(error)

    def _committed(
        self,
        appends: list[_Append],
        values: list[_PutValue],
        previous_ts: int | None,
        entries: list[Entry],
    ) -> None:
        if entries:
            self._wake()  # followers first, so that a sender wakes once, to find its verdict there
            self._commits[self._changes] = previous_ts, entries
            if len(self._commits) > 2:
                del self._commits[next(iter(self._commits))]
        for append, entry in zip(appends, entries, strict=True):
            if not append.answer.done():
                append.answer.set_result(entry.position)
        for value in values:
            if not value.answer.done():
                value.answer.set_result(None)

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
        # `caught_up_at` is the last of `_changes` that has been read, or -2 to force a query.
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
        """One timer polls for all followers and times out all writes."""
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
