"""A large room's snapshot and state leave the gateway in pieces, and it obeys retention."""

import asyncio
import tempfile

import msgspec
import pytest

from roomlog.bus import open_log, spool
from roomlog.bus.history import restore
from roomlog.bus.maintenance import admin
from roomlog.bus.memory import wall_clock
from roomlog.bus.websocket import frames
from roomlog.bus.websocket.channel import Channel
from roomlog.gateway.http.whole_state import WholeState
from roomlog.protocol import views
from roomlog.protocol.entry import Entry
from roomlog.simulator.hostile import hostile_log
from support.logs import read_all
from support.storage import fold, post, snapshot_of


@pytest.fixture
async def large(direct):
    """The snapshot of a protocol 1 room with 3 MB of records."""
    for n in range(100):
        await post(direct, "record.put", key=f"k{n}", version=0, value=["x" * 30_000])
    entries = await read_all(direct)
    await direct.save_snapshot(len(entries), data := snapshot_of(entries))
    return data


async def test_a_snapshot_comes_in_chunks(large, a, monkeypatch):
    sizes, receive = [], Channel.receive

    async def measured(self):
        if isinstance(answer := await receive(self), frames.Snapshot):
            sizes.append(len(answer.data or b""))
        return answer

    monkeypatch.setattr(Channel, "receive", measured)
    async with await open_log(a.log_url, "main") as log:
        assert await log.load_snapshot() == large
        assert (await restore(log))[0].position == 100
        assert await log.load_base() is None
    assert max(sizes) == frames.SNAPSHOT_CHUNK_BYTES < len(large) / 2


async def test_a_client_spools_a_large_snapshot(large, a, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 2**20)
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: files.append(1) or make(**how))
    async with await open_log(a.log_url, "main") as log:
        files.clear()
        assert (await restore(log))[0].records["k99"].value == ["x" * 30_000]
    assert files


@pytest.mark.heavy
async def test_the_release_still_gets_it_whole(large, a, released):
    source = """
import asyncio, sys
from roomlog.agents import join
from roomlog.bus import open_log

async def main(url):
    async with await open_log(url, "main") as log, join("main", "a", url) as room:
        print(len(await log.load_snapshot()), (await room.get("k99")).version)

asyncio.run(main(sys.argv[1]))
"""
    said = await asyncio.to_thread(released.run_python, source, a.log_url)
    assert said.split() == [str(len(large)), "1"]


@pytest.mark.parametrize("seed", range(3))
async def test_the_pieces_are_the_rooms_view(seed):
    state, whole = fold(hostile_log(seed, 400))[0], WholeState()
    await whole.read(state)
    assert b"".join(whole.pieces()) == msgspec.json.encode(views.room_view(state))


async def test_a_large_state_is_streamed(large, a):
    answer = await a.get("state")
    assert answer.headers["transfer-encoding"] == "chunked"
    assert [each["value"] for each in answer.json()["records"].values()] == [["x" * 30_000]] * 100


@pytest.mark.parametrize("key", ["roomlog.retention", "roomlog.retention.run"])
async def test_retention_is_for_operators(a, key):
    put = {"key": key, "version": 0, "value": {"max_age_seconds": 600}}
    assert (await a.post("record.put", **put)).status_code == 403


async def test_the_gateway_obeys_it(gateway, client_of, memory_url):
    hour_ago = wall_clock() - 3600 * 10**6
    old = [Entry(n, "a", hour_ago, b'{"type":"note"}') for n in range(1, 51)]
    await admin.import_entries(memory_url, "main", old)
    operator = await client_of(gateway, "boss", role="operator")
    await operator.say(
        "record.put", key="roomlog.retention", version=0, value={"max_age_seconds": 600}
    )
    while (await operator.read("records/roomlog.retention.run"))["version"] < 2:
        await asyncio.sleep(0.01)
    async with await open_log(memory_url, "main") as log:
        assert await log.first_position() == 50
