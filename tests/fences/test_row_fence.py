import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from threading import Barrier
from uuid import UUID

import psycopg
import pytest
from psycopg.rows import dict_row

from roomlog.agents import StaleToken, fence_row, fence_row_async, join
from support.waiting import eventually_sync


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def connect(request, tmp_path):
    """Opens connections to a database whose table `accounts` has the row (1, 0)."""
    dsn = request.getfixturevalue("postgres_dsn") if request.param == "postgres" else None
    with ExitStack() as stack:

        def connect(autocommit=False):
            if dsn:
                return stack.enter_context(closing(psycopg.connect(dsn, autocommit=autocommit)))
            level = None if autocommit else ""
            options = {"timeout": 60, "isolation_level": level, "check_same_thread": False}
            return stack.enter_context(closing(sqlite3.connect(tmp_path / "db", **options)))

        db = connect(autocommit=True)
        db.execute("CREATE TABLE accounts (id integer PRIMARY KEY, balance integer)")
        db.execute("INSERT INTO accounts VALUES (1, 0)")
        yield connect


on_postgres = pytest.mark.parametrize(
    "connect", [pytest.param("postgres", marks=pytest.mark.heavy)], indirect=True
)


def balance(db):
    return db.execute("SELECT balance FROM accounts").fetchone()[0]


def commit_fence(db, token, table="accounts", key=1):
    try:
        fence_row(db, table, key, token)
        db.commit()
    finally:
        db.rollback()


def test_a_lower_token_is_refused_however_the_row_is_spelt(connect):
    db, big = connect(), 1_798_187_713_431_948
    commit_fence(db, big)
    commit_fence(db, big)
    for table, key in [("accounts", 1), ("ACCOUNTS", "1"), ("Accounts", (1,))]:
        with pytest.raises(StaleToken, match=f"fence is at {big}, above token {big - 1}"):
            commit_fence(connect(), big - 1, table, key)


def test_each_row_has_a_fence_of_its_own(connect):
    db = connect()
    keys = [1, 2, ("a", "b"), 'a", "b', "a,b", UUID(int=1), "'; DROP TABLE accounts; --", "%s\0"]
    for token, key in enumerate(keys):
        commit_fence(db, 100 - token, key=key)
    db.execute("CREATE TABLE other (id integer)")
    commit_fence(db, 1, "other")
    assert balance(db) == 0


def test_the_fence_is_part_of_the_callers_transaction(connect):
    db = connect()
    fence_row(db, "accounts", 1, 9)
    db.execute("UPDATE accounts SET balance = 9")
    db.rollback()
    commit_fence(db, 1)
    assert balance(db) == 0


def test_committing_after_a_refusal_does_not_lower_the_fence(connect):
    db = connect()
    commit_fence(db, 9)
    with pytest.raises(StaleToken):
        fence_row(db, "accounts", 1, 1)
    db.commit()
    with pytest.raises(StaleToken):
        commit_fence(db, 8)


def test_racing_holders_lose_no_update_even_on_first_use(connect):
    tokens, start = iter(range(1, 61)), Barrier(4)

    def deposit(db):
        start.wait()
        deposits = 0
        for token in tokens:
            with suppress(StaleToken):
                fence_row(db, "accounts", 1, token)
                db.execute(f"UPDATE accounts SET balance = {balance(db) + 1}")
                deposits += 1
            db.commit()
        return deposits

    with ThreadPoolExecutor(4) as pool:
        deposits = sum(pool.map(deposit, [connect() for _ in range(4)]))
    assert balance(connect()) == deposits > 0


def test_autocommit_needs_a_transaction(connect):
    db = connect(autocommit=True)
    with pytest.raises(ValueError, match="autocommit"):
        fence_row(db, "accounts", 1, 1)
    db.execute("BEGIN")
    fence_row(db, "accounts", 1, 2)
    db.execute("COMMIT")
    with pytest.raises(StaleToken):
        commit_fence(connect(), 1)


def test_the_callers_row_factory_is_neither_used_nor_changed(connect):
    db = connect()
    on_sqlite = isinstance(db, sqlite3.Connection)
    db.row_factory = (lambda cursor, row: {"n": row[0]}) if on_sqlite else dict_row
    commit_fence(db, 1)
    assert db.execute("SELECT 1 AS n").fetchone() == {"n": 1}


async def test_misuse_is_named(connect, memory_url):
    db = connect()
    with pytest.raises(ValueError, match="no table 'acounts'"):
        commit_fence(db, 1, "acounts")
    for key in (None, 1.0, True, (), [1]):
        with pytest.raises(TypeError, match="a key is"):
            fence_row(db, "accounts", key, 1)
    with pytest.raises(ValueError, match="idle_seconds is 0"):
        fence_row(db, "accounts", 1, 1, idle_seconds=0)
    with pytest.raises(TypeError, match=r"this is \w+\.Cursor"):
        fence_row(db.cursor(), "accounts", 1, 1)
    with pytest.raises(TypeError, match="AsyncConnection"):
        await fence_row_async(db, "accounts", 1, 1)
    async with join("r", "a", memory_url) as room, room.lease("x", mode="shared") as lease:
        with pytest.raises(ValueError, match="a shared lease cannot write"):
            fence_row(db, "accounts", 1, lease)


@on_postgres
def test_a_stale_writer_that_waited_for_the_lock_is_refused(connect):
    new, old, watcher = connect(), connect(), connect(autocommit=True)
    commit_fence(old, 1)
    fence_row(new, "accounts", 1, 2)
    blockers = f"SELECT pg_blocking_pids({old.info.backend_pid})"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(commit_fence, old, 1)
        eventually_sync(lambda: watcher.execute(blockers).fetchone()[0])
        new.commit()
        assert isinstance(waiting.exception(), StaleToken)


@on_postgres
def test_the_idle_limit_is_local_and_never_raised(connect):
    db, show = connect(), "SHOW idle_in_transaction_session_timeout"
    fence_row(db, "accounts", 1, 1, idle_seconds=40)
    fence_row(db, "accounts", 2, 1, idle_seconds=50)
    assert db.execute(show).fetchone() == ("40s",)
    db.commit()
    assert db.execute(show).fetchone() == ("0",)


@on_postgres
def test_the_fence_lives_in_the_tables_schema_whatever_the_search_path(connect):
    one, other = connect(), connect()
    one.execute('CREATE SCHEMA "100% odd"; CREATE TABLE "100% odd"."T" (id integer)')
    commit_fence(one, 2, '"100% odd"."T"')
    other.execute('SET search_path TO "100% odd"')
    with pytest.raises(StaleToken):
        commit_fence(other, 1, '"T"')


@pytest.mark.heavy
async def test_an_async_connection_is_fenced_and_rolls_back(postgres_dsn, memory_url):
    async with (
        await psycopg.AsyncConnection.connect(postgres_dsn, autocommit=True) as db,
        join("r", "a", memory_url) as room,
        room.lease("accounts/1") as lease,
    ):

        async def insert(holder, name):
            async with db.transaction():
                await db.execute("INSERT INTO accounts VALUES (%s)", [name])
                await fence_row_async(db, "accounts", 1, holder)

        await db.execute("CREATE TABLE accounts (name text)")
        await insert(lease, "new")
        with pytest.raises(StaleToken):
            await insert(lease.token - 1, "old")
        assert await (await db.execute("TABLE accounts")).fetchall() == [("new",)]
        with pytest.raises(TypeError, match="fence_row_async"):
            fence_row(db, "accounts", 1, lease)
