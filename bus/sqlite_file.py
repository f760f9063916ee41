"""One connection to a file of rooms: its format, its locks and what its errors mean."""

import errno
import fcntl
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from roomlog.bus.errors import (
    HistoryChanged,
    LogBroken,
    LogUnreachable,
    NoSuchRoom,
    OutcomeUnknown,
    RoomlogError,
)

T = TypeVar("T")

APPLICATION_ID = 0x524D4C47  # "RMLG"
FORMAT_VERSION = 1
BUSY_SECONDS = 5.0

# An entry's id is (room id << 40) + position: with no second index, a commit writes one page.
_SCHEMA = (
    "CREATE TABLE rooms (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE)",
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY, sender TEXT NOT NULL, ts INTEGER NOT NULL, body BLOB NOT NULL)""",
    """CREATE TABLE snapshots (
        id INTEGER PRIMARY KEY AUTOINCREMENT, room INTEGER NOT NULL, slot TEXT NOT NULL,
        position INTEGER NOT NULL, fingerprint TEXT, complete INTEGER NOT NULL)""",
    "CREATE INDEX snapshots_by_room ON snapshots (room)",
    """CREATE TABLE snapshot_chunks (
        snapshot INTEGER NOT NULL REFERENCES snapshots ON DELETE CASCADE,
        number INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (snapshot, number))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)


class SqliteFile:
    """For one thread at a time. It waits up to `busy_seconds` for another process's lock."""

    def __init__(self, path: str, *, create: bool = True) -> None:
        self.path = path
        self.busy_seconds = BUSY_SECONDS
        if os.path.isdir(path):
            raise LogBroken(f"{path} is a folder: name a file in it, such as rooms.db")
        if not create and not os.path.exists(path):
            raise NoSuchRoom(f"there is no log at {path}")
        try:
            if not os.path.exists(path):
                _create_file(path)
            self.db = sqlite3.connect(
                path, timeout=0, isolation_level=None, check_same_thread=False
            )
            self._identity = self._stat()
        except OSError as error:
            kind = LogUnreachable if error.errno == errno.ENOSPC else LogBroken
            raise kind(f"cannot make a log at {path}: {error.strerror}") from None
        except sqlite3.Error as error:
            raise self._explain(error) from None
        try:
            self._prepare(create)
        except BaseException:
            self.db.close()
            raise

    def _prepare(self, create: bool) -> None:
        blank = self._is_blank()
        if blank and not create:
            raise NoSuchRoom(f"there is no log at {self.path}")
        if self.query("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise LogBroken(f"{self.path} needs a local file system: write-ahead logging failed")
        self.query("PRAGMA synchronous = FULL")
        self.query("PRAGMA foreign_keys = ON")
        self.query("PRAGMA journal_size_limit = 16777216")
        if blank:
            self.write(self._create_tables)

    def _create_tables(self) -> None:
        if self._is_blank():  # another process may have got there first
            for statement in _SCHEMA:
                self.db.execute(statement)

    def _is_blank(self) -> bool:
        [(application, version, tables)] = self.query(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        if not (application or version or tables):
            return True
        if application != APPLICATION_ID:
            raise LogBroken(f"{self.path} is another program's database: choose another file")
        if version != FORMAT_VERSION:
            raise LogBroken(
                f"{self.path} has format {version} and this roomlog reads format "
                f"{FORMAT_VERSION}: upgrade roomlog"
            )
        return False

    def _stat(self) -> tuple[int, int] | None:
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return status.st_dev, status.st_ino

    def check_in_place(self) -> None:
        """SQLite would carry on with an unlinked file, which no newcomer can see."""
        if self._stat() != self._identity:
            raise HistoryChanged(f"{self.path} was deleted or replaced while in use; join again")

    def query(self, sql: str, *values: object) -> list[Any]:
        try:
            return self.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._explain(error) from None

    def read(self, work: Callable[[], T]) -> T:
        """Run `work`, whose queries all see the file as of one moment."""
        self.query("BEGIN")
        try:
            return work()
        except sqlite3.Error as error:
            raise self._explain(error) from None
        finally:
            self._roll_back()

    def write(self, work: Callable[[], T]) -> T:
        """Run `work` under the write lock and commit durably. Every other writer waits for it."""
        self.check_in_place()
        committing = False
        try:
            self.execute("BEGIN IMMEDIATE", ())
            result = work()
            committing = True
            self.db.execute("COMMIT")
        except sqlite3.Error as error:
            raise self._explain(error, committing) from None
        finally:
            self._roll_back()
        return result

    def _roll_back(self) -> None:
        try:
            self.db.rollback()
        except sqlite3.Error:  # the error that led here says more
            return

    def execute(self, sql: str, values: tuple[object, ...]) -> sqlite3.Cursor:
        """For use inside `read` or `write`, which explain its errors."""
        # SQLite's own busy handler sleeps up to 100 ms at a time, for a lock held well under 1 ms.
        waited = 0.0
        while True:
            try:
                return self.db.execute(sql, values)
            except sqlite3.OperationalError as error:
                if _code(error) not in _BUSY or waited >= self.busy_seconds:
                    raise
            started = time.monotonic()
            time.sleep(min(0.0001 + waited / 16, 0.01))
            # Time for which this process was itself stopped is not the lock holder's fault.
            waited += min(time.monotonic() - started, 0.1)

    def _explain(self, error: sqlite3.Error, committing: bool = False) -> RoomlogError:
        code = _code(error)
        if code in _BUSY:
            return LogUnreachable(
                f"{self.path} is locked by another process; if one is stopped, resume or end it"
            )
        if code == sqlite3.SQLITE_FULL:
            return LogUnreachable(f"cannot write to {self.path}: the disk is full")
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_NOMEM):
            kind = OutcomeUnknown if committing else LogUnreachable
            return kind(f"cannot use {self.path}: {error}; check the disk and its free space")
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            return LogBroken(f"cannot use {self.path}: {error}; check its folder and permissions")
        return self.damaged(str(error))

    def damaged(self, cause: str) -> LogBroken:
        return LogBroken(
            f"{self.path} is damaged or is not a log ({cause}): restore it or choose another file"
        )

    def close(self) -> None:
        self.db.close()


def _create_file(path: str) -> None:
    """Users of a deleted file may still hold its side files, which would corrupt the new one."""
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.path.exists(path):
            for suffix in ("-wal", "-shm"):
                with suppress(FileNotFoundError):
                    os.unlink(path + suffix)
            # Closing a descriptor drops the process's locks on its file, and another thread may
            # be about to take some. So it is closed before the file has its name.
            os.close(os.open(path + "-new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))
            os.rename(path + "-new", path)
    finally:
        os.close(lock)


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
