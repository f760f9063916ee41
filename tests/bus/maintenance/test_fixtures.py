"""What earlier releases stored must open, and mean the same. Never edit a fixture to pass."""

import json
import shutil
from base64 import b64decode
from pathlib import Path

import pytest

from roomlog.bus.history import history
from roomlog.bus.jetstream.client.connection import NatsConnection
from roomlog.bus.jetstream.stream import Stream
from roomlog.bus.maintenance.exports import replay
from roomlog.bus.reader import Reader
from roomlog.bus.values import fetch_all, refs_in
from roomlog.protocol import snapshot
from roomlog.protocol.codec import encode
from roomlog.protocol.messages import TYPES
from roomlog.protocol.rules import judge
from roomlog.protocol.views import room_view
from support.logs import read_all
from support.storage import Recorder, json_lines, plain, roomlog

SETS = sorted((Path(__file__).parents[2] / "fixtures").glob("v*"))
NEWEST = max(path for path in SETS if not path.name.endswith("-opened"))


@pytest.fixture(params=SETS, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "copy")


@pytest.fixture
def cut(folder):
    return snapshot.read_header((folder / "snapshot.bin").read_bytes()).position


def check_verdicts(verdicts, folder, after):
    """`detail` is for people, and may be reworded."""
    expected = json_lines((folder / "verdicts.jsonl").read_text())[after:]
    assert expected
    assert [each | {"detail": ""} for each in verdicts] == [
        each | {"detail": ""} for each in expected
    ]


def check_state(state, folder):
    """A later release may show more, but nothing else."""

    def check(found, expected):
        if isinstance(expected, dict) and expected:
            for key, value in expected.items():
                check(found[key], value)
        elif isinstance(expected, list):
            for pair in zip(found, expected, strict=True):
                check(*pair)
        else:
            assert found == expected

    check(json.loads(encode(room_view(state))), json.loads((folder / "state.json").read_text()))


async def check_values(log, state, folder):
    """Fetching checks each value against its hash."""
    named = (folder / "state.json").read_text().count('"sha256"')
    assert len(await fetch_all(log, refs_in(room_view(state)))) == named


def test_the_newest_set_has_large_values():
    assert '"sha256"' in (NEWEST / "state.json").read_text()


def test_the_newest_set_has_every_message_type():
    lines = json_lines((NEWEST / "whole.jsonl").read_text())
    assert {line.get("type") for line in lines} > set(TYPES)


@pytest.mark.parametrize("room", ["whole", "compacted"])
async def test_a_sqlite_room_opens_from_its_snapshot(folder, cut, opened, room):
    log = await opened(f"sqlite://{folder}/rooms.db", room, create=False)
    reader = Reader(log)
    recorder = Recorder(reader)
    async with reader:
        check_verdicts(recorder.verdicts.values(), folder, cut)
        check_state(reader.state, folder)
    await check_values(log, reader.state, folder)
    after = 0 if room == "whole" else cut
    check_verdicts([plain(each.verdict) async for each in history(log, after)], folder, after)
    assert await log.append("a", b"") == reader.state.position + 1


async def store_stream(connection, config, messages):
    """Put a stream back as it was, but for the server's own times."""
    stream, wire, first = Stream(connection, config["name"]), await connection.wire(), messages[0]
    await stream.create(config | {"subjects": list({each["subject"] for each in messages})})
    for message in [first] * (first["seq"] - 1) + messages:
        head, body = (b64decode(message.get(part, "")) for part in ("hdrs", "data"))
        await wire.request(message["subject"].encode(), body, 60, head)
    if first["seq"] > 1:
        await stream.call("PURGE", {"seq": first["seq"]})
    await stream.call("UPDATE", config)


async def test_a_nats_room_opens_from_its_base(folder, cut, nats_server, opened):
    async with NatsConnection(nats_server.url) as connection:
        for stream in json_lines((folder / "streams.jsonl").read_text()):
            await store_stream(connection, **stream)
    log = await opened(nats_server.url, "compacted", create=False)
    async with Reader(log) as reader:
        check_state(reader.state, folder)
    await check_values(log, reader.state, folder)
    check_verdicts([plain(each.verdict) async for each in history(log, cut)], folder, cut)


@pytest.mark.parametrize("names", [["whole"], ["compacted"], ["archive", "compacted"]])
def test_an_export_replays(folder, cut, names):
    lines = b"".join((folder / f"{name}.jsonl").read_bytes() for name in names).split(b"\n")
    verdicts = [plain(judged.verdict) for judged in replay(lines, "a fixture")]
    check_verdicts(verdicts, folder, cut if names == ["compacted"] else 0)


async def test_an_export_imports(folder, log_url, opened, room_name):
    roomlog("import", folder / "compacted.jsonl", "--url", log_url, "--room", room_name)
    async with Reader(await opened(log_url)) as reader:
        check_state(reader.state, folder)
    await check_values(reader.log, reader.state, folder)


async def test_a_snapshot_loads(folder, cut, opened):
    entries = await read_all(await opened(f"sqlite://{folder}/rooms.db", "whole"))
    state = snapshot.load((folder / "snapshot.bin").read_bytes(), entries[cut - 1])
    check_verdicts([plain(judge(state, entry).verdict) for entry in entries[cut:]], folder, cut)
    check_state(state, folder)
