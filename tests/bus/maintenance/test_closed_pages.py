"""What uses a room's tasks is right while their pages are closed, and leaves them so if it can."""

import asyncio
import threading

import pytest

from roomlog.agents.joining import join_log
from roomlog.bus import LogBroken, MemoryLog
from roomlog.bus.history import restore
from roomlog.bus.maintenance.collection import collect
from roomlog.bus.maintenance.compaction import compact
from roomlog.bus.maintenance.exports import export
from roomlog.bus.reader import Reader
from roomlog.bus.snapshots import interval
from roomlog.bus.values import refs_in
from roomlog.protocol import snapshot
from roomlog.protocol.finished_tasks import Pages
from support.logs import read_all
from support.storage import fold, post, post_ticks, snapshot_of


async def with_finished(count):
    log = MemoryLog()
    await post(log, "room.open", protocol=2)
    for n in range(count):
        await post(log, "task.announce", task_id=f"t{n}")
        await post(log, "task.cancel", task_id=f"t{n}")
    await log.save_snapshot(1 + 2 * count, snapshot_of(await read_all(log)))
    return log


async def test_values_that_only_a_base_names_are_kept_and_exported(tmp_path):
    log = MemoryLog()
    async with join_log(log, "a") as room:
        for n in range(21):
            await room.announce(f"{n}".ljust(2000, "x"), task_id=f"t{n}")
            if n:
                await post(log, "task.cancel", task_id=f"t{n}")
    named = {ref.sha256 for ref in refs_in(fold(await read_all(log))[0])}
    assert len(named) == 21
    await compact(log, tmp_path / "archive.jsonl", keep=0)

    assert await collect(log, grace=-(10**9)) == 0
    text = b"".join([line async for lines in export(log) for line in lines]).decode()
    assert {digest for digest in named if digest in text} == named
    state, _ = await restore(log, lazy=True)
    assert state.pages.closed
    assert {ref.sha256 for ref in refs_in(state)} == named


async def test_a_worker_leaves_pages_closed_and_its_handlers_thread_looks_in_none(monkeypatch):
    log, threads, look = await with_finished(20), set(), Pages._open_for_id

    def noting(self, task_id):
        threads.add(threading.current_thread())
        look(self, task_id)

    monkeypatch.setattr(Pages, "_open_for_id", noting)
    attempts = []

    async def job(task):
        attempts.append(task)

    async with join_log(log, "a") as room:
        worker = asyncio.create_task(room.work({"job": job}))
        await (await room.submit("job", None, task_id="new")).result()
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)
        state = room._session.state
        assert len(state.pages.closed) == 1
        del state.tasks["new"]  # as when it is forgotten, while a stuck handler runs on
        assert await asyncio.to_thread(lambda: attempts[0].steps) == {}
    assert threads == {threading.current_thread()}


async def test_snapshots_are_due_sooner_while_they_are_cheap():
    log = await with_finished(600)
    replayed, (lazy, _) = fold(await read_all(log))[0], await restore(log, lazy=True)
    assert (interval(replayed, 4), interval(lazy, 4)) == (512, 16)


@pytest.mark.parametrize(("behind", "writes"), [(10, False), (100, True)])
async def test_a_joiner_with_pages_spares_the_next_one_its_replay(behind, writes):
    log = await with_finished(200)
    for n in range(behind):
        last = await post(log, "task.announce", task_id=f"new{n}")
    async with Reader(log, agent="b", snapshot_every=16):
        pass
    assert snapshot.read_header(await log.load_snapshot()).position == (last if writes else 401)


async def test_a_reader_whose_page_is_damaged_stops_and_says_so():
    log = await with_finished(20)
    async with Reader(log, agent="b") as reader:
        page, data = reader.state.pages.closed[0]
        reader.state.pages.closed[0] = page, data[:-1] + b"?"
        await post(log, "task.retry", task_id="t3")
        with pytest.raises(LogBroken, match=r"page of finished tasks is damaged.*join again"):
            await reader.reach(await post_ticks(log, 1))
