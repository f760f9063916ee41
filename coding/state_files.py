"""Small local files that an agent's processes share."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

FORMAT = 1
_LOCK_SECONDS = 5


def read_bytes(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_bytes(path: str, data: bytes, mode: int = 0o600) -> None:
    with replacing(path, mode) as file:
        file.write(data)


@contextmanager
def replacing(path: str, mode: int = 0o600) -> Iterator[IO[bytes]]:
    """A reader sees the old content or the new, never a part."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.getpid()}.new"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            yield file
        os.replace(draft, path)
    except BaseException:
        if os.path.exists(draft):
            os.unlink(draft)
        raise


def version_of(path: str) -> list[int] | None:
    """Differs after any write. None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]


def read_notes(path: str) -> dict[str, Any]:
    """Empty if the file is missing, damaged or of another format: all of these can be rebuilt."""
    try:
        notes = json.loads(read_bytes(path) or b"{}")
    except ValueError:
        return {}
    return notes if isinstance(notes, dict) and notes.get("format") == FORMAT else {}


def write_notes(path: str, notes: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({**notes, "format": FORMAT}).encode())


@contextmanager
def locked(path: str) -> Iterator[None]:
    """For a read, change and write of `path`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".lock", "wb") as lock:
        for _ in range(_LOCK_SECONDS * 200):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.005)
        else:
            raise OSError(f"{lock.name} is locked by another process; resume or end it")
        yield
