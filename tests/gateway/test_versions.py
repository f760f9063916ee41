"""Opening and upgrading rooms behind a gateway."""

import pytest

from roomlog.agents import join
from roomlog.bus import open_log
from roomlog.bus.maintenance.upgrade import protocol_of, upgrade
from roomlog.bus.websocket import frames
from support.logs import read_all


@pytest.mark.parametrize("protocol", [1, 2])
async def test_a_first_message_opens_the_room(a, direct, monkeypatch, protocol):
    monkeypatch.setenv("ROOMLOG_PROTOCOL", str(protocol))
    assert (await a.say("chat"))["id"] == "msg_2"
    assert await protocol_of(direct) == protocol


async def test_a_post_is_checked_by_its_rooms_protocol(a, direct):
    await a.say("room.open", protocol=1)
    answer = await a.post("room.tick", meta=1)
    assert answer.status_code == 400 and "`roomlog upgrade`" in answer.json()["detail"]
    assert answer.json()["needs_protocol"] == 2
    assert (await a.post("task.update", token=1)).json()["needs_protocol"] == 2
    assert "needs_protocol" not in (await a.post("room.tick", colour=1)).json()
    await upgrade(direct, "op")
    await a.say("room.tick", meta=1)
    assert await direct.last_position() == 3


async def test_nobody_stops_the_gateways_readers(gateway, client_of, a, direct):
    operator = await client_of(gateway, "op", role="operator")
    async with await open_log(operator.log_url, "main") as raw:
        with pytest.raises(ValueError, match="nobody can read"):
            await raw.append("op", b'{"type":"room.open","protocol":2,"typo":1}')
        await a.say("chat")
        with pytest.raises(ValueError, match="would stop every reader"):
            await raw.append("op", b'{"type":"room.upgrade","protocol":3}')
        with pytest.raises(ValueError, match="log's own"):
            await upgrade(raw, "op")
    assert (await a.post("room.upgrade", protocol=2)).json()["code"] == "forbidden"
    assert (await operator.post("room.upgrade", protocol=3)).json()["code"] == "malformed"
    assert await direct.last_position() == 2
    assert (await operator.post("room.upgrade", protocol=2)).json()["code"] == "already_exists"


@pytest.mark.parametrize(
    "settings",
    [
        {"heartbeat_seconds": 0.099},
        {"heartbeat_seconds": 86_400},
        {"remember_seconds": 0.001},
        {"limits": {"tasks": 1}},
        {"limits": {"records": 10**9}},
        {"max_bytes": 1},
        {"max_bytes": 2**40},
    ],
    ids=str,
)
async def test_harmful_settings_take_an_operator(gateway, client_of, a, settings):
    refusal = (await a.post("room.open", protocol=2, **settings)).json()
    assert refusal["code"] == "forbidden" and next(iter(settings)) in refusal["detail"]
    operator = await client_of(gateway, "op", role="operator")
    assert (await operator.say("room.open", protocol=2, **settings))["id"] == "msg_1"


async def test_an_agent_carries_on_and_a_reader_of_protocol_1_is_cut_off(a, b, direct):
    async with (
        join("main", "a", a.log_url, protocol=1, heartbeat_seconds=0.1) as room,
        b.connect("log?follow=msg_0", subprotocols=[frames.SUBPROTOCOL]) as older,
    ):
        assert isinstance(frames.decode_answer(await older.recv()), frames.Hello)
        _, at = await upgrade(direct, "op")
        while isinstance(frame := frames.decode_answer(await older.recv()), frames.Entries):
            assert frames.unpack_entries(frame)[-1].position < at
        assert frame.problem["code"] == "log_broken"
        assert "upgrade roomlog" in frame.problem["detail"]
        await room.status()
        assert (await room.post({"type": "room.tick", "meta": 1})).ok
    async with await open_log(a.log_url, "main") as raw:
        assert (await read_all(raw))[:at] == (await read_all(direct))[:at]
