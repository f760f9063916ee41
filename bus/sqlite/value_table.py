"""A room's large values, in a table that the first writer of one adds.

A value is cut at fixed places and written a chunk a transaction, so it holds up nobody's append for
long, and writers of one value write the same rows. Each chunk has its own time: collecting the old
ones takes nothing from a writer who is storing the value again.
"""

import time
from collections.abc import Sequence, Set
from functools import partial

from roomlog.bus import contract
from roomlog.bus.sqlite.store import SqliteStore
from roomlog.protocol.messages import Ref

Chunk = tuple[Ref, int, bytes | memoryview]  # with its place in the value

CHUNK_BYTES = 1024 * 1024
_COURTESY_SECONDS = 0.002
_SCHEMA = """CREATE TABLE IF NOT EXISTS value_chunks (
    room INTEGER NOT NULL REFERENCES rooms ON DELETE CASCADE, sha256 TEXT NOT NULL,
    start INTEGER NOT NULL, stored INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (room, sha256, start))"""
_OURS = "room = (SELECT id FROM rooms WHERE name = ?)"


def _has_table(store: SqliteStore) -> bool:
    return bool(store.file.query("SELECT 1 FROM sqlite_master WHERE name = 'value_chunks'"))


def put(store: SqliteStore, ref: Ref, data: bytes) -> None:
    for start in range(0, len(data), CHUNK_BYTES):
        if start:
            time.sleep(_COURTESY_SECONDS)
        part = memoryview(data)[start : start + CHUNK_BYTES]
        store.space.adding(len(part), partial(insert, store, [(ref, start, part)]))


def insert(store: SqliteStore, chunks: Sequence[Chunk]) -> None:
    """For use inside a write."""
    rooms = store.file.query("SELECT id FROM rooms WHERE name = ?", store.room)
    if not rooms:
        raise contract.room_deleted(store.room)
    now, fields = time.time_ns() // 1000, list[object]()
    for ref, start, data in chunks:
        fields += (rooms[0][0], ref.sha256, start, now, data)
    rows = ",".join(["(?,?,?,?,?)"] * len(chunks))
    store.file.query(_SCHEMA)
    store.file.query(f"INSERT OR REPLACE INTO value_chunks VALUES {rows}", *fields)


def get(store: SqliteStore, ref: Ref) -> bytes | None:
    store.file.check_in_place()
    select = f"SELECT CAST(data AS BLOB) FROM value_chunks WHERE {_OURS} AND sha256 = ?"
    rows = _has_table(store) and store.file.query(
        f"{select} ORDER BY start", store.room, ref.sha256
    )
    return b"".join(data for (data,) in rows) if rows else None


def sweep(store: SqliteStore, keep: Set[str] = frozenset(), before: int = 2**62) -> int:
    if not _has_table(store):
        return 0
    old = f"FROM value_chunks WHERE {_OURS} AND stored < ?"
    rows = store.file.query(f"SELECT sha256, length(data) {old}", store.room, before)
    doomed = [(name, size) for name, size in rows if name not in keep]

    def drop(names: set[str]) -> None:
        for name in names:
            store.file.query(f"DELETE {old} AND sha256 = ?", store.room, before, name)

    batch, weight = set[str](), 0
    for count, (name, size) in enumerate(doomed, 1):
        batch.add(name)
        weight += size + 4096
        if weight >= 4 * CHUNK_BYTES or count == len(doomed):
            store.space.freeing(partial(drop, batch))
            batch, weight = set(), 0
            time.sleep(_COURTESY_SECONDS)
    if doomed:
        store.space.give_back()
    return len({name for name, _ in doomed})


def has_any(store: SqliteStore) -> bool:
    select = f"SELECT 1 FROM value_chunks WHERE {_OURS} LIMIT 1"
    return _has_table(store) and bool(store.file.query(select, store.room))
