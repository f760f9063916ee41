"""Keeps large snapshots, and finished tasks' large values, in temporary files and not in memory."""

import io
import os
from contextlib import suppress
from typing import IO, Any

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
    in memory. Nothing in it is ever rewritten, so a forked child can read it. Only its maker adds.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        """It starts with the content of `file`, which it then owns."""
        self.head = b""  # goes before all that was written
        self._file = file
        self._in_file = os.fstat(file.fileno()).st_size if file else 0
        self._tail = io.BytesIO()
        self._write_at = MEMORY_BYTES
        self._maker = os.getpid()

    def __len__(self) -> int:
        return len(self.head) + self._in_file + self._tail.tell()

    def __getitem__(self, part: slice, /) -> bytes:
        start, stop, _ = part.indices(len(self))
        found = [self.head[start:stop]]
        start, stop = max(0, start - len(self.head)), stop - len(self.head)
        while self._file and start < (end := min(stop, self._in_file)):
            found.append(os.pread(self._file.fileno(), end - start, start))
            if not found[-1]:
                raise OSError("a file of roomlog's was cut short while it was in use")
            start += len(found[-1])
        if start < stop:
            with self._tail.getbuffer() as tail:
                found.append(bytes(tail[start - self._in_file : stop - self._in_file]))
        return b"".join(filter(None, found))

    def write(self, data: bytes) -> None:
        self._tail.write(data)
        if self._tail.tell() >= self._write_at:
            if self._maker == os.getpid():
                with suppress(OSError):
                    self._write_out()
            self._write_at = self._tail.tell() + _WRITE_BYTES

    def _write_out(self) -> None:
        import tempfile  # slow to import, and most readers never need it

        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        disk, size = os.fstatvfs(self._file.fileno()), self._tail.tell()
        if disk.f_bavail * disk.f_frsize - size >= _KEEP_FREE_BYTES:
            with self._tail.getbuffer() as tail:
                written = os.pwrite(self._file.fileno(), tail, self._in_file)
                self._tail = io.BytesIO()
                self._tail.write(tail[written:])
            self._in_file += written

    def finish(self) -> "bytes | Spool":
        """Plain bytes, unless some are in the file."""
        return self if self._in_file else self.head + self._tail.getvalue()

    def __del__(self) -> None:
        if self._file:
            self._file.close()


class _ValueFiles:
    """Tasks are forgotten in about the order in which they finish, so the files go in turn."""

    def __init__(self) -> None:
        self._spool = Spool()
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
            self._spool, self._maker = Spool(), os.getpid()
        start = len(self._spool)
        self._spool.write(encoded)
        return Span(self._spool, start, len(encoded))

    def __reduce__(self) -> Any:
        return _ValueFiles, ()


def new_state() -> RoomState:
    """An empty room that will keep its finished tasks' large values out of memory."""
    state = RoomState()
    state.on_finished = _ValueFiles()
    return state
