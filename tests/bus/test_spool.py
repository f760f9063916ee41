"""Finished tasks' text stays out of a reader's memory. These count bytes, never time."""

import errno
import os
import sys
import tempfile
import tracemalloc
from contextlib import contextmanager
from random import Random

import pytest

from roomlog.bus import MemoryLog, spool
from roomlog.bus.history import restore
from roomlog.bus.maintenance.compaction import compact
from roomlog.bus.reader import Reader
from roomlog.bus.snapshots import SnapshotWriter
from roomlog.bus.spool import Spool, new_state
from roomlog.gateway.dashboard import previews
from roomlog.protocol import pieces, snapshot
from support.logs import read_all
from support.storage import fold, post, snapshot_of
from support.transcript import Transcript

KB = 1024


@pytest.fixture(autouse=True)
def small_bounds(monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 64 * KB)
    monkeypatch.setattr(spool, "_WRITE_BYTES", 16 * KB)
    monkeypatch.setattr(spool, "_KEEP_FREE_BYTES", 0)
    for module in (pieces, snapshot):
        monkeypatch.setattr(module, "WHOLE_BYTES", 64 * KB)
        monkeypatch.setattr(module, "READ_BYTES", 64 * KB)


@pytest.fixture
def files(monkeypatch):
    made, make = [], tempfile.TemporaryFile

    def noting(**options):
        made.append(make(**options))
        return made[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", noting)
    return made


@contextmanager
def traced():
    tracemalloc.start()
    try:
        yield tracemalloc.get_traced_memory
    finally:
        tracemalloc.stop()


def text(name):
    return f"{name}é\n".ljust(50 * KB, "x")


def finish(room, names):
    for n in names:
        room.post("a", "task.announce", task_id=f"t{n}", payload=text(n), ack="auto")
        token = room.post("b", "task.claim").token
        room.post("b", "task.step", token=token, step="s", status="succeeded", result=[text(n)])
        assert room.post("b", "task.complete", token=token, result={"r": text(n)}).ok


def check(state, names):
    for n in names:
        task = state.tasks[f"t{n}"]
        assert (task.payload, task.steps["s"].result) == (text(n), [text(n)])
        assert task.result == {"r": text(n)}


def spilling(**settings):
    room = Transcript(**settings)
    room.room.on_finished = new_state().on_finished
    return room


def test_a_long_life_holds_neither_the_text_nor_its_files(monkeypatch, files):
    monkeypatch.setattr(spool, "_VALUE_FILE_BYTES", 1024 * KB)
    room = spilling(remember_seconds=20)
    with traced() as memory:
        for n in range(60):
            finish(room, [n])
            room.wait(1)
        assert memory()[0] < 500 * KB  # of 3 MB remembered
    check(room.room, range(41, 60))
    assert len(files) >= 8
    assert sum(not file.closed for file in files) <= 4


def test_a_few_tasks_that_stay_keep_no_old_file_open(monkeypatch, files):
    monkeypatch.setattr(spool, "_VALUE_FILE_BYTES", 1024 * KB)
    room = spilling(remember_seconds=3)
    for n in range(60):
        room.post("a", "task.announce", task_id=f"s{n}", payload=f"{n:2000}", capabilities=["x"])
        room.post("a", "task.cancel", task_id=f"s{n}")
        assert room.post("a", "task.retry", task_id=f"s{n}").ok
        finish(room, [n])
        room.wait(1)
    assert all(room.room.tasks[f"s{n}"].payload == f"{n:2000}" for n in range(60))
    assert len(files) >= 8
    assert sum(not file.closed for file in files) <= 3


def test_a_value_that_was_damaged_in_its_file_is_neither_used_nor_passed_on(files):
    finish(room := spilling(), range(2))
    os.pwrite(files[0].fileno(), b"y", 100)
    with pytest.raises(OSError, match="TMPDIR"):
        check(room.room, [0])
    with pytest.raises(OSError, match="TMPDIR"):
        snapshot.dump(room.room, room.last)


def test_a_handlers_thread_may_read_at_any_point_of_a_write():
    kept, whole, wrong = Spool(), Random(3).randbytes(200 * KB), []

    def read(frame, event, _):
        if kept[:written] != whole[:written] or len(kept) < written:
            wrong.append(frame.f_lineno)
        return read

    tracer = sys.gettrace()
    for written in range(0, len(whole), 20 * KB):
        sys.settrace(read)
        try:
            kept.write(whole[written : written + 20 * KB])
        finally:
            sys.settrace(tracer)
    assert (wrong, kept[:]) == ([], whole)


def test_the_dashboard_shows_a_value_alike_from_a_file():
    def shown(room):
        finish(room, range(2))
        places = (("payload", "t0"), ("result", "t0"), ("step", "t0", "s"))
        brief = previews.brief(room.room.tasks["t0"].packed_payload)
        return brief, [previews.preview(room.room, *place) for place in places]

    assert shown(spilling()) == shown(Transcript())


async def test_an_agent_leaves_pages_closed_and_a_gateway_opens_them():
    log = MemoryLog()
    await post(log, "room.open", protocol=2)
    for n in range(20):
        await post(log, "task.announce", task_id=f"t{n}")
        await post(log, "task.cancel", task_id=f"t{n}")
    await log.save_snapshot(41, snapshot_of(await read_all(log)))
    async with Reader(log, agent="a") as agent, Reader(log) as gateway:
        assert (len(agent.state.tasks), agent.state.pages.tasks) == (20, {})
        assert (type(gateway.state.tasks), len(gateway.state.tasks)) == (dict, 20)


def no_folder(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")


def nearly_full(monkeypatch):
    monkeypatch.setattr(spool, "_KEEP_FREE_BYTES", 2**62)


def fills_and_clears(monkeypatch):
    chance, write = Random(1), os.pwrite

    def failing(descriptor, data, at):
        if chance.random() < 0.5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, bytes(data[: chance.randrange(len(data))]), at)

    monkeypatch.setattr(os, "pwrite", failing)


@pytest.mark.parametrize("fault", [no_folder, nearly_full, fills_and_clears])
def test_what_no_file_takes_stays_in_memory(fault, monkeypatch, files):
    fault(monkeypatch)
    finish(room := spilling(), range(10))
    check(room.room, range(10))
    written = sum(os.fstat(file.fileno()).st_size for file in files)
    assert bool(written) == (fault is fills_and_clears)


def test_every_slice_is_right_wherever_its_bytes_are():
    chance, kept = Random(2), Spool()
    kept.head = whole = chance.randbytes(5 * KB)
    for _ in range(200):
        kept.write(more := chance.randbytes(chance.randrange(2 * KB)))
        whole += more
        for start in (0, chance.randrange(len(whole)), len(whole) - 3 * KB):
            part = slice(start, start + chance.randrange(20 * KB))
            assert kept[part] == whole[part]
    assert (kept.finish(), kept[:]) == (kept, whole)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_leave_each_other_alone():
    finish(room := spilling(), range(3))
    wait, go = os.pipe()
    if not (child := os.fork()):
        try:
            os.read(wait, 1)
            finish(room, range(20, 25))
            check(room.room, [*range(3), *range(20, 25)])
            os._exit(0)
        finally:
            os._exit(1)
    finish(room, range(10, 15))
    os.write(go, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(wait), os.close(go)
    check(room.room, [*range(3), *range(10, 15)])


@pytest.mark.heavy
async def test_a_large_snapshot_is_saved_and_loaded_without_being_held(log_url, opened, tmp_path):
    log, count = await opened(log_url), 30
    await post(log, "room.open", protocol=1)
    for n in range(count):
        await post(log, "task.announce", task_id=f"t{n}", payload=text(n) * 8)
        await post(log, "task.cancel", task_id=f"t{n}")
    async with Reader(log) as reader:
        writer = SnapshotWriter(log, None, 1)
        with traced() as memory:
            await writer.save(reader.state, reader.last)
            await writer._saving
            state, last = await restore(log)
            held, most = memory()
    data = await log.load_snapshot()
    assert data == snapshot.dump(fold(await read_all(log))[0], last)
    assert held < len(data) / 8
    assert most < len(data) / 2

    await post(log, "room.tick")
    await compact(log, tmp_path / "archive.jsonl", keep=0)
    assert await log.load_base()
    room = Transcript()
    room.room, room.ts = state, last.ts
    assert room.post("a", "task.announce", task_id="t1", payload=text(1) * 8).ok
    assert not room.post("a", "task.announce", task_id="t1", payload=text(2) * 8).ok
    assert room.post("a", "task.retry", task_id="t3").ok
    claim = room.post("b", "task.claim", task_id="t3")
    granted = room.post(state.tasks["t3"].producer, "task.ack", in_reply_to=claim.id)
    assert granted.payload == text(3) * 8
