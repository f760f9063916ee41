"""Snapshots are written unasked, spare a joiner the history, and are never trusted blindly."""

import asyncio

import pytest

from roomlog.bus import LogBroken, LogUnreachable, MemoryLog
from roomlog.bus.history import history
from roomlog.bus.maintenance import admin
from roomlog.bus.reader import Reader
from roomlog.bus.snapshots import SNAPSHOT_EVERY
from roomlog.protocol import snapshot
from roomlog.simulator.hostile import hostile_log
from support.logs import read_all
from support.storage import Recorder, fold, plain, post, post_ticks, snapshot_of
from support.world import virtual


async def joined(log):
    """The positions that a joiner replays, and the state that it ends with."""
    reader = Reader(log)
    recorder = Recorder(reader)
    async with reader:
        return recorder.positions, snapshot.dump(reader.state, reader.last)


async def test_a_live_reader_writes_them_and_a_joiner_replays_only_the_tail(url, log, opened):
    async with Reader(log, agent="a") as reader:
        await post(log, "task.announce", task_id="t")
        await reader.reach(await post_ticks(log, SNAPSHOT_EVERY + 1))
    positions, state = await joined(await opened(url))
    assert positions == [SNAPSHOT_EVERY + 1, SNAPSHOT_EVERY + 2]
    assert state == snapshot_of(await read_all(log))


async def test_a_joiner_with_far_to_replay_spares_the_next(log):
    last = await post_ticks(log, SNAPSHOT_EVERY + 5)
    first_positions, first_state = await joined(log)
    assert len(first_positions) == last
    assert await joined(log) == ([], first_state)


class Counting(MemoryLog):
    def __init__(self):
        super().__init__()
        self.saved = []

    async def save_snapshot(self, position, data):
        self.saved.append(position)
        await super().save_snapshot(position, data)


async def test_of_many_agents_one_writes_each():
    log = Counting()
    async with (
        Reader(log, agent="a", snapshot_every=16) as a,
        Reader(log, agent="b", snapshot_every=16) as b,
    ):
        for sender in "aba":
            last = await post_ticks(log, 16, sender)
            await asyncio.gather(a.reach(last), b.reach(last))
    assert log.saved == [16, 32, 48]


@pytest.mark.parametrize(("records", "size"), [(60, 1), (1, 150_000)])
async def test_a_large_state_is_written_less_often(records, size):
    log = Counting()
    await post_ticks(log, 1024)
    for key in range(records):
        await post(log, "record.put", key=str(key), version=0, value="x" * size)
    async with Reader(log, snapshot_every=16) as reader:
        while reader.state.position < 1536:
            await reader.reach(await post_ticks(log, 1))
    assert log.saved[1:] == ([1152, 1280, 1408, 1536] if records > 1 else [1280, 1536])


async def large_room(world):
    """Readers a and b, at entry 4,096, where a snapshot is due every 1,024 and owed every 32."""
    log = Counting()
    await post_ticks(log, 4096 - 300)
    for key in range(300):
        await post(log, "record.put", key=str(key), version=0, value=key)
    readers = [Reader(log, agent=name, snapshot_every=16) for name in "ab"]
    for reader in readers:
        await world.stack.enter_async_context(reader)
        await asyncio.sleep(1)
    assert log.saved == [4096]
    log.saved.clear()
    return log, *readers


@virtual
async def test_one_agent_writes_an_early_one_once_the_room_is_quiet(world):
    log, a, _ = await large_room(world)
    for sender in "ab" * 50:  # five entries a second are a busy room at this scale
        last = await post_ticks(log, 5, sender)
        await asyncio.sleep(1)
    assert log.saved == []
    await asyncio.sleep(20)
    assert log.saved == [last]
    assert await joined(log) == ([], snapshot.dump(a.state, a.last))
    for _ in range(43):  # to just short of the second that is owed after it
        await post_ticks(log, 1)
        await asyncio.sleep(30)
    assert log.saved == [last, 4608]


@pytest.mark.parametrize(("failed", "saved"), [(False, [4166]), (True, [])])
@virtual
async def test_the_agent_that_owes_one_writes_it_as_it_leaves(world, failed, saved):
    log, a, b = await large_room(world)
    for sender in "ab":
        await post_ticks(log, 35, sender)
    await asyncio.sleep(1)
    await a.close()
    assert log.saved == []
    if failed:
        b.fail(LogBroken("its state is in doubt"))
    await b.close()
    assert log.saved == saved


DAMAGE = {
    "empty": lambda good, entries: b"",
    "noise": lambda good, entries: b"\xff\x00" * 99,
    "cut short": lambda good, entries: good[:-40],
    "one byte": lambda good, entries: good.replace(b'"clock":1', b'"clock":2'),
    "later format": lambda good, entries: good.replace(b'"format":1', b'"format":2'),
    "later protocol": lambda good, entries: good.replace(b'"protocol":1', b'"protocol":2'),
    "wild position": lambda good, entries: good.replace(b":150,", b":%d," % 2**62, 1),
    "another room": lambda good, entries: snapshot_of(hostile_log(4, 150)),
    "a lost tail": lambda good, entries: snapshot_of(hostile_log(3, 230)),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_or_foreign_one_is_ignored(url, opened, room_name, damage):
    entries = hostile_log(3, 200)
    await admin.import_entries(url, room_name, entries)
    log = await opened(url)
    good = snapshot_of(entries[:150])
    await log.save_snapshot(150, good)
    assert (await joined(log))[0][0] == 151
    await log.save_snapshot(150, DAMAGE[damage](good, entries))
    assert await joined(log) == (list(range(1, 201)), snapshot_of(entries))


async def test_a_store_that_fails_on_snapshots_stops_no_reader():
    class Failing(MemoryLog):
        async def load_slot(self, slot):
            raise LogBroken("access denied")

        async def save_slot(self, slot, position, data):
            raise LogUnreachable("the disk is full")

    log = Failing()
    async with Reader(log, snapshot_every=4) as reader:
        for _ in range(3):
            await reader.reach(await post_ticks(log, 8))
        assert (reader.state.position, reader.error) == (24, None)


@pytest.mark.parametrize("after", [0, 1, 149, 150, 151, 200, 999])
async def test_history_gives_a_full_replays_verdicts_from_anywhere(url, opened, room_name, after):
    entries = hostile_log(5, 200)
    await admin.import_entries(url, room_name, entries)
    log = await opened(url)
    await log.save_snapshot(150, snapshot_of(entries[:150]))
    assert [plain(each.verdict) async for each in history(log, after)] == fold(entries)[1][after:]


async def test_history_can_follow(log):
    await post_ticks(log, 2)
    following = history(log, 1, follow=True)
    assert (await anext(following)).entry.position == 2
    await post(log, "nothing.special")
    assert (await anext(following)).message.type == "nothing.special"
    await following.aclose()


async def test_history_stops_at_a_later_protocol(log):
    await post(log, "room.open", protocol=3)
    with pytest.raises(LogBroken, match="protocol 3"):
        await anext(history(log))


async def test_none_is_built_for_a_log_that_keeps_none(monkeypatch):
    class KeepsNone(MemoryLog):
        _takes_snapshots = False

    built = []
    monkeypatch.setattr(snapshot, "Writer", lambda *args: built.append(args))
    log = KeepsNone("main")
    await post_ticks(log, 100)
    async with Reader(log, snapshot_every=16) as reader:
        await reader.reach(await post_ticks(log, 100))
    assert built == []
