"""A log in this process's memory, for tests and simulation."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from roomlog.bus import contract
from roomlog.bus.errors import LogUnreachable, Trimmed
from roomlog.bus.stored import StoredLog
from roomlog.bus.value_store import MemoryValues, Values
from roomlog.protocol.entry import Entry


def wall_clock() -> int:
    return time.time_ns() // 1000


@dataclass
class MemoryRoom:
    entries: list[Entry] = field(default_factory=list)
    first: int = 1
    snapshots: dict[contract.Slot, tuple[bytes, Entry | None]] = field(default_factory=dict)
    values: dict[str, tuple[int, bytes]] = field(default_factory=dict)
    waiters: dict[asyncio.Future[None], None] = field(default_factory=dict)  # an ordered set

    @property
    def last(self) -> int:
        return self.first + len(self.entries) - 1

    def at(self, position: int) -> Entry | None:
        return self.entries[position - self.first] if self.first <= position <= self.last else None

    def wake(self) -> None:
        waiters, self.waiters = self.waiters, {}
        running = asyncio.get_running_loop()
        for waiter in list(waiters):
            if waiter.get_loop() is running:
                _resolve(waiter)
            else:
                with suppress(RuntimeError):  # its loop has closed
                    waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class MemoryStore:
    """The rooms behind one `memory://NAME`. `clock` gives each entry's time, in microseconds."""

    def __init__(self, clock: Callable[[], int] = wall_clock) -> None:
        self.clock = clock
        self.rooms: dict[str, MemoryRoom] = {}
        # Never held across an await. Synchronous callers each run a loop in a thread of their own.
        self.lock = threading.Lock()

    def open(self, room: str, *, create: bool = True) -> "MemoryLog":
        if not create and room not in self.rooms:
            raise contract.no_such_room(room, "memory")
        return MemoryLog(room, store=self)

    def delete(self, room: str) -> None:
        with self.lock:
            if room not in self.rooms:
                raise contract.no_such_room(room, "memory")
            self.rooms.pop(room).wake()

    def import_entries(
        self,
        room: str,
        entries: Iterable[Entry],
        base: tuple[int, bytes] | None,
        values: Values = (),
    ) -> int:
        imported = [entry for batch in contract.import_batches(entries) for entry in batch]
        with self.lock:
            target = self.rooms.setdefault(room, MemoryRoom())
            if target.entries:
                raise contract.room_not_empty(room)
            target.entries, target.first = imported, imported[0].position
            target.values = {ref.sha256: (self.clock(), data) for ref, data in values}
            if base:
                target.snapshots["base"] = base[1], target.at(base[0])
            target.wake()
            return target.last


_stores: dict[str, MemoryStore] = {}


def store_at(url: str) -> MemoryStore:
    return _stores.setdefault(url.partition("://")[2], MemoryStore())


@contextmanager
def mounted(store: MemoryStore) -> Iterator[str]:
    """A URL that names `store` until the block ends."""
    _stores[name := f"mounted-{id(store):x}"] = store
    try:
        yield f"memory://{name}"
    finally:
        del _stores[name]


class MemoryLog(StoredLog):
    """A `Log` whose entries are a list in this process, and end with it.

    Repeatable on one event loop: it starts no thread or timer and wakes readers in order.

    `MemoryLog("room", clock=...)` is a log of its own; logs given one `store` share its rooms.
    """

    def __init__(
        self,
        room: str = "main",
        clock: Callable[[], int] = wall_clock,
        *,
        store: MemoryStore | None = None,
    ) -> None:
        self.room = room
        self.store = store or MemoryStore(clock)
        self.store.rooms.setdefault(room, MemoryRoom())
        self._closed = False

    def _contents(self) -> MemoryRoom:
        if self._closed:
            raise LogUnreachable(f"the log of room {self.room!r} is closed")
        contents = self.store.rooms.get(self.room)
        if contents is None:
            raise contract.room_deleted(self.room)
        return contents

    @property
    def values(self) -> MemoryValues:
        """The room's large values, kept beside its entries."""
        return MemoryValues(self._contents().values, self.store.clock)

    async def append(self, sender: str, body: bytes) -> int:
        return self._append(sender, body, upgrade=False)

    async def append_upgrade(self, sender: str, body: bytes) -> int:
        return self._append(sender, body, upgrade=True)

    def _append(self, sender: str, body: bytes, *, upgrade: bool) -> int:
        contract.check_append(sender, body)
        with self.store.lock:
            contents = self._contents()
            position = contents.last + 1
            contents.entries.append(Entry(position, sender, self.store.clock(), body, upgrade))
            contents.wake()
        return position

    async def first_position(self) -> int:
        return self._contents().first

    async def last_position(self) -> int:
        with self.store.lock:
            return self._contents().last

    async def read(self, after: int, limit: int) -> list[Entry]:
        contract.check_read(after, limit)
        with self.store.lock:
            return self._slice(after, limit)

    def _slice(self, after: int, limit: int) -> list[Entry]:
        contents = self._contents()
        start = after + 1 - contents.first
        if start < 0:
            raise Trimmed(contents.first)
        return contents.entries[start : start + limit]

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        while True:
            with self.store.lock:
                contents = self._contents()
                if last_seen and last_seen.position < contents.first:
                    raise Trimmed(contents.first)
                if last_seen and contents.at(last_seen.position) != last_seen:
                    raise contract.history_changed(self.room, last_seen)
                batch = self._slice(last_seen.position if last_seen else 0, contract.BATCH_ENTRIES)
                if not batch:
                    waiter = asyncio.get_running_loop().create_future()
                    contents.waiters[waiter] = None
            if batch:
                last_seen = batch[-1]
                yield batch
                continue
            try:
                await waiter
            finally:
                contents.waiters.pop(waiter, None)

    async def load_slot(self, slot: contract.Slot) -> bytes | None:
        return self._contents().snapshots.get(slot, (None, None))[0]

    async def save_slot(self, slot: contract.Slot, position: int, snapshot: bytes) -> None:
        with self.store.lock:
            contents = self._contents()
            kept, entry = contents.snapshots.get(slot, (None, None))[1], contents.at(position)
            standing = kept is not None and contents.at(kept.position) == kept
            if not (kept and standing and (entry is None or kept.position > position)):
                contents.snapshots[slot] = snapshot, entry

    async def trim(self, before: int, protocol: int = 1) -> None:
        with self.store.lock:
            contents = self._contents()
            contract.check_trim(before, contents.last)
            if before > contents.first:
                del contents.entries[: before - contents.first]
                contents.first = before

    async def close(self) -> None:
        self._closed = True
        with self.store.lock:
            if contents := self.store.rooms.get(self.room):
                contents.wake()
