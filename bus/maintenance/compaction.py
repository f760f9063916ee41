"""Archives a room's old entries to a file, and then trims them from the log.

Three steps, each durable before the next: the archive, the base snapshot, the trim. The archive is
only ever extended, and what it already holds is compared with the log, so a run that is killed or
repeated loses nothing and the next one carries on. Only in a store too full for the base does the
trim come before it; the archive can rebuild a base.
"""

import asyncio
import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from roomlog.bus import contract, pacing
from roomlog.bus.errors import LogBroken, RoomlogError, StoreFull
from roomlog.bus.history import BaseLost, CompactionBase, read_batches, start_of, stored_base
from roomlog.bus.log import Log
from roomlog.bus.maintenance.admin import direct_log
from roomlog.bus.maintenance.collection import collect
from roomlog.bus.maintenance.exports import base_line, read_export
from roomlog.bus.maintenance.value_lines import MARK, ValueLines
from roomlog.bus.stored import StoredLog
from roomlog.bus.values import refs_in, refs_in_body
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.export_format import to_line
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState

KEEP_ENTRIES = 10_000
_ENTRIES_AT_ONCE = 128  # it may share its event loop with a member or a gateway


class Compacted(NamedTuple):
    archived: int  # entries that this run took out of the room's history
    base: int  # the last position that is archived; 0 if none is
    last: int


async def compact(log: Log, path: str, keep: int = KEEP_ENTRIES) -> Compacted:
    """Archive all but the newest `keep` entries. The room stays in use meanwhile.

    `path` is a new file, or the archive of this room's previous compaction. Fewer than `keep`
    are left only if an earlier run had already stored its base further on.
    """
    if keep < 0:
        raise ValueError(f"cannot keep {keep} entries: give 0 or more")
    return await compact_through(log, path, await direct_log(log).last_position() - keep)


async def compact_through(
    log: Log, path: str | None, target: int, *, previous: str | None = None
) -> Compacted:
    """`compact` up to position `target`. With no `path`, the entries are gone for good.

    If the archive `previous` ends at the base, a new file leaves out the base's large values.
    """
    stored = direct_log(log)
    last = await log.last_position()
    # A run that died before its trim has stored a base. Exports start there once anything is
    # trimmed, so an archive that stopped short of it would leave a gap.
    begun = await stored_base(log)
    target = max(target, begun.entry.position if begun else 0)
    if path is None or not os.path.exists(path):
        base = await start_of(log)
        start = base.entry.position if base else 0
        if target <= max(start, 1):
            return await _trim(stored, base, Compacted(0, start, last))
        if path is None:
            return await _discard(stored, base, target, last)
    with _Archive.locked(path, log.room) as archive:
        try:
            base = await start_of(log)
        except BaseLost:
            base = await _rebuild_base(stored, archive)
        from_the_top = await asyncio.to_thread(archive.seek_past, base)
        state = await _state_at(base)
        if from_the_top and not (base and previous and _ends_with(previous, base.entry)):
            async for _, line in ValueLines(log).of(refs_in(state)):
                archive.add_value(line)
        start = state.position
        first, newest, body_bytes = await _archive(log, archive, state, target)
        await asyncio.to_thread(archive.sync)
        if first and newest:
            if await log.read(first.position - 1, 1) != [first]:
                raise contract.history_changed(log.room, first)
            base = CompactionBase(newest, await pacing.whole(await pacing.dump(state, newest)))
            try:
                await _save_base(stored, base)
            except StoreFull as error:
                if body_bytes < 2 * len(base.snapshot):  # the trim might not make room for it
                    raise StoreFull(f"{error}; nothing was trimmed: make room first") from None
                await _trim_then_save(stored, base, path)
        return await _trim(stored, base, Compacted(state.position - start, state.position, last))


def _ends_with(path: str, entry: Entry) -> bool:
    line = to_line(entry) + b"\n"
    try:
        with open(path, "rb") as file:
            file.seek(-len(line), os.SEEK_END)
            return file.read() == line
    except OSError:  # it is shorter than that, or out of reach
        return False


async def _state_at(base: CompactionBase | None) -> RoomState:
    return await pacing.load(base.snapshot, base.entry) if base else RoomState()


async def _discard(
    log: StoredLog, base: CompactionBase | None, target: int, last: int
) -> Compacted:
    """The base always comes before the trim here, since nothing could rebuild it."""
    state = await _state_at(base)
    start, newest = state.position, None
    async for batch in read_batches(log, start, target):
        for newest in batch:
            judge(state, newest)
            if not newest.position % _ENTRIES_AT_ONCE:
                await pacing.breathe()
    if newest is not None:
        if await log.read(newest.position - 1, 1) != [newest]:
            raise contract.history_changed(log.room, newest)
        base = CompactionBase(newest, await pacing.whole(await pacing.dump(state, newest)))
        await _save_base(log, base)
    return await _trim(log, base, Compacted(state.position - start, state.position, last))


async def _archive(
    log: Log, archive: "_Archive", state: RoomState, target: int
) -> tuple[Entry | None, Entry | None, int]:
    """Write and fold entries up to `target`. Returns the first, the last and their size."""
    first = newest = None
    size, values = 0, ValueLines(log)
    async for batch in read_batches(log, state.position):
        for entry in batch:
            if entry.position > target:
                if archive.unchecked:
                    raise archive.too_long(entry)
                return first, newest, size
            async for _, line in values.of(refs_in_body(entry.body)):
                archive.add_value(line)
            archive.add(to_line(entry))
            judge(state, entry)
            first, newest = first or entry, entry
            size += len(entry.body)
            if not entry.position % _ENTRIES_AT_ONCE:
                await pacing.breathe()
    if archive.unchecked:
        raise archive.foreign("it goes on past the end of the log")
    return first, newest, size


async def _save_base(log: StoredLog, base: CompactionBase) -> None:
    await log.save_slot("base", base.entry.position, base.snapshot)
    kept = await stored_base(log)
    if kept is None or kept.entry.position < base.entry.position:
        raise LogBroken(f"room {log.room!r} did not keep its base snapshot, so nothing was trimmed")


async def _trim_then_save(log: StoredLog, base: CompactionBase, archive: str) -> None:
    await log.trim(base.entry.position, base.protocol)
    try:
        await log.save_slot("base", base.entry.position, base.snapshot)
    except StoreFull as error:
        raise StoreFull(
            f"{error}; nobody can join room {log.room!r} until you make room and run "
            f"`roomlog compact` again with {archive}"
        ) from None


async def _trim(log: StoredLog, base: CompactionBase | None, outcome: Compacted) -> Compacted:
    if base:
        await log.trim(base.entry.position, base.protocol)
    await collect(log)
    return outcome


async def _rebuild_base(log: StoredLog, archive: "_Archive") -> CompactionBase:
    state, last = await asyncio.to_thread(archive.replay)
    first = await log.first_position()
    if last is None or last.position < first:
        raise archive.foreign(f"it does not reach {message_id(first)}, where the log starts")
    found = await log.read(last.position - 1, 1)
    if not found or to_line(found[0]) != to_line(last):
        raise archive.foreign(f"its {last.id} is not the log's")
    base = CompactionBase(found[0], snapshot.dump(state, found[0]))
    await _save_base(log, base)
    return base


class _Archive:
    """Owns the locked archive file during one compaction. Entries are only added at its end."""

    def __init__(self, file: BinaryIO, path: str, room: str) -> None:
        self._file, self._path, self._room = file, path, room
        self.unchecked = 0  # bytes between the file's cursor and where it ended when it was opened

    @classmethod
    @contextmanager
    def locked(cls, path: str, room: str) -> Iterator["_Archive"]:
        if os.path.exists(path) and not os.path.isfile(path):
            raise ValueError(f"{path} is not a regular file, so it cannot keep an archive")
        try:
            with open(path, "a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield cls(file, path, room)
        except BlockingIOError:
            raise RoomlogError(f"another compaction is writing {path}") from None
        except OSError as error:
            hint = ": name a file on another disk" if error.errno == errno.ENOSPC else ""
            raise type(error)(
                f"cannot write the archive {path}: {error.strerror}; nothing was trimmed{hint}"
            ) from None

    def foreign(self, why: str) -> ValueError:
        return ValueError(
            f"{self._path} is not the latest archive of room {self._room!r}: {why}; "
            "name that archive, or a new file"
        )

    def too_long(self, entry: Entry) -> ValueError:
        self._skip_values()
        line = to_line(entry)
        if not line.startswith(self._file.read(len(line))):
            return self.foreign("it holds something else")
        return ValueError(
            f"{self._path} already holds {entry.id}, which is to stay in the log: name a new file "
            "if this is a backup, or keep fewer if it is an interrupted compaction's"
        )

    def _items(self) -> Iterator[CompactionBase | Entry]:
        self._file.seek(0)
        whole_lines = (line for line in self._file if line.endswith(b"\n"))
        return read_export(whole_lines, self._path)

    def replay(self) -> tuple[RoomState, Entry | None]:
        state, last = RoomState(), None
        for item in self._items():
            if isinstance(item, CompactionBase):
                state, last = item.state(), item.entry
            else:
                last = judge(state, item).entry
        return state, last

    def seek_past(self, base: CompactionBase | None) -> bool:
        """Go to where the entry after `base` belongs. Returns whether the file starts there.

        A new file gets the base itself first.
        """
        size = self._file.seek(0, os.SEEK_END)
        opening = base_line(base) + b"\n" if base else b""
        self._file.seek(0)
        if base is None or opening.startswith(self._file.read(len(opening))):
            self._file.seek(0)
            self.unchecked = size
            self._put(opening)
            return True
        for item in self._items():
            entry = item.entry if isinstance(item, CompactionBase) else item
            if entry.position == base.entry.position and to_line(entry) == to_line(base.entry):
                self.unchecked = size - self._file.tell()
                return False
        raise self.foreign(f"it lacks {base.entry.id}, the last entry that was archived")

    def add_value(self, line: bytes | None) -> None:
        """Values may have been lost or mended since an earlier run, so theirs are not compared."""
        if not self._skip_values() and line is not None:
            self._put(line + b"\n")

    def _skip_values(self) -> bool:
        """Pass the cursor's value lines, and cut off a torn one. Returns whether more follows."""
        while self.unchecked:
            at = self._file.tell()
            line = self._file.readline()
            torn = not line.endswith(b"\n")
            if not (line.startswith(MARK) or (torn and MARK.startswith(line))):
                self._file.seek(at)
                return True
            if torn:
                self._file.seek(self._file.truncate(at))
            self.unchecked -= len(line)
        return False

    def add(self, line: bytes) -> None:
        self._skip_values()
        self._put(line + b"\n")

    def _put(self, data: bytes) -> None:
        if self.unchecked:
            there = self._file.read(min(len(data), self.unchecked))
            if not data.startswith(there):
                raise self.foreign("it holds something else")
            self.unchecked -= len(there)
            data = data[len(there) :]
        if data:  # even an empty write would move the cursor to the end
            self._file.write(data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        folder = os.open(os.path.dirname(os.path.realpath(self._path)), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
