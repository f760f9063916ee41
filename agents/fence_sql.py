"""Fences for SQL rows, in the caller's own transaction, on SQLite and PostgreSQL.

Tokens are kept in a table beside the caller's, so a row is fenced before it is inserted and after
it is deleted. The write to that table locks the fence until the transaction ends.
"""

import json
import sqlite3
from collections.abc import Generator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any
from uuid import UUID

from roomlog.agents.fence import Holder, refuse_shared, stale, token_of
from roomlog.agents.held import Held
from roomlog.agents.values import check_seconds
from roomlog.protocol.messages import DEFAULT_LEASE_SECONDS

if TYPE_CHECKING:
    import psycopg

Key = str | int | UUID | tuple[str | int | UUID, ...]
# Yields statements and is sent the first row of each, so that one script serves every driver.
Script = Generator[tuple[str, tuple[object, ...]], Any, None]

TABLE = "roomlog_fences_v1"
_CREATE = """CREATE TABLE IF NOT EXISTS {fences} (
    table_name text NOT NULL, row_key text NOT NULL, token bigint NOT NULL,
    PRIMARY KEY (table_name, row_key))"""
_RAISE = """INSERT INTO {fences} AS fence VALUES ({p}, {p}, {p}) ON CONFLICT (table_name, row_key)
    DO UPDATE SET token = {greatest}(fence.token, excluded.token)"""
_FIND_IN_POSTGRES = f"""SELECT quote_ident(nspname)::text, relname::text,
    to_regclass(quote_ident(nspname) || '.{TABLE}') IS NOT NULL
    FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE pg_class.oid = to_regclass(%s) AND relkind IN ('r', 'p')"""
_LIMIT_IDLING = """SELECT set_config(name, least(nullif(setting::bigint, 0), %s)::text, true)
    FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout'"""
_CREATION_LOCK = int.from_bytes(b"roomlog")
_NO_TRANSACTION = "a fence lasts as long as its transaction, and this connection is in autocommit"


def fence_row(
    connection: "sqlite3.Connection | psycopg.Connection[Any]",
    table: str,
    key: Key,
    holder: Holder,
    *,
    idle_seconds: float | None = None,
) -> None:
    """Call it first in each transaction that reads or writes the row of `table` with this `key`.

    Raises `StaleToken` if a later holder has come. PostgreSQL ends a session that then idles in
    the transaction for `idle_seconds` (default: the lease's length), so that a frozen holder
    cannot keep its successor waiting.
    """
    row = _Row(table, key, holder, idle_seconds)
    cursor: Any
    if isinstance(connection, sqlite3.Connection):
        script, cursor = row.in_sqlite(connection), connection.cursor()
        cursor.row_factory = None
    else:
        script, cursor = row.in_postgres(connection), _postgres_cursor(connection, awaited=False)
    with closing(cursor), suppress(StopIteration):
        statement = next(script)
        while True:
            cursor.execute(*statement)
            statement = script.send(cursor.fetchone() if cursor.description else None)


async def fence_row_async(
    connection: "psycopg.AsyncConnection[Any]",
    table: str,
    key: Key,
    holder: Holder,
    *,
    idle_seconds: float | None = None,
) -> None:
    """`fence_row` for psycopg's `AsyncConnection`."""
    script = _Row(table, key, holder, idle_seconds).in_postgres(connection)
    async with _postgres_cursor(connection, awaited=True) as cursor:
        with suppress(StopIteration):
            statement = next(script)
            while True:
                await cursor.execute(*statement)
                statement = script.send(await cursor.fetchone() if cursor.description else None)


def _postgres_cursor(connection: object, *, awaited: bool) -> Any:
    """A plain cursor, whatever row and cursor factories the caller has set."""
    with suppress(ImportError):  # then it is no connection of psycopg's
        import psycopg
        from psycopg.rows import tuple_row

        if isinstance(connection, psycopg.AsyncConnection) and awaited:
            return psycopg.AsyncCursor(connection, row_factory=tuple_row)
        if isinstance(connection, psycopg.Connection) and not awaited:
            return psycopg.Cursor(connection, row_factory=tuple_row)
    raise TypeError(
        "fence_row takes a Connection of sqlite3 or psycopg, and fence_row_async psycopg's "
        f"AsyncConnection; this is {type(connection).__module__}.{type(connection).__name__}"
    )


class _Row:
    def __init__(self, table: str, key: Key, holder: Holder, idle_seconds: float | None) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if not parts or any(
            isinstance(p, bool) or not isinstance(p, str | int | UUID) for p in parts
        ):
            raise TypeError(
                f"a key is a string, an integer, a UUID or a tuple of them, not {key!r}"
            )
        self._table = table
        self._key = json.dumps([f"{part}" for part in parts])  # so 7 and "7" are one row
        self._what = f"row {key!r} of {table}"
        refuse_shared(holder, self._what)
        self._token = token_of(holder)
        length = holder._holding.length if isinstance(holder, Held) else DEFAULT_LEASE_SECONDS
        idle = length if idle_seconds is None else check_seconds("idle_seconds", idle_seconds)
        self._idle_ms = min(round(idle * 1000), 2**31 - 1)

    def in_sqlite(self, connection: sqlite3.Connection) -> Script:
        if not connection.in_transaction:
            if connection.isolation_level is None or getattr(connection, "autocommit", 0) is True:
                raise ValueError(f"{_NO_TRANSACTION}: execute BEGIN IMMEDIATE first")
            yield "BEGIN IMMEDIATE", ()
        # Written first: a transaction that has only read cannot wait for the write lock.
        yield _CREATE.format(fences=f"main.{TABLE}"), ()
        yield f"DELETE FROM main.{TABLE} WHERE 0", ()
        find = "SELECT 1 FROM main.sqlite_master WHERE type = 'table' AND name = ? COLLATE NOCASE"
        if (yield find, (self._table,)) is None:
            raise self._no_table()
        row = (self._table.lower(), self._key)
        yield _RAISE.format(fences=f"main.{TABLE}", p="?", greatest="max"), (*row, self._token)
        read = f"SELECT token FROM main.{TABLE} WHERE table_name = ? AND row_key = ?"
        self._judge((yield read, row)[0])

    def in_postgres(self, connection: Any) -> Script:
        if connection.autocommit and connection.info.transaction_status.name == "IDLE":
            raise ValueError(f"{_NO_TRANSACTION}: call it inside connection.transaction()")
        yield _LIMIT_IDLING, (self._idle_ms,)
        if (found := (yield _FIND_IN_POSTGRES, (self._table,))) is None:
            raise self._no_table()
        schema, name, exists = found
        fences = f"{schema.replace('%', '%%')}.{TABLE}"
        if not exists:
            yield "SELECT pg_advisory_xact_lock(%s)", (_CREATION_LOCK,)  # IF NOT EXISTS can race
            yield _CREATE.format(fences=fences), ()
        upsert = _RAISE.format(fences=fences, p="%s", greatest="greatest") + " RETURNING token"
        self._judge((yield upsert, (name, self._key, self._token))[0])

    def _judge(self, highest: int) -> None:
        if highest > self._token:
            raise stale(self._what, self._token, highest)

    def _no_table(self) -> ValueError:
        return ValueError(f"there is no table {self._table!r} to fence")
