"""Keeps large snapshots, and finished tasks' large values, in temporary files and not in memory."""

import io
import os
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet
from zlib import crc32

from roomlog.protocol.model import Task
from roomlog.protocol.packing import Span, move_out
from roomlog.protocol.state import RoomState

MEMORY_BYTES = 16 * 2**20
_WRITE_BYTES = 2**20
_KEEP_FREE_BYTES = 256 * 2**20  # the folder may share its disk with a log
_VALUE_FILE_BYTES = 64 * 2**20


class Spool:
    """Bytes that are appended, and read by slices. Past `MEMORY_BYTES` they go to a file.

    The file has no name, so it goes with this object or with the process. What it cannot take stays
    in memory. Nothing in it is ever rewritten, so a forked child can read it. Only the process
    that made it writes to the file, and another thread may read meanwhile.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        """It starts with the content of `file`, which it then owns."""
        self.head = b""  # goes before all that was written
        self._file = file
        # The length in the file, and what follows it. They are one value, so they change together.
        self._parts = os.fstat(file.fileno()).st_size if file else 0, io.BytesIO()
        self._write_at = MEMORY_BYTES
        self._maker = os.getpid()

    def __len__(self) -> int:
        in_file, tail = self._parts
        return len(self.head) + in_file + tail.tell()

    def __getitem__(self, part: slice, /) -> bytes:
        start, stop, _ = part.indices(len(self))
        in_file, tail = self._parts
        found = [self.head[start:stop]]
        start, stop = max(0, start - len(self.head)), stop - len(self.head)
        while self._file and start < (end := min(stop, in_file)):
            found.append(os.pread(self._file.fileno(), end - start, start))
            if not found[-1]:
                raise OSError("a file of roomlog's was cut short while it was in use")
            start += len(found[-1])
        if start < stop:  # `getvalue` makes no copy, and unlike `getbuffer` it blocks no write
            found.append(tail.getvalue()[start - in_file : stop - in_file])
        return b"".join(filter(None, found))

    def write(self, data: bytes) -> None:
        tail = self._parts[1]
        tail.write(data)
        if tail.tell() >= self._write_at:
            if self._maker == os.getpid():
                with suppress(OSError):
                    self._write_out()
            self._write_at = self._parts[1].tell() + _WRITE_BYTES

    def _write_out(self) -> None:
        import tempfile  # slow to import, and most readers never need it

        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        disk, (in_file, tail) = os.fstatvfs(self._file.fileno()), self._parts
        if disk.f_bavail * disk.f_frsize - tail.tell() >= _KEEP_FREE_BYTES:
            with tail.getbuffer() as data:
                written, rest = os.pwrite(self._file.fileno(), data, in_file), io.BytesIO()
                rest.write(data[written:])
            self._parts = in_file + written, rest

    def finish(self) -> "bytes | Spool":
        """Plain bytes, unless some are in the file."""
        in_file, tail = self._parts
        return self if in_file else self.head + tail.getvalue()

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class _Value:
    """A value's JSON in a spool. It is checked when read, since verdicts and snapshots use it."""

    __slots__ = ("__weakref__", "checksum", "length", "place")

    def __init__(self, spool: Spool, encoded: bytes) -> None:
        self.length, self.checksum = len(encoded), crc32(encoded)
        self.put(spool, encoded)

    def put(self, spool: Spool, encoded: bytes) -> None:
        spool.write(encoded)
        self.place = spool, len(spool) - self.length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, part: slice, /) -> bytes:
        spool, start = self.place
        if crc32(encoded := spool[start : start + self.length]) != self.checksum:
            raise OSError("a temporary file is damaged: check the disk of TMPDIR, and join again")
        return encoded[part]


class _ValueFiles:
    """Moves a finished task's large values to a series of files.

    Tasks are forgotten in about the order in which they finish, so the oldest file empties first.
    """

    def __init__(self) -> None:
        self._spool = Spool()
        self._values = WeakSet[_Value]()  # those of the newest file
        self._older: list[WeakSet[_Value]] = []
        self._maker = os.getpid()

    def __call__(self, task: Task) -> None:
        move_out(task, "packed_payload", self._keep)
        move_out(task, "packed_result", self._keep)
        move_out(task, "packed_update", self._keep)
        for kept in (*task.steps.values(), *task.late_results):
            move_out(kept, "packed_result", self._keep)
        for signals in task.signals.values():
            for signal in signals:
                move_out(signal, "packed_payload", self._keep)

    def _keep(self, encoded: bytes) -> Span:
        if len(self._spool) >= _VALUE_FILE_BYTES or self._maker != os.getpid():
            self._next_file()
        self._values.add(value := _Value(self._spool, encoded))
        return Span(value, 0, len(encoded))

    def _next_file(self) -> None:
        """Start a file, and move nearly empty ones into it: one task could keep each open."""
        older, self._older = self._older, [self._values]
        self._spool, self._values, self._maker = Spool(), WeakSet(), os.getpid()
        may_move = _VALUE_FILE_BYTES // 4
        for values in older:
            if (size := sum(map(len, values))) > may_move:
                self._older.append(values)
                continue
            may_move -= size
            for value in values:
                value.put(self._spool, value[:])
                self._values.add(value)

    def __reduce__(self) -> Any:
        return _ValueFiles, ()


def new_state() -> RoomState:
    """An empty room that will keep its finished tasks' large values out of memory."""
    state = RoomState()
    state.on_finished = _ValueFiles()
    return state
