"""A room under retention compacts itself, and loses nothing but old entries."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack
from random import Random

import pytest

from roomlog.agents import join
from roomlog.agents.joining import join_log
from roomlog.bus import MemoryLog, open_log
from roomlog.bus.devtools.local_nats import find_nats_server, server_version
from roomlog.bus.maintenance import admin, retention
from roomlog.bus.maintenance.compaction import compact_through
from roomlog.bus.maintenance.forecast import Growth, days_until, forecast
from roomlog.bus.maintenance.retention import SETTING_KEY
from roomlog.bus.memory import wall_clock
from roomlog.bus.reader import Reader
from roomlog.bus.values import Value
from roomlog.protocol import snapshot
from roomlog.protocol.codec import encode
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import Ref
from roomlog.simulator.engine.loop import VirtualLoop, run
from support.storage import json_lines, post, roomlog, snapshot_of
from support.waiting import eventually

DAY = 86_400


def live(days, setting, protocol=2):
    """Three members and a task every two hours. Returns the stored bytes at the end of each day."""
    sizes, runs = [], []

    async def main():
        clock = VirtualLoop.running().wall_clock
        log = MemoryLog("main", clock)
        options = {"wall_clock": clock, "heartbeat_seconds": 3600, "protocol": protocol}
        async with AsyncExitStack() as stack:
            a, b, c = [
                await stack.enter_async_context(join_log(log, name, rng=Random(name), **options))
                for name in "abc"
            ]
            await a.put("plan", {"from": "day one"}, version=0)
            if setting:
                await a.put(SETTING_KEY, setting, version=0)
            for _ in range(days):
                for _ in range(12):
                    await b.announce(f"{clock():10000}")
                    await c.work(lambda task: asyncio.sleep(0), max_tasks=1)
                    await asyncio.sleep(7200)
                entries = log.store.rooms["main"].entries
                sizes.append(sum(map(retention.stored_size, entries)))
                sizes[-1] += len(await log.load_base() or b"")
        async with join_log(log, "late", wall_clock=clock) as late:
            assert (await late.get("plan")).value == {"from": "day one"}
            runs.append((await late.get(retention.RUN_KEY)).version // 2)

    run(main(), seed=0, limit_seconds=(days + 1) * DAY)
    return sizes, runs[0]


@pytest.fixture
def no_threads(monkeypatch):
    """Virtual time would run on while a thread worked."""

    async def in_place(work, *args):
        return work(*args)

    monkeypatch.setattr(asyncio, "to_thread", in_place)


@pytest.mark.parametrize(
    ("protocol", "setting"), [(1, {"max_age_seconds": 3 * DAY}), (2, {"max_bytes": 2**20})]
)
def test_a_room_stays_level_for_a_month(protocol, setting, no_threads):
    sizes, runs = live(30, setting, protocol)
    daily = sizes[1] - sizes[0]
    assert 2 * daily < min(sizes[10:]) <= max(sizes[10:]) < min(sizes[10:]) + 2 * daily
    assert max(sizes) < 10 * daily
    assert 10 < runs <= 81


def test_everything_is_kept_by_default():
    sizes, runs = live(4, None)
    assert runs == 0
    assert sizes[3] > 3.5 * sizes[0]


def test_archives_of_many_runs_join_up(tmp_path, no_threads):
    live(4, {"max_age_seconds": DAY, "archive": str(tmp_path)})
    files = sorted(tmp_path.iterdir())
    assert len(files) > 10
    verdicts = json_lines(
        roomlog("replay", "-", "--json", stdin=b"".join(file.read_bytes() for file in files))
    )
    assert [each["id"] for each in verdicts] == [f"msg_{n + 1:x}" for n in range(len(verdicts))]

    lines = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    stored = [line["stored"] for line in lines if "stored" in line]
    assert stored == [line["payload_ref"] for line in lines if "payload_ref" in line] != []


@pytest.mark.parametrize(
    ("folders", "have_it"),
    [
        (["a", "a", "a", "b"], [True, False, False, True]),
        (["a", "b", "a", "a"], [True, True, True, False]),
        (["a", None, "a"], [True, True]),
    ],
)
async def test_an_archive_has_its_bases_values_unless_the_file_before_it_leads_up_to_it(
    tmp_path, memory_url, folders, have_it
):
    value = Value.of(json.dumps("plan" * 1000).encode())
    bodies = [{"type": "room.open", "protocol": 2}]
    bodies += [{"type": "record.put", "key": "plan", "version": 0, "value_ref": value.ref}]
    bodies += [{"type": "room.tick"}] * 298
    entries = [Entry(e.position, "a", e.ts, encode(bodies[e.position - 1])) for e in old_entries()]
    await admin.import_entries(memory_url, "main", entries, values=[value])
    found = []
    async with await open_log(memory_url, "main") as log, Reader(log) as reader:
        for version, name in enumerate(folders):
            setting = {"max_age_seconds": (4 - version) * DAY}
            if name:
                (folder := tmp_path / name).mkdir(exist_ok=True)
                setting["archive"] = str(folder)
            await retention.put(reader, "boss", SETTING_KEY, setting, version)
            assert await retention.enforce(reader, "boss")
            if name:
                found.append(value.data in max(folder.iterdir()).read_bytes())
    assert found == have_it


def test_a_member_without_the_archive_folder_trims_nothing(tmp_path):
    sizes, runs = live(3, {"max_age_seconds": 3600, "archive": str(tmp_path / "elsewhere")})
    assert runs == 0
    assert sizes[2] > 2.5 * sizes[0]


def old_entries(count=300):
    """One an hour, up to half an hour ago."""
    start = wall_clock() - (count * 3600 + 1800) * 10**6
    puts = ({"type": "record.put", "key": "n", "version": n, "value": n} for n in range(count))
    return [
        Entry(n, "a", start + n * 3600 * 10**6, json.dumps(put).encode())
        for n, put in enumerate(puts, 1)
    ]


async def test_overlapping_compactions_are_safe(url, room_name):
    await admin.import_entries(url, room_name, entries := old_entries())

    async def compact(target):
        async with await open_log(url, room_name) as log:
            return await compact_through(log, None, target)

    await asyncio.gather(*map(compact, (250, 50, 150, 250)), return_exceptions=True)
    async with await open_log(url, room_name) as log, Reader(log) as reader:
        assert await log.first_position() == 250
        assert snapshot.dump(reader.state, reader.last) == snapshot_of(entries)


async def test_a_member_obeys_on_each_log(url, room_name):
    await admin.import_entries(url, room_name, old_entries())
    async with join(room_name, "a", url) as room:
        await room.put(SETTING_KEY, {"max_age_seconds": DAY}, version=0)
    async with await open_log(url, room_name) as log, Reader(log) as reader:
        assert await log.first_position() == 300 - 24
        assert reader.state.records["n"].value == 299


@pytest.fixture
def old_room(tmp_path):
    url = f"sqlite://{tmp_path}/rooms.db"
    asyncio.run(admin.import_entries(url, "main", old_entries()))
    return "--url", url


def test_the_command_sets_shows_and_lifts_it(old_room):
    assert roomlog("retention", *old_room) == "room main keeps everything\n"
    said = roomlog("retention", "--max-age", "1d", "--discard", *old_room)
    assert said == "room main keeps entries for 1d, and discards the rest; 276 went just now\n"
    shown = json.loads(roomlog("retention", "--json", *old_room))
    assert shown["retention"] == {"max_age_seconds": DAY}
    assert "retention keeps it level" in roomlog("doctor", *old_room)
    assert roomlog("retention", "--off", *old_room) == "room main keeps everything\n"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--max-age 1d", "--archive or --discard"),
        ("--discard", "--max-age or --max-size"),
        ("--max-age 30 --discard", "10m or more"),
        ("--max-size 5parsecs --discard", "1MiB or more"),
        ("--max-age 1d --archive /no/such/folder", "make it first"),
    ],
)
def test_a_bad_setting_changes_nothing(old_room, words, complaint):
    assert complaint in roomlog("retention", *words.split(), *old_room, expect=2)
    assert roomlog("retention", *old_room) == "room main keeps everything\n"


def test_the_command_reports_a_setting_that_it_cannot_read(old_room):
    put = {"type": "record.put", "key": SETTING_KEY, "version": 0, "value": {"max_age": 600}}
    roomlog("post", json.dumps(put), *old_room)
    assert "a retention setting that cannot be read" in roomlog("retention", *old_room, expect=2)
    assert roomlog("retention", "--off", *old_room) == "room main keeps everything\n"


def test_doctor_forecasts_a_full_store(old_room, monkeypatch):
    daily = 24 * sum(map(retention.stored_size, old_entries())) / 300
    usage = shutil.disk_usage("/")._replace(free=int(10 * daily))
    monkeypatch.setattr("roomlog.bus.maintenance.forecast.disk_usage", lambda folder: usage)
    assert "the store is full in about 10 days" in roomlog("doctor", *old_room)


def test_a_room_that_levels_off_stops_counting():
    rooms = [Growth("levels", 10, 50), Growth("grows", 5, float("inf"))]
    assert [days_until(free, rooms) for free in (30, 100)] == [2, 10]
    assert days_until(100, rooms[:1]) == float("inf")


async def test_a_member_that_is_behind_does_not_obey_a_lifted_setting(memory_url):
    await admin.import_entries(memory_url, "main", old_entries())
    async with await open_log(memory_url, "main") as log, Reader(log) as reader:
        await retention.put(reader, "boss", SETTING_KEY, {"max_age_seconds": DAY}, 0)
        async with reader.paused:
            await post(log, "record.put", key=SETTING_KEY, version=1)
            run = asyncio.create_task(retention.enforce(reader, "a"))
            await asyncio.sleep(0)
        assert (await run, await log.first_position()) == (0, 1)


@pytest.mark.parametrize(
    ("sizes", "first"),
    [
        ([500_000] * 50, 1),  # one value, stored once
        ([500_000, 500_001, 500_002, 500_000], 3),  # it goes only with its last entry
        ([2**40], 1),  # nothing so large is ever stored
    ],
)
async def test_a_size_bound_counts_what_is_stored(memory_url, sizes, first):
    messages = [{"type": "room.open", "protocol": 2}] + [
        {"type": "task.announce", "task_id": f"t{n}", "payload_ref": Ref(f"{size:064}", size)}
        for n, size in enumerate(sizes)
    ]
    then = wall_clock() - 3600 * 10**6
    entries = [Entry(n, "a", then, encode(each)) for n, each in enumerate(messages, 1)]
    await admin.import_entries(memory_url, "main", entries)
    async with await open_log(memory_url, "main") as log, Reader(log) as reader:
        await retention.put(reader, "boss", SETTING_KEY, {"max_bytes": 1_200_000}, 0)
        await retention.enforce(reader, "a")
        assert await log.first_position() == first


@pytest.mark.heavy
async def test_the_release_keeps_its_lease_while_retention_trims(log_url, room_name, released):
    source = """
import asyncio, sys
from roomlog.agents import join

async def main(url, name):
    async with join(name, "old", url) as room:
        async with room.lease("x"):
            await room.put("holding", True, version=0)
            while not (await room.get("trimmed")).version:
                await asyncio.sleep(0.05)
    async with join(name, "late", url) as room:
        print((await room.get("n")).value)

asyncio.run(main(*sys.argv[1:]))
"""
    await admin.import_entries(log_url, room_name, old_entries())
    old = asyncio.create_task(asyncio.to_thread(released.run_python, source, log_url, room_name))
    async with await open_log(log_url, room_name) as log, Reader(log) as reader:
        await eventually(lambda: old.done() or "holding" in reader.state.records)
        await retention.put(reader, "boss", SETTING_KEY, {"max_age_seconds": DAY}, 0)
        assert await retention.enforce(reader, "boss") == 300 - 24
        await retention.put(reader, "boss", "trimmed", True, 0)
    assert await old == "299\n"


async def test_the_forecast_on_nats_sees_a_bucket_that_is_nearly_full(nats_url, room_name):
    if server_version(find_nats_server()) < (2, 10, 5):
        pytest.skip("max_bytes needs nats-server 2.10.5")
    url = f"{nats_url}?max_bytes=4MB"
    async with await open_log(url, room_name) as log:
        await post(log, "room.open", protocol=2)
        await log.put_value(*Value.of(encode("x" * 3_000_000)))
        limit = (await log.stream.info())["config"]["max_bytes"]
    finding = await forecast(url, [Growth(room_name, (limit - 3_000_000) / 10, float("inf"))])
    assert "the store is full in about 10 days" in finding.detail
