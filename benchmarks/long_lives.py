"""Figures for rooms that live long: the time to join one, and a reader's memory.

    python benchmarks/long_lives.py join      # a room of 1,000,000 entries against one of 10,000
    python benchmarks/long_lives.py memory    # a simulated week of steady work
    python benchmarks/long_lives.py leaks     # the bytes in use, which the allocator cannot blur

Each exits 1 if its figure misses: a ratio over 2, growth of over 5% after the second day, or a
leak of a byte an entry.
"""

import argparse
import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack
from itertools import count, islice

from roomlog.bus import Log, open_log
from roomlog.bus.devtools.local_nats import NatsServer
from roomlog.bus.history import read_batches
from roomlog.bus.maintenance import admin
from roomlog.bus.reader import Listener, Reader
from roomlog.bus.snapshots import SNAPSHOT_EVERY, SnapshotWriter
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND, format_time
from roomlog.protocol.verdicts import Judged

START = 1_700_000_000 * SECOND
DAY = 86_400 * SECOND
PACE = SECOND // 2  # between entries


def steady_work(remember_seconds: int) -> Iterator[Entry]:
    """An endless room in which every entry is applied, and no id or name is used twice."""
    position, ts = 0, START

    def say(sender: str, kind: str, **fields: object) -> Entry:
        nonlocal position, ts
        position, ts = position + 1, ts + PACE
        # Keyed and dated, as the library sends them.
        fields |= {"idempotency_key": f"k{position}", "expires_at": format_time(ts + 30 * SECOND)}
        return Entry(position, sender, ts, json.dumps({"type": kind, **fields}).encode())

    yield say("boss", "room.open", protocol=2, room_id="long", remember_seconds=remember_seconds)
    for n in count():
        worker, task = f"worker-{n // 25}", f"task-{n}"
        yield say("boss", "task.announce", task_id=task, ack="auto", payload={"url": f"/{n}"})
        yield say(worker, "task.claim", task_id=task)
        token = ts  # on a clock that only rises, a token is its grant's time
        yield say(worker, "lease.acquire", resources=[f"out/{n // 100}/{n}"])
        lease = ts
        yield say(worker, "lease.renew", tokens=[token, lease])
        yield say(worker, "task.step", token=token, step="fetch", status="succeeded", result=n)
        yield say(worker, "task.complete", token=token, result={"words": n})
        if n % 4:  # the others are left to lapse
            yield say(worker, "lease.release", token=lease)
        yield say(worker, "report", to="boss", text="done")
        yield say("boss", "thanks", in_reply_to=message_id(position))
        if n % 25 == 24:
            name = f"round-{n}"
            yield say("boss", "decision.propose", proposal_id=name, voters=[worker], commit="auto")
            yield say(worker, "decision.vote", proposal_id=name, choice="yes")
            yield say("boss", "barrier.open", phase=name, roster=[worker])
            yield say(worker, "barrier.checkin", phase=name)
            yield say("boss", "record.put", key="plan", version=n // 25, value={"next": n})
            yield say(worker, "member.leave")


async def build(url: str, room: str, entries: int) -> None:
    """Store the entries, then write the snapshots that a reader present throughout would have."""
    await admin.import_entries(url, room, islice(steady_work(1800), entries))
    async with await open_log(url, room) as log:
        state, writer = RoomState(), SnapshotWriter(log, None, SNAPSHOT_EVERY)
        await writer.caught_up(state, None, 0)
        async for batch in read_batches(log, 0):
            for entry in batch:
                verdict = judge(state, entry).verdict
                assert verdict.ok, verdict
                if not entry.position % SNAPSHOT_EVERY and writer.is_due(state, entry):
                    await writer.save(state, entry)
                    await writer.finish(state, None)


class Tally(Listener):
    entries = 0

    def on_entry(self, judged: Judged) -> None:
        assert judged.verdict.ok, judged.verdict
        self.entries += 1


async def time_join(url: str, room: str) -> tuple[float, int, int]:
    """Seconds from connecting to being caught up; the entries replayed; the tasks in the state."""
    tally = Tally()
    started = time.perf_counter()
    async with await open_log(url, room, create=False) as log:
        reader = Reader(log)
        reader.listen(tally)
        async with reader:
            return time.perf_counter() - started, tally.entries, len(reader.state.tasks)


async def measure_join(sizes: list[int], rounds: int) -> bool:
    ratios = []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(NatsServer(f"{folder}/nats"))
        nats = "NATS " + ".".join(map(str, server.version))
        for name, url in (("SQLite", f"sqlite://{folder}/rooms.db"), (nats, server.url)):
            for size in sizes:
                await build(url, f"r{size}", size)
            # In turn, so that a change in the machine's load falls on both.
            runs = [[await time_join(url, f"r{size}") for size in sizes] for _ in range(rounds)]
            medians = []
            for size, samples in zip(sizes, zip(*runs, strict=True), strict=True):
                medians.append(statistics.median(seconds for seconds, _, _ in samples))
                _, replayed, tasks = samples[-1]
                print(
                    f"{name}: {size:>9,} entries, {tasks} tasks, {replayed:,} replayed: "
                    f"median of {rounds} joins {medians[-1] * 1000:.1f} ms"
                )
            ratios.append(medians[1] / medians[0])
            print(f"{name}: ratio {ratios[-1]:.2f}", flush=True)
    return max(ratios) <= 2


class Feed(Log):
    """Keeps no entry and no snapshot, so that the process's memory is the reader's."""

    room = "long"

    def __init__(self) -> None:
        self.batches: asyncio.Queue[list[Entry]] = asyncio.Queue(1)

    async def give(self, reader: Reader, entries: Iterator[Entry], many: int) -> None:
        for _ in range(many // 400):
            await self.batches.put(batch := list(islice(entries, 400)))
            await reader.reach(batch[-1].position)
        gc.collect()

    async def append(self, sender: str, body: bytes) -> int:
        raise NotImplementedError

    async def last_position(self) -> int:
        return 0

    async def read(self, after: int, limit: int) -> list[Entry]:
        return []

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        while True:
            yield await self.batches.get()

    async def close(self) -> None:
        return None


def resident_mib() -> float:
    if os.path.exists("/proc/self/statm"):
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1024


async def measure_memory(days: int) -> bool:
    feed, entries, samples = Feed(), steady_work(86_400), []
    async with Reader(feed) as reader:
        reader.listen(Tally())
        for day in range(1, days + 1):
            await feed.give(reader, entries, DAY // PACE)
            samples.append((resident_mib(), sys.getallocatedblocks()))
            print(
                f"day {day}: {reader.state.position:>9,} entries, {len(reader.state.tasks):,} tasks"
                f" remembered, {samples[-1][0]:.1f} MiB resident, {samples[-1][1]:,} objects",
                flush=True,
            )
    # The first day fills the room's memory of what has finished.
    resident, objects = (max(each[1:]) / each[1] - 1 for each in zip(*samples, strict=True))
    print(f"most growth after day 2: {resident:.1%} resident, {objects:.1%} in objects")
    return max(resident, objects) <= 0.05


async def measure_leaks() -> bool:
    """Tracing is slow, so this room forgets in 1,000 s. The first half fills the bounded caches."""
    feed, entries, samples, half = Feed(), steady_work(1000), [], 60_000
    tracemalloc.start()
    async with Reader(feed) as reader:
        for _ in range(2):
            await feed.give(reader, entries, half)
            samples.append(tracemalloc.get_traced_memory()[0])
            print(f"{reader.state.position:>7,} entries: {samples[-1]:,} bytes in use", flush=True)
    return samples[1] - samples[0] < half


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    figures = parser.add_subparsers(dest="figure", required=True)
    join = figures.add_parser("join")
    join.add_argument("--entries", type=int, nargs=2, default=[10_000, 1_000_000])
    join.add_argument("--rounds", type=int, default=21)
    figures.add_parser("memory").add_argument("--days", type=int, default=7)
    figures.add_parser("leaks")
    args = parser.parse_args()
    if args.figure == "leaks":
        return 0 if asyncio.run(measure_leaks()) else 1
    if args.figure == "join":
        return 0 if asyncio.run(measure_join(args.entries, args.rounds)) else 1
    return 0 if asyncio.run(measure_memory(max(args.days, 3))) else 1


if __name__ == "__main__":
    sys.exit(main())
