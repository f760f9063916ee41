"""The embedded log against real processes, signals and bad files."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, aclosing, closing

import pytest

from roomlog.bus import HistoryChanged, LogBroken, LogUnreachable, NoSuchRoom, OutcomeUnknown
from roomlog.bus.maintenance import admin
from roomlog.bus.sqlite import log as sqlite
from roomlog.bus.sqlite.store import SqliteStore
from roomlog.bus.values import Value
from support.logs import fill, following, read_all
from support.processes import freeze, python_process, thaw
from support.waiting import eventually

WRITER = """
import sys
from roomlog.bus.sqlite.store import SqliteStore
print("ready", flush=True)
size, count = map(int, input().split())
with SqliteStore(sys.argv[1], sys.argv[2]) as store:
    for n in range(count):
        print(store.append("w", (b"%d" % n).ljust(size)), n, flush=True)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rooms.db"


@pytest.fixture
def url(sqlite_url):
    return sqlite_url


def outsider(path):
    return closing(sqlite3.connect(path, isolation_level=None, timeout=30))


def go(writer, size, count):
    print(size, count, file=writer.stdin, flush=True)


def test_the_store_imports_nothing_heavy(path):
    source = f"""
import sys, argparse, msgspec, sqlite3
before = set(sys.modules)
from roomlog.bus import resolve_url
from roomlog.bus.sqlite.store import SqliteStore
resolve_url(None)
SqliteStore({str(path)!r}, "room").append("a", b"")
print(*(name for name in set(sys.modules) - before if not name.startswith("roomlog")))
"""
    added = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    heavy = {"asyncio", "pydantic", "nats", "pathlib", "urllib", "threading", "socket", "logging"}
    assert not heavy & {name.partition(".")[0] for name in added}
    assert path.exists()


async def test_looking_creates_no_file(tmp_path, opened):
    url = f"sqlite://{tmp_path}/folder/rooms.db"
    with pytest.raises(NoSuchRoom):
        await opened(url, create=False)
    with pytest.raises(NoSuchRoom):
        await admin.delete_room(url, "room")
    assert await admin.list_rooms(url) == []
    assert list(tmp_path.iterdir()) == []


async def test_processes_race_to_create_and_fill_a_file(path, url, opened, room_name):
    with ExitStack() as stack:
        writers = [stack.enter_context(python_process(WRITER, path, room_name)) for _ in range(6)]
        assert all(writer.stdout.readline() == "ready\n" for writer in writers)
        for writer in writers:
            go(writer, 0, 40)
        acknowledged = [line.split() for writer in writers for line in writer.stdout]
    entries = await read_all(await opened(url))
    assert len(entries) == 240
    assert {e.position: e.body for e in entries} == {int(p): n.encode() for p, n in acknowledged}
    assert [entry.ts for entry in entries] == sorted(entry.ts for entry in entries)


async def test_a_writer_wakes_followers_without_any_polling(path, url, opened, monkeypatch):
    monkeypatch.setattr(sqlite, "POLL_SECONDS", 3600)
    log = await opened(url)
    async with following(log) as follower:
        with python_process(WRITER, path, log.room) as writer:
            await eventually(lambda: log._waiters)
            go(writer, 0, 50)
            await follower.reaches(50)


async def test_polling_covers_a_commit_that_woke_nobody(path, log):
    async with following(log) as follower:
        await eventually(lambda: log._waiters)
        with SqliteStore(str(path), log.room) as store:
            store.commit([("a", b"quiet")])
        await follower.reaches(1)


async def test_polling_covers_a_file_system_without_pipes(path, url, opened, monkeypatch):
    monkeypatch.delattr(os, "mkfifo")
    log = await opened(url)
    async with following(log) as follower:
        await (await opened(url)).append("a", b"")
        await follower.reaches(1)


async def test_wakeup_pipes_do_not_pile_up(path, log):
    folder = path.parent / "rooms.db-wake" / log.room
    async with following(log) as follower:
        await eventually(folder.exists)
        os.mkfifo(folder / "a-killed-waiters")
        await log.append("a", b"")
        await follower.reaches(1)
        assert len(os.listdir(folder)) == 1
    await log.close()
    assert os.listdir(folder) == []


async def test_a_held_lock_blocks_no_loop_and_queued_appends_share_a_commit(path, log):
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        appends = asyncio.ensure_future(fill(log, 100))
        await eventually(lambda: len(log._unanswered) == 100)
        assert await log.last_position() == 0
        db.execute("COMMIT")
    assert await appends == list(range(1, 101))
    assert len({entry.ts for entry in await read_all(log)}) <= 2


async def test_values_share_the_commits_of_appends_and_outlast_a_cancelled_writer(
    path, log, monkeypatch
):
    commits, write = [], log._writer.file.write
    monkeypatch.setattr(log._writer.file, "write", lambda work: commits.append(1) or write(work))
    values = [Value.of(b'"%03000d"' % number) for number in range(50)]
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        calls = [
            asyncio.create_task(call)
            for value in values
            for call in (log.put_value(*value), log.append("a", b""))
        ]
        await eventually(lambda: len(log._unanswered) == 100)
        calls[2].cancel()
        db.execute("COMMIT")
    assert await asyncio.gather(*calls[1::2]) == list(range(1, 51))
    del values[1]
    assert [await log.get_value(ref) for ref, _ in values] == [data for _, data in values]
    assert len(commits) <= 2


async def test_a_follower_takes_two_commits_of_its_own_log_without_a_query(log, monkeypatch):
    monkeypatch.setattr(sqlite, "POLL_SECONDS", 3600)
    async with aclosing(log.follow(None)) as batches:
        first = asyncio.ensure_future(anext(batches))
        await eventually(lambda: log._waiters)
        await log.append("a", b"1")
        await first
        await log.append("a", b"2")
        await log.put_value(*Value.of(b"{}"))
        await log.append("a", b"3")
        with monkeypatch.context() as patched:
            patched.delattr(SqliteStore, "read_after")
            assert [(await anext(batches))[0].body for _ in range(2)] == [b"2", b"3"]


async def test_a_lock_that_is_never_freed_is_reported(path, log):
    log._writer.file.busy_seconds = 0.05
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(LogUnreachable, match="locked by another process") as caught:
            await log.append("a", b"lost")
    assert not isinstance(caught.value, OutcomeUnknown)
    assert await log.append("a", b"kept") == 1


async def test_a_stuck_disk_leaves_the_outcome_unknown(log, monkeypatch):
    entered, unstuck = threading.Event(), threading.Event()
    add = log._writer.add

    def stuck(messages):
        entered.set()
        unstuck.wait(60)
        return add(messages)

    monkeypatch.setattr(log._writer, "add", stuck)
    append = asyncio.create_task(log.append("a", b"late"))
    await eventually(entered.is_set)
    log._unanswered.update(dict.fromkeys(log._unanswered, 0))
    with pytest.raises(OutcomeUnknown):
        await append
    unstuck.set()
    assert await eventually(log.last_position) == 1


async def test_freeze_never_catches_a_writer_holding_the_lock(path, url, log):
    with python_process(WRITER, path, log.room, stdout=subprocess.DEVNULL) as writer:
        go(writer, 0, 10**9)
        for _ in range(4):
            mark = await log.last_position()
            await eventually(lambda mark=mark: log.read(mark, 1))
            freeze(writer.pid, url)
            position = await log.append("a", b"")
            assert await log.last_position() == position
            thaw(writer.pid)


async def test_kill_9_in_mid_write_loses_nothing_acknowledged(path, url, opened, room_name):
    acknowledged = {}
    for lines in (1, 3, 8, 15):
        with python_process(WRITER, path, room_name) as writer:
            writer.stdout.readline()
            go(writer, 300_000, 10**9)
            said = [writer.stdout.readline() for _ in range(lines)]
            writer.kill()
            whole = [line for line in [*said, *writer.stdout] if line.endswith("\n")]
            acknowledged |= dict(map(int, line.split()) for line in whole)
    entries = await read_all(await opened(url))
    assert all(len(entry.body) == 300_000 for entry in entries)
    assert len(acknowledged) >= 27
    assert all(int(entries[p - 1].body.strip()) == n for p, n in acknowledged.items())
    with outsider(path) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_full_disk_refuses_and_then_recovers(log):
    await log.append("a", b"kept")
    log._writer.file.query("PRAGMA max_page_count = 20")
    with pytest.raises(LogUnreachable, match="disk is full") as caught:
        await log.append("a", b"x" * 500_000)
    assert not isinstance(caught.value, OutcomeUnknown)
    log._writer.file.query("PRAGMA max_page_count = 100000")
    assert await log.append("a", b"x" * 500_000) == 2


async def test_a_value_that_does_not_fit_fails_no_append_in_its_commit(path, log):
    await log.put_value(*Value.of(b"{}"))
    log._writer.file.query("PRAGMA max_page_count = 20")
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        value = Value.of(b'"%0100000d"' % 0)
        calls = log.append("a", b""), log.put_value(*value), log.append("a", b"")
        answers = asyncio.gather(*calls, return_exceptions=True)
        await eventually(lambda: len(log._unanswered) == 3)
        db.execute("COMMIT")
    first, refusal, second = await answers
    assert (first, second) == (1, 2) and "disk is full" in str(refusal)


async def in_one_commit(path, log, *calls):
    """What each call returns or raises, having waited together behind another append."""
    with outsider(path) as db:
        db.execute("BEGIN IMMEDIATE")
        ahead = asyncio.create_task(log.append("a", b""))
        await eventually(lambda: log._unanswered and log._queue.empty())
        answers = asyncio.gather(*calls, return_exceptions=True)
        await eventually(lambda: len(log._unanswered) == 1 + len(calls))
        db.execute("COMMIT")
    await ahead
    return await answers


async def test_a_damaged_table_of_values_fails_no_append_in_its_commit(path, log):
    with outsider(path) as db:
        db.execute("CREATE TABLE value_chunks (other)")
    calls = log.put_value(*Value.of(b"{}")), log.append("a", b"")
    refusal, position = await in_one_commit(path, log, *calls)
    assert position == 2 and isinstance(refusal, LogBroken)


async def test_an_append_that_does_not_fit_fails_no_value_in_its_commit(path, log):
    await log.put_value(*Value.of(b"[]"))
    log._writer.file.query("PRAGMA max_page_count = 20")
    calls = log.put_value(*(value := Value.of(b"{}"))), log.append("a", b"x" * 100_000)
    stored, refusal = await in_one_commit(path, log, *calls)
    assert stored is None and "disk is full" in str(refusal)
    assert await log.get_value(value.ref) == value.data


async def test_a_write_that_the_system_cuts_short_harms_nothing(path, log):
    source = """
import resource, sys
from roomlog.bus import LogUnreachable
from roomlog.bus.sqlite.store import SqliteStore
store = SqliteStore(sys.argv[1], sys.argv[2])
resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
try:
    while True:
        print(store.append("a", b"x" * 50_000))
except LogUnreachable as error:
    print(error)
"""
    with python_process(source, path, log.room) as process:
        *positions, error = process.stdout.read().splitlines()
    assert "check the disk" in error
    assert await log.append("a", b"") == int(positions[-1]) + 1


async def test_files_that_are_not_ours_are_left_alone(path, url, opened):
    with outsider(path) as db:
        db.execute("CREATE TABLE theirs (x)")
    for content, said in [(path.read_bytes(), "another program"), (b"text\n" * 999, "not a log")]:
        path.write_bytes(content)
        with pytest.raises(LogBroken, match=said):
            await opened(url)
        assert path.read_bytes() == content
    with pytest.raises(LogBroken, match="is a folder"):
        await opened(f"sqlite://{path.parent}")
    with pytest.raises(LogBroken, match="cannot make a log"):
        await opened(f"{url}/below/a/file.db")


async def test_a_newer_format_is_refused(path, url, log, opened):
    with outsider(path) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(LogBroken, match=r"format 2.*upgrade"):
        await opened(url)


@pytest.mark.parametrize("damage", ["overwritten", "truncated", "row missing"])
async def test_damage_is_reported_and_never_skipped(path, url, log, opened, damage):
    await asyncio.gather(*(log.append("a", b"x" * 500) for _ in range(400)))
    await log.close()
    content = path.read_bytes()
    half = len(content) // 8192 * 4096
    if damage == "overwritten":
        path.write_bytes(content[:half] + b"\xff" * 4096 + content[half + 4096 :])
    elif damage == "truncated":
        path.write_bytes(content[:half])
    else:
        with outsider(path) as db:
            db.execute("DELETE FROM entries WHERE id & 0xffff = 200")
    with pytest.raises(LogBroken, match="damaged"):
        await read_all(await opened(url))


@pytest.mark.parametrize("pattern", ["rooms.db", "rooms.db*"])
async def test_a_deleted_file_stops_its_users_and_not_its_successor(
    path, url, log, opened, pattern
):
    await log.append("a", b"old")
    async with following(log) as follower:
        await follower.reaches(1)
        for file in path.parent.glob(pattern):
            if file.is_file():
                file.unlink()
        with python_process(WRITER, path, log.room) as writer:
            go(writer, 0, 2)
            assert writer.stdout.read() == "ready\n1 0\n2 1\n"
        with pytest.raises(HistoryChanged, match="deleted or replaced"):
            await follower.fails()
    with pytest.raises(HistoryChanged):
        await log.append("a", b"into the void")
    await log.close()
    assert [entry.body for entry in await read_all(await opened(url))] == [b"0", b"1"]


async def test_a_backup_restored_in_place_stops_followers(path, log):
    await fill(log, 2)
    with outsider(path) as db, outsider(":memory:") as backup:
        db.backup(backup)
        await log.append("a", b"lost")
        batches = log.follow(None)
        assert len(await anext(batches)) == 3
        backup.backup(db)
    await fill(log, 3)
    with pytest.raises(HistoryChanged, match="rolled back"):
        await anext(batches)
