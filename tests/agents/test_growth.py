"""Work follows the job. These count entries, calls and bytes, never time."""

import asyncio
import json
import tracemalloc
from contextlib import AsyncExitStack
from random import Random

import pytest

from roomlog.agents._session.outbox import SMALLEST_WINDOW
from roomlog.agents.joining import join_log
from roomlog.bus import LogUnreachable, MemoryLog, OutcomeUnknown, pacing
from roomlog.bus.reader import Reader
from roomlog.protocol import snapshot, views
from roomlog.protocol.entry import Entry
from roomlog.protocol.pieces import PIECE_BYTES
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.simulator.engine.loop import VirtualLoop, run
from support.storage import fold
from support.world import virtual


class SlowToRead(MemoryLog):
    """A healthy log whose reader gets 50 entries a second."""

    async def follow(self, last_seen):
        async for batch in super().follow(last_seen):
            for entry in batch:
                await asyncio.sleep(0.02)
                yield [entry]


def test_a_burst_is_sent_once_and_in_order_and_costs_no_lease():
    async def main():
        clock = VirtualLoop.running().wall_clock
        log, count = SlowToRead("main", clock), 2000  # 40 s: longer than a lease, or a timeout
        async with join_log(log, "a", wall_clock=clock) as room, room.lease("x"):
            await asyncio.gather(*(room.announce(n, task_id=f"t{n}") for n in range(count)))
        entries = log.store.rooms["main"].entries
        bodies = [json.loads(entry.body) for entry in entries]
        assert [body["payload"] for body in bodies if "payload" in body] == [*range(count)]
        events = [event["type"] for each in fold(entries)[1] for event in each.get("events", ())]
        assert "lease.lapsed" not in events

    run(main(), seed=0)


class StoresInBatches(MemoryLog):
    """As nats-server does: it syncs each entry that has queued up, and only then delivers any."""

    def __init__(self, clock, sync_seconds):
        super().__init__("main", clock)
        self.sync_seconds, self.queue, self.largest = sync_seconds, asyncio.Queue(), 0

    async def send(self, sender, body):
        self.queue.put_nowait((sender, body))

    async def serve(self):
        while True:
            batch = [await self.queue.get()]
            await asyncio.sleep(0.001)
            batch += [self.queue.get_nowait() for _ in range(self.queue.qsize())]
            self.largest = max(self.largest, len(batch))
            await asyncio.sleep(self.sync_seconds * len(batch))
            for sender, body in batch:
                await self.append(sender, body)


@pytest.mark.parametrize(("sync_seconds", "largest"), [(0.0001, 256), (0.005, 128), (0.02, 32)])
def test_a_burst_fits_the_speed_of_the_disk_and_is_sent_once(sync_seconds, largest):
    async def main():
        clock = VirtualLoop.running().wall_clock
        log = StoresInBatches(clock, sync_seconds)
        server = asyncio.create_task(log.serve())
        async with join_log(log, "a", wall_clock=clock) as room:
            await asyncio.gather(*(room.announce(n) for n in range(1000)))
        server.cancel()
        assert sum(b"task.announce" in e.body for e in log.store.rooms["main"].entries) == 1000
        assert log.largest == pytest.approx(largest, abs=1)  # a heartbeat may join them

    run(main(), seed=0)


class CostlyToRead(MemoryLog):
    """Each entry blocks the event loop for `seconds` in each reader, as judging it does."""

    seconds = 0

    async def follow(self, last_seen):
        async for batch in super().follow(last_seen):
            VirtualLoop.running().now += int(self.seconds * len(batch) * 1e6)
            yield batch


def test_workers_that_cannot_all_keep_up_claim_less_and_lose_no_lease():
    async def handler(task):
        await asyncio.sleep(5)

    async def main():
        clock = VirtualLoop.running().wall_clock
        log = CostlyToRead("main", clock)
        async with AsyncExitStack() as stack:
            joins = (join_log(log, f"w{n}", wall_clock=clock, rng=Random(n)) for n in range(20))
            rooms = [await stack.enter_async_context(each) for each in joins]
            for _ in range(60):
                await rooms[0].announce()
            log.seconds = 0.009  # a message from each takes 3.6 s to read; each renews every 3.3 s
            await asyncio.gather(*(r.work(handler, lease_seconds=10, max_tasks=3) for r in rooms))
        tasks = fold(log.store.rooms["main"].entries)[0].tasks.values()
        assert [[each.outcome for each in task.history] for task in tasks] == [["completed"]] * 60

    run(main(), seed=0)


def test_a_worker_that_is_always_behind_still_claims_and_does_not_keep_ticking():
    class Behind(MemoryLog):
        async def follow(self, last_seen):
            async for batch in super().follow(last_seen):
                for entry in batch:
                    age = (VirtualLoop.running().wall_clock() - entry.ts) / 1e6
                    await asyncio.sleep(0.5 - age if entry.position > 5 else 0)
                    yield [entry]

    async def handler(task):
        pass

    async def chatter(room):
        while True:
            async with room.lease("x", lease_seconds=0.2):
                await asyncio.sleep(0.01)

    async def main():
        clock = VirtualLoop.running().wall_clock
        log = MemoryLog("main", clock)
        behind = Behind("main", clock, store=log.store)
        async with (
            join_log(log, "a", wall_clock=clock, rng=Random(0)) as room,
            join_log(behind, "b", wall_clock=clock, rng=Random(0)) as worker,
        ):
            await room.announce()
            chatting = asyncio.create_task(chatter(room))
            async with asyncio.timeout(9):
                assert await worker.work(handler, lease_seconds=2, max_tasks=1) == 1
            chatting.cancel()
        ticks = [e for e in log.store.rooms["main"].entries if b"room.tick" in e.body]
        assert len(ticks) == 1  # in the silence as it falls behind

    run(main(), seed=0)


@virtual
async def test_a_lone_worker_that_was_cut_off_claims_as_soon_as_it_has_caught_up(world):
    async def handler(task):
        pass

    producer, worker = await world.join("producer"), await world.join("worker")
    working = asyncio.create_task(worker.work(handler, lease_seconds=30, max_tasks=1))
    await asyncio.sleep(1)
    world.logs["worker"].cut = 1
    await producer.announce()
    await asyncio.sleep(7)
    world.logs["worker"].cut = 0
    async with asyncio.timeout(2):
        assert await working == 1


@virtual
async def test_in_an_outage_what_was_held_back_is_known_not_to_have_been_sent(world):
    room = await world.join("a", timeout_seconds=5)
    world.server.down += 1
    burst = (room.announce(n) for n in range(SMALLEST_WINDOW + 10))
    errors = await asyncio.gather(*burst, return_exceptions=True)
    world.server.down -= 1
    assert all(isinstance(error, LogUnreachable) for error in errors)
    assert not any(isinstance(error, OutcomeUnknown) for error in errors[SMALLEST_WINDOW:])
    await room.announce("the window is free again")


class Counted(dict):
    scanned = 0

    def values(self):
        self.scanned += len(self)
        return super().values()


@pytest.mark.parametrize("protocol", [1, 2])
@virtual
async def test_a_backlog_behind_an_unacked_task_is_not_scanned(world, protocol):
    room, count = await world.join("w", protocol=protocol), 200
    async with world.joined("gone") as gone:
        await gone.post({"type": "task.announce", "task_id": "orphan"})
    for n in range(count):
        await room.announce(n)
    room._session.state.tasks = tasks = Counted(room._session.state.tasks)
    done = []

    async def work(task):
        done.append(task.payload)

    await room.work(work, max_tasks=count)
    assert done == [*range(count)]
    assert tasks.scanned <= 2 * count
    assert len(world.said("task.claim")) <= count + 2


@pytest.mark.parametrize("kind", ["keyed notes", "tasks"])
async def test_a_busy_room_writes_snapshots(kind):
    log = MemoryLog()
    async with join_log(log, "a", snapshot_every=16) as room:
        for _ in range(1000):
            await (room.announce("x") if kind == "tasks" else room.post({"type": "note"}))
    assert snapshot.read_header(await log.load_snapshot()).position > 600


class Room:
    """A protocol 1 room's state, and its last entry."""

    def __init__(self):
        self.state = RoomState()

    def say(self, kind, **fields):
        body = json.dumps({"type": kind, **fields}, separators=(",", ":")).encode()
        self.last = Entry(self.state.position + 1, "a", 10**15, body)
        return judge(self.state, self.last).verdict


def held_by(build):
    tracemalloc.start()
    try:
        return build(), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_values_take_about_their_own_size_after_a_replay_and_after_a_snapshot():
    rows = [{"a": n % 10} for n in range(1000)]
    sent = 5 * 4 * len(json.dumps(rows, separators=(",", ":")))

    def build():
        room = Room()
        for n in range(5):
            room.say("record.put", key=f"k{n}", version=0, value=rows)
            room.say("task.announce", task_id=f"t{n}", payload=rows, ack="auto")
            token = room.say("task.claim", idempotency_key=f"c{n}").token
            room.say("task.step", token=token, step="s", status="succeeded", result=rows)
            room.say("task.complete", token=token, result=rows)
        return room

    room, replayed = held_by(build)
    data = snapshot.dump(room.state, room.last)
    state, loaded = held_by(lambda: snapshot.load(data, room.last))
    assert max(replayed, loaded) < 3 * sent
    view = views.room_view(state)
    task = view.tasks["t4"]
    assert view.records["k4"].value == task.payload == task.result == task.steps["s"].result == rows
    again = room.say("task.claim", idempotency_key="c4")
    assert (again.duplicate, again.payload) == (True, rows)


async def test_other_tasks_run_between_the_pieces_of_a_snapshot():
    room, turns = Room(), 0
    for n in range(3000):
        room.say("task.announce", task_id=f"t{n}", payload="x" * 500, idempotency_key=f"k{n}")

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    assert max(map(len, snapshot.Writer(room.state, room.last).body())) < PIECE_BYTES + 1000
    counting = asyncio.create_task(count())
    data = await pacing.dump(room.state, room.last)
    while_writing = turns
    state = await pacing.load(data, room.last)
    counting.cancel()
    assert min(while_writing, turns - while_writing) >= len(data) // (2 * PIECE_BYTES) > 10
    assert snapshot.dump(state, room.last) == data


async def test_a_snapshot_is_of_one_position_though_entries_keep_coming():
    log = MemoryLog()
    async with Reader(log, snapshot_every=256) as reader:
        for n in range(1500):
            body = {"type": "record.put", "key": f"k{n}", "version": 0, "value": "x" * 500}
            await log.append("a", json.dumps(body).encode())
            await asyncio.sleep(0)
        await reader.catch_up()
    data, entries = await log.load_snapshot(), log.store.rooms["main"].entries
    position = snapshot.read_header(data).position
    assert position >= 512
    assert data == snapshot.dump(fold(entries[:position])[0], entries[position - 1])


class SlowToStore(MemoryLog):
    """A healthy log that takes a second for each large value, one after another."""

    def __init__(self):
        super().__init__("main", VirtualLoop.running().wall_clock)
        self.disk = asyncio.Lock()

    async def put_value(self, ref, data):
        async with self.disk:
            await asyncio.sleep(1)
        await super().put_value(ref, data)

    def join(self, **options):
        return join_log(self, "a", wall_clock=VirtualLoop.running().wall_clock, **options)


def test_a_burst_of_large_values_waits_its_turn_and_none_times_out():
    async def main():
        async with (log := SlowToStore()).join(timeout_seconds=10) as room:
            await asyncio.gather(*(room.announce(f"{n:600000}") for n in range(20)))
        assert len(fold(log.store.rooms["main"].entries)[0].tasks) == 20

    run(main(), seed=0)


def test_a_stopping_worker_does_not_overtake_its_large_result():
    async def main():
        log, returned = SlowToStore(), asyncio.Event()

        async def handler(task):
            returned.set()
            return "x" * 5000

        async with log.join() as room:
            await room.announce(1, task_id="t")
            working = asyncio.create_task(room.work(handler))
            await returned.wait()
            await asyncio.sleep(0.5)
            working.cancel()
            await asyncio.wait([working])
        assert fold(log.store.rooms["main"].entries)[0].tasks["t"].state == "completed"

    run(main(), seed=0)


def test_a_lease_outlasts_a_slow_snapshot_and_a_queue_of_pauses(monkeypatch):
    dump, dumps = pacing.dump, []

    async def slow_dump(state, last):
        await asyncio.sleep(2)
        dumps.append((await dump(state, last), state.position, last.position))
        return dumps[-1][0]

    async def main():
        clock = VirtualLoop.running().wall_clock
        log = MemoryLog("main", clock)

        async def look(reader):  # as a gateway does for /state
            async with reader.paused:
                before = reader.state.position
                await asyncio.sleep(2)
                assert reader.state.position == before

        joining = join_log(log, "a", wall_clock=clock, snapshot_every=8)
        async with joining as room, room.lease("x", lease_seconds=15):
            await asyncio.gather(*(look(room._session.reader) for _ in range(30)))
        assert dumps and all(position == last for _, position, last in dumps)
        verdicts = fold(log.store.rooms["main"].entries)[1]
        assert "lease.lapsed" not in [e["type"] for v in verdicts for e in v.get("events", ())]

    monkeypatch.setattr(pacing, "dump", slow_dump)
    run(main(), seed=0)
