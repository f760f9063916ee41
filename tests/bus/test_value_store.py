"""Large values in each back end's store: kept, checked, collected, exported and deleted."""

import asyncio
import json
import subprocess

import pytest

from roomlog.bus import ValueLost, open_log
from roomlog.bus.maintenance import admin
from roomlog.bus.maintenance.collection import DailyCollection, collect
from roomlog.bus.maintenance.compaction import compact
from roomlog.bus.maintenance.doctor import examine
from roomlog.bus.memory import MemoryLog, wall_clock
from roomlog.bus.reader import Reader
from roomlog.bus.values import GRACE, INLINE_BYTES, MAX_VALUE_BYTES, Value, fetch, split
from roomlog.protocol.codec import InvalidMessage, encode
from support.storage import ROOMLOG, post, roomlog
from support.waiting import eventually


def text(letter, size=3000):
    return Value.of(encode(letter * size))


async def put_record(log, key, value, version=0):
    await log.put_value(*value)
    ref = {"sha256": value.ref.sha256, "size": value.ref.size}
    await post(log, "record.put", key=key, version=version, value_ref=ref)


@pytest.fixture
async def room(log):
    await post(log, "room.open", protocol=2)
    return log


def test_a_value_becomes_a_ref_past_the_threshold_and_is_refused_past_the_limit():
    def message(size):
        return {"type": "task.complete", "token": 1, "result": "x" * (size - 2)}

    assert split(message(INLINE_BYTES)) == (message(INLINE_BYTES), None)
    fields, value = split(message(INLINE_BYTES + 1))
    assert fields.keys() == {"type", "token", "result_ref"} and value.ref.size == INLINE_BYTES + 1
    assert split(message(MAX_VALUE_BYTES))[1].ref.size == MAX_VALUE_BYTES
    with pytest.raises(InvalidMessage, match="the limit is 67,108,864 bytes"):
        split(message(MAX_VALUE_BYTES + 1))


async def test_a_value_comes_back_whole_and_a_bad_one_is_named_until_it_is_sent_again(log):
    value = Value.of(encode(list(range(400_000))))
    with pytest.raises(ValueLost, match=f"{value.ref.sha256}.* is missing"):
        await fetch(log, value.ref)
    await log.put_value(value.ref, value.data.replace(b"399999", b"399998"))
    with pytest.raises(ValueLost, match="is damaged"):
        await fetch(log, value.ref)
    await log.put_value(*value)
    assert await fetch(log, value.ref) == value.data


async def test_racing_writers_of_one_value_leave_one_copy(url, log, opened):
    value, logs = text("r", 1_200_000), [await opened(url) for _ in range(4)]
    await log.put_value(*value)
    reads = [fetch(log, value.ref) for _ in range(3)]
    done = await asyncio.gather(*reads, *(each.put_value(*value) for each in logs))
    assert done[:3] == [value.data] * 3
    await log.values.sweep({value.ref.sha256}, wall_clock() + 1)
    assert await fetch(log, value.ref) == value.data
    if url.startswith("nats"):
        assert (await log.values.info())["state"]["messages"] == 4  # 3 chunks, 1 description
    await log.values.sweep(set(), wall_clock() + 1)
    assert not await log.values.any()


async def test_only_old_values_that_nothing_names_are_collected(room):
    named, orphan, reused = text("n"), text("o"), text("u")
    await put_record(room, "k", named)
    await room.put_value(*orphan)
    await room.put_value(*reused)
    await post(room, "room.tick")
    assert await collect(room) == 0  # their entries may be on the way
    await room.put_value(*reused)  # a writer between its value and its entry
    assert await collect(room, grace=0) == 1
    assert [await room.get_value(each.ref) for each in (named, orphan, reused)] == [
        named.data,
        None,
        reused.data,
    ]


async def test_the_first_entry_of_a_day_sets_off_a_collection():
    now = [wall_clock()]
    log = MemoryLog(clock=lambda: now[0])
    await post(log, "room.open", protocol=2)
    await put_record(log, "k", text("n"))
    await log.put_value(*text("o"))
    async with Reader(log) as reader:
        reader.listen(DailyCollection(reader, "a"))
        now[0] += 25 * GRACE
        await post(log, "room.tick")
        held = log.store.rooms["main"].values
        await eventually(lambda: held.keys() == {text("n").ref.sha256})


async def test_an_archive_and_an_export_hold_every_value(url, room, opened, tmp_path):
    old, kept, late = text("a"), Value.of(b'{\n"b": 1}'), text("c", 1_100_000)
    await put_record(room, "k", old)
    await put_record(room, "k", kept, 1)
    await post(room, "room.tick")
    archive = tmp_path / "archive.jsonl"
    await compact(room, str(archive), keep=0)
    await put_record(room, "later", late)
    assert await collect(room, grace=0) == 1  # `old`, which only the archive names
    where = "--url", url, "--room"
    export = (await asyncio.to_thread(roomlog, "export", *where, room.room)).encode()
    for name, data, values in (
        ("part", export, (kept, late)),
        ("whole", archive.read_bytes() + export, (old, kept, late)),
    ):
        await asyncio.to_thread(roomlog, "import", "-", *where, room.room + name, stdin=data)
        copy = await opened(url, room.room + name)
        assert [await fetch(copy, each.ref) for each in values] == [each.data for each in values]
    verdicts = await asyncio.to_thread(roomlog, "replay", "-", "--json", stdin=export)
    assert [json.loads(line)["ok"] for line in verdicts.splitlines()] == [True]
    bad = export.replace(b"cccc", b"cccd", 1)
    said = await asyncio.to_thread(roomlog, "replay", "-", stdin=bad, expect=2)
    assert "does not match its hash" in str(said)


@pytest.mark.parametrize("compacted", [False, True])
async def test_an_import_warns_of_the_values_that_its_file_lacks(compacted, opened, tmp_path):
    url = f"sqlite:///{tmp_path}/rooms.db"
    log = await opened(url, "main")
    await post(log, "room.open", protocol=2)
    await put_record(log, "k", text("a"))
    await put_record(log, "l", text("b"))
    await post(log, "room.tick")
    if compacted:
        await compact(log, str(tmp_path / "archive.jsonl"), keep=0)
    export = await asyncio.to_thread(roomlog, "export", "--url", url, "--room", "main")
    lines = [line for line in export.encode().splitlines() if b"a" * 3000 not in line]
    command = [*ROOMLOG, "import", "-", "--url", url, "--room", "copy"]
    done = await asyncio.to_thread(
        subprocess.run, command, input=b"\n".join(lines), capture_output=True
    )
    assert done.returncode == 0 and b"lacks 1 of the large values" in done.stderr


async def test_an_archive_torn_anywhere_is_finished_by_the_next_run(tmp_path):
    async def archived(start):
        log, path = MemoryLog(clock=lambda: 10**15), tmp_path / "archive.jsonl"
        await post(log, "room.open", protocol=2)
        await put_record(log, "k", text("a", 20))
        await put_record(log, "l", text("b", 20))
        path.write_bytes(start)
        await compact(log, str(path), keep=0)
        return path.read_bytes()

    whole = await archived(b"")
    assert whole.count(b'{"stored":') == 2
    for cut in range(0, len(whole), 7):
        assert await archived(whole[:cut]) == whole, cut


async def test_doctor_names_what_needs_a_lost_value(sqlite_url, opened):
    log = await opened(sqlite_url)
    await post(log, "room.open", protocol=2)
    await put_record(log, "plan", text("p"))
    await log.put_value(text("p").ref, text("q").data)
    [found] = [each async for each in examine(sqlite_url, log.room) if each.check == "values"]
    assert found.level == "problem" and "record 'plan'" in found.detail


async def test_deleting_a_room_deletes_its_values(url, room):
    await put_record(room, "k", text("d"))
    await admin.delete_room(url, room.room)
    async with await open_log(url, room.room) as again:
        assert not await again.values.any()


async def test_a_stock_nats_client_reads_a_value_as_an_object(nats_url, opened):
    import nats

    log, value = await opened(nats_url), text("s", 700_000)
    await log.put_value(*value)
    client = await nats.connect(nats_url)
    try:
        bucket = await client.jetstream().object_store(f"roomlog_{log.room}")
        assert (await bucket.get(value.ref.sha256)).data == value.data
    finally:
        await client.close()
