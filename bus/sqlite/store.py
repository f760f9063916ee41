"""One room of a SQLite file, synchronously. It imports no asyncio, so a cold hook can afford it."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Self
from zlib import crc32

from roomlog.bus import contract
from roomlog.bus.contract import MAX_POSITION, Slot
from roomlog.bus.errors import LogBroken, RoomlogError, StoreFull, Trimmed
from roomlog.bus.spool import Spool
from roomlog.bus.sqlite import wakeup
from roomlog.bus.sqlite.file import CHECKSUMS_SCHEMA, UPGRADE_MARK, SqliteFile
from roomlog.bus.sqlite.space import Space, disk_full, free_bytes
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.packing import Sliceable

ROWS_PER_INSERT = 128
_CHUNK_BYTES = 1024 * 1024
_PIECE_BYTES = 64 * 1024
_TRIM_ROWS = 5000
# How long a long job stands back between its transactions, so that waiting appends get a turn.
_COURTESY_SECONDS = 0.002

_IN_ROOM = f"BETWEEN rooms.id << 40 AND (rooms.id << 40) + {MAX_POSITION}"
_HEAD = f"""
    SELECT rooms.id << 40, entries.id & {MAX_POSITION}, ts FROM rooms
    LEFT JOIN entries ON entries.id = (SELECT max(id) FROM entries WHERE id {_IN_ROOM})
    WHERE name = ?"""
# A trimmed room on protocol 2 keeps a row at position 1, which has only the mark and is no entry.
_TOMBSTONE = f"CAST(x'{UPGRADE_MARK.hex()}' AS TEXT)"
_FIRST = f"""
    SELECT (SELECT id FROM entries WHERE id {_IN_ROOM} AND sender != {_TOMBSTONE} ORDER BY id)
    FROM rooms WHERE name = ?"""
_SENDER = f"CASE WHEN sender < {_TOMBSTONE} THEN sender ELSE CAST(sender AS BLOB) END"
_RANGE = f"""
    SELECT entries.id & {MAX_POSITION}, {_SENDER}, ts, CAST(body AS BLOB), {{}}
    FROM rooms, entries
    WHERE name = ? AND entries.id BETWEEN (rooms.id << 40) + ? AND (rooms.id << 40) + ?
    ORDER BY entries.id"""
_CHECKED_RANGE = _RANGE.format("(SELECT crc FROM checksums WHERE checksums.id = entries.id)")
_PLAIN_RANGE = _RANGE.format("NULL")


def _checksum(entry: Entry) -> int:
    head = f"{entry.position} {entry.sender} {entry.ts} "
    return crc32(entry.body, crc32(head.encode(), entry.upgrade))


def _lacks_checksums(error: sqlite3.OperationalError) -> bool:
    return str(error) == "no such table: checksums"


class SqliteStore:
    """Owns one connection, and runs the SQL for one room's entries and snapshots.

    Its methods mean what `Log`'s do, and block. For one thread at a time.
    """

    def __init__(self, path: str, room: str, *, create: bool = True) -> None:
        self.room = room
        self.file = SqliteFile(path, create=create)
        self.space = Space(self.file)
        self.has_more = False  # whether the last read stopped at a bound, not at the log's end
        try:
            if not self.file.query("SELECT 1 FROM rooms WHERE name = ?", room):
                if not create:
                    raise contract.no_such_room(room, path)
                insert = "INSERT OR IGNORE INTO rooms (name) VALUES (?)"
                self.file.write(lambda: self.file.query(insert, room))
        except BaseException:
            self.close()
            raise

    def append(self, sender: str, body: bytes, *, upgrade: bool = False) -> int:
        contract.check_append(sender, body)
        _, [entry] = self.commit([(sender, body)], upgrade=upgrade)
        self.wake_others()
        return entry.position

    def commit(
        self, messages: Sequence[tuple[str, bytes]], *, upgrade: bool = False
    ) -> tuple[int | None, list[Entry]]:
        """Store checked messages at once. Returns the time of the entry before, and the entries."""
        size = sum(len(body) for _, body in messages)
        return self.space.adding(size, lambda: self.add(messages, upgrade=upgrade))

    def add(
        self, messages: Sequence[tuple[str, bytes]], *, upgrade: bool = False
    ) -> tuple[int | None, list[Entry]]:
        """`commit`, for use inside a write."""
        base, last, previous_ts = self._head()
        ts = time.time_ns() // 1000  # under the lock, so that time follows position
        entries = [
            Entry(position, sender, ts, body, upgrade)
            for position, (sender, body) in enumerate(messages, last + 1)
        ]
        self._insert(base, entries)
        return previous_ts, entries

    def commit_stamped(self, entries: list[Entry]) -> None:
        """Store entries that already have their positions and times."""
        size = sum(len(entry.body) for entry in entries)
        self.space.adding(size, lambda: self._insert(self._head()[0], entries))

    def _insert(self, base: int, entries: list[Entry]) -> None:
        db = self.file.db
        # Many rows a statement: each statement gives up the GIL and may wait 5 ms to get it back.
        for start in range(0, len(entries), ROWS_PER_INSERT):
            values: list[object] = []
            sums: list[int] = []
            for entry in entries[start : start + ROWS_PER_INSERT]:
                row = base + entry.position
                sender = UPGRADE_MARK + entry.sender.encode() if entry.upgrade else entry.sender
                values += (row, sender, entry.ts, entry.body)
                sums += (row, _checksum(entry))
            count = len(sums) // 2
            rows = ",".join(["(?,CAST(? AS TEXT),?,?)"] * count)
            db.execute(f"INSERT INTO entries VALUES {rows}", values)
            insert = f"INSERT INTO checksums VALUES {','.join(['(?,?)'] * count)}"
            try:
                db.execute(insert, sums)
            except sqlite3.OperationalError as error:
                if not _lacks_checksums(error):
                    raise
                for statement in CHECKSUMS_SCHEMA:
                    db.execute(statement)
                db.execute(insert, sums)

    @property
    def wakeup_pipes(self) -> str:
        return f"{self.file.path}-wake/{self.room}"

    def wake_others(self, skip: str | None = None) -> None:
        wakeup.wake_all(self.wakeup_pipes, skip)

    def _head(self) -> tuple[int, int, int | None]:
        """The room's first row id, and its last entry's position and time."""
        for base, last, ts in self.file.query(_HEAD, self.room):
            return base, last or 0, ts
        raise contract.room_deleted(self.room)

    def last_position(self) -> int:
        self.file.check_in_place()
        return self._head()[1]

    def first_position(self) -> int:
        for (first,) in self.file.query(_FIRST, self.room):
            return int(first or 1) & MAX_POSITION
        raise contract.room_deleted(self.room)

    def read(self, after: int, limit: int) -> list[Entry]:
        contract.check_read(after, limit)
        self.file.check_in_place()
        return self.file.read(lambda: self._read(after, limit))

    def _read(self, after: int, limit: int) -> list[Entry]:
        entries = self._range(after + 1, after + limit)
        if entries and entries[-1].position == after + len(entries):
            return entries
        if after >= self._head()[1]:
            return []
        first = self.first_position()
        if after + 1 < first:
            raise Trimmed(first)
        raise self.file.damaged(f"room {self.room!r} lacks entries after {message_id(after)}")

    def _range(self, first: int, last: int) -> list[Entry]:
        entries: list[Entry] = []
        if first > MAX_POSITION:
            return entries
        size = 0
        values = (self.room, first, min(last, MAX_POSITION))
        try:
            cursor = self.file.execute(_CHECKED_RANGE, values)
        except sqlite3.OperationalError as error:
            if not _lacks_checksums(error):
                raise
            cursor = self.file.execute(_PLAIN_RANGE, values)
        with closing(cursor):
            for position, sender, ts, body, crc in cursor:
                if upgrade := type(sender) is bytes:
                    if sender == UPGRADE_MARK and position == 1:
                        continue
                    if not sender.startswith(UPGRADE_MARK):
                        raise self._report_damage(position)
                    sender = sender.removeprefix(UPGRADE_MARK).decode(errors="replace")
                entry = Entry(position, sender, ts, body, upgrade)
                if body is None or crc not in (None, _checksum(entry)):
                    raise self._report_damage(position)
                entries.append(entry)
                size += len(body)
                if size >= contract.BATCH_BYTES:
                    break
        self.has_more = size >= contract.BATCH_BYTES or len(entries) > last - first
        return entries

    @property
    def _damage_report(self) -> str:
        return f"{self.file.path}-wake/.{self.room}.damaged"

    def _report_damage(self, position: int) -> LogBroken:
        """Those who read the entry while it was whole would never look at it again."""
        with suppress(OSError):
            os.makedirs(os.path.dirname(self._damage_report), exist_ok=True)
            with open(self._damage_report, "w") as report:
                report.write(str(position))
        return self.file.damaged(f"{message_id(position)} of room {self.room!r} fails its checksum")

    def check_reported_damage(self) -> None:
        """A report only says where to look, so a stale one stops nobody."""
        try:
            with open(self._damage_report) as report:
                position = int(report.read(20))
        except (OSError, ValueError):
            return
        self.file.query("PRAGMA shrink_memory")  # the cache may have the page as it was
        self.file.read(lambda: self._range(max(position, 1), max(position, 1)))

    def verify(self) -> None:
        """Read every entry, which raises `LogBroken` at the first that is damaged or missing."""
        after, last = self.first_position() - 1, self.last_position()
        while after < last:
            try:
                entries = self.read(after, contract.BATCH_ENTRIES)
                after = entries[-1].position if entries else last
            except Trimmed as trimmed:
                after = trimmed.first - 1

    def read_after(self, last_seen: Entry | None) -> list[Entry]:
        """The next batch, having checked that `last_seen` is still in the log."""
        if last_seen is None:
            return self.read(0, contract.BATCH_ENTRIES)
        entries = self.read(last_seen.position - 1, contract.BATCH_ENTRIES + 1)
        if not entries or entries[0] != last_seen:
            raise contract.history_changed(self.room, last_seen)
        if len(last_seen.body) >= contract.BATCH_BYTES:  # it filled the batch by itself
            return self.read(last_seen.position, contract.BATCH_ENTRIES)
        return entries[1:]

    def leave_tombstone(self) -> None:
        """In place of the first entry, so that an older reader is not told that a base is lost."""

        def work() -> None:
            row = self._head()[0] + 1
            self.file.query("DELETE FROM entries WHERE id = ?", row)
            self.file.query(f"INSERT INTO entries VALUES (?, {_TOMBSTONE}, 0, x'')", row)

        self.space.freeing(work)

    def trim(self, before: int, protocol: int = 1) -> None:
        base, last, _ = self._head()
        contract.check_trim(before, last)
        if protocol > 1 and before > 1:
            self.leave_tombstone()
        self._delete_rows(base + self.first_position(), base + before)
        self.space.give_back()

    def erase(self) -> None:
        """Remove a room that nobody appends to any more."""
        base, last, _ = self._head()
        self._delete_rows(base + self.first_position(), base + last + 1)
        self.space.freeing(lambda: self._forget(base >> 40))
        self.space.give_back()

    def _forget(self, room: int) -> None:
        self.file.query("DELETE FROM entries WHERE id = ?", (room << 40) + 1)  # a tombstone
        self.file.query("DELETE FROM snapshots WHERE room = ?", room)
        self.file.query("DELETE FROM rooms WHERE id = ?", room)

    def take_name(self, room: str) -> int:
        """Become `room`, which must be new or empty. Returns the last position."""

        def work() -> int:
            base, last, _ = self._head()
            for its_base, its_last, _ in self.file.query(_HEAD, room):
                if its_last:
                    raise contract.room_not_empty(room)
                self._forget(its_base >> 40)
            self.file.query("UPDATE rooms SET name = ? WHERE id = ?", room, base >> 40)
            return last

        last = self.file.write(work)
        self.room = room
        self.wake_others()
        return last

    def _delete_rows(self, start: int, stop: int) -> None:
        rows = _TRIM_ROWS

        def work() -> None:
            upto = min(start + rows, stop)
            self.file.query("DELETE FROM entries WHERE id >= ? AND id < ?", start, upto)

        while start < stop:
            try:
                self.space.freeing(work)
                start += rows
            except StoreFull:  # fewer rows need less of the write-ahead file
                if not (rows := rows // 8):
                    raise
            time.sleep(_COURTESY_SECONDS)

    def load_snapshot(self, slot: Slot = "newest") -> bytes | None:
        return None if (found := self.load_spooled(slot)) is None else found[:]

    def load_spooled(self, slot: Slot) -> Sliceable | None:
        self.file.check_in_place()

        def gather() -> Sliceable | None:
            chunks = self.file.query(
                "SELECT snapshot_chunks.rowid FROM rooms, snapshots, snapshot_chunks"
                " WHERE name = ? AND slot = ? AND room = rooms.id AND complete"
                " AND snapshot = snapshots.id ORDER BY number",
                self.room,
                slot,
            )
            whole = Spool()
            for (row,) in chunks:  # a SELECT would make two copies of each, in fresh memory
                with self.file.db.blobopen("snapshot_chunks", "data", row, readonly=True) as chunk:
                    while piece := chunk.read(_PIECE_BYTES):
                        whole.write(piece)
            return whole.finish() if chunks else None

        return self.file.read(gather)

    def save_snapshot(self, position: int, snapshot: Sliceable, slot: Slot = "newest") -> None:
        try:
            self._save(position, snapshot, slot)
        except StoreFull:
            if slot != "base":
                raise
            # What nothing relies on makes way: every room's cache, and unfinished saves.
            drop = "DELETE FROM snapshots WHERE slot = 'newest' OR NOT complete"
            self.space.freeing(lambda: self.file.query(drop))
            self._save(position, snapshot, slot)

    def _save(self, position: int, snapshot: Sliceable, slot: Slot) -> None:
        """A chunk a transaction, so that a large snapshot holds up nobody's append for long."""
        starts = range(0, len(snapshot) or 1, _CHUNK_BYTES)
        draft: int | None = None

        def add_chunk() -> int | None:
            room = self._head()[0] >> 40
            fingerprint = self._fingerprint(position)
            if self._is_outranked(room, slot, position, fingerprint):
                self.file.query("DELETE FROM snapshots WHERE id = ?", draft)
                return None
            if draft is None:
                if slot == "newest":  # their writers are dead, or about to be outranked
                    self.file.query(
                        "DELETE FROM snapshots"
                        " WHERE room = ? AND slot = ? AND NOT complete AND position <= ?",
                        *(room, slot, position),
                    )
                row = (room, slot, position, fingerprint)
                insert = "INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?, 0)"
                saved = self.file.execute(insert, row).lastrowid
            elif self.file.query("SELECT 1 FROM snapshots WHERE id = ?", draft):
                saved = draft
            else:  # a snapshot at least as far on has been completed meanwhile
                return None
            chunk = snapshot[start : start + _CHUNK_BYTES]
            self.file.query("INSERT INTO snapshot_chunks VALUES (?, ?, ?)", saved, start, chunk)
            if start == starts[-1]:
                self.file.query(
                    "DELETE FROM snapshots WHERE room = ? AND slot = ? AND id != ?"
                    " AND (complete OR position <= ? OR position > ?)",
                    *(room, slot, saved, position, self._head()[1]),
                )
                self.file.query("UPDATE snapshots SET complete = 1 WHERE id = ?", saved)
            return saved

        if slot == "newest" and free_bytes(self.file.path) < 2 * len(snapshot):
            raise disk_full(self.file.path)  # the last of the space is for entries
        try:
            for start in starts:
                if start:
                    time.sleep(_COURTESY_SECONDS)
                if slot == "base":
                    draft = self.space.freeing(add_chunk)
                else:
                    draft = self.space.adding(min(len(snapshot), _CHUNK_BYTES), add_chunk)
                if draft is None:
                    return
        except RoomlogError:
            if draft is not None:
                drop = "DELETE FROM snapshots WHERE id = ? AND NOT complete"
                with suppress(RoomlogError):
                    self.space.freeing(lambda: self.file.query(drop, draft))
            raise

    def _fingerprint(self, position: int) -> str | None:
        return next((entry.fingerprint for entry in self._range(position, position)), None)

    def _is_outranked(self, room: int, slot: Slot, position: int, fingerprint: str | None) -> bool:
        kept = (
            "SELECT position, fingerprint FROM snapshots WHERE room = ? AND slot = ? AND complete"
        )
        return any(
            (its_position > position or fingerprint is None)
            and its_fingerprint is not None
            and its_fingerprint == self._fingerprint(its_position)
            for its_position, its_fingerprint in self.file.query(kept, room, slot)
        )

    def close(self) -> None:
        self.file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
