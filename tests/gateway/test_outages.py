import asyncio
import json
import signal
from contextlib import AsyncExitStack, ExitStack, suppress

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from roomlog.agents import join
from roomlog.bus import LogUnreachable, OutcomeUnknown, open_log
from roomlog.bus.devtools.local_nats import free_ports
from roomlog.bus.history import history
from roomlog.bus.maintenance import admin
from roomlog.bus.memory import MemoryLog
from roomlog.gateway import Gateway, Settings, service
from support.gateway import Client, gateway_process, issue, log_url_through, next_frame
from support.logs import append_patiently, following, read_all
from support.waiting import eventually


@pytest.fixture
def loyal(monkeypatch):
    """`ws://` logs keep to their first gateway until it fails, however slow this machine is."""
    monkeypatch.setattr("roomlog.bus.websocket.log._HEAD_START_SECONDS", 60)
    monkeypatch.setattr("roomlog.bus.websocket.channel._PING_SECONDS_WITH_A_SPARE", 60)


async def test_a_log_that_is_down_gives_503_until_it_is_back(
    nats_server, start, client_of, http, monkeypatch
):
    monkeypatch.setattr(service, "CHECK_SECONDS", 0.05)
    gateway = await start(nats_server.url)
    client = await client_of(gateway)
    await client.say("room.open", protocol=2)
    async with client.connect() as socket:
        nats_server.kill()
        assert (await next_frame(socket, "goodbye"))["code"] == "log_unreachable"
    healthz, metrics = f"{gateway.url}/healthz", f"{gateway.url}/metrics"
    *failures, scrape = await asyncio.gather(
        client.post("note"), client.get("state"), http.get(healthz), http.get(metrics)
    )
    for response in failures:
        assert (response.status_code, response.json()["code"]) == (503, "log_unreachable")
        assert response.headers["retry-after"] == "1"
        assert nats_server.url.rpartition(":")[2] not in response.text
    assert "roomlog_log_up 0.0" in scrape.text

    await asyncio.to_thread(nats_server.start)

    async def healthy():
        return (await http.get(healthz)).is_success and (await client.get("state")).is_success

    await eventually(healthy, timeout=60, interval=0.1)
    assert (await client.say("note"))["id"] == "msg_2"


async def test_an_unknown_outcome_is_said_and_not_resent(a, direct, monkeypatch):
    await a.say("room.open", protocol=2)
    append = MemoryLog.append

    async def lose_the_answer(log, sender, body):
        await append(log, sender, body)
        raise OutcomeUnknown("no answer")

    with monkeypatch.context() as patch:
        patch.setattr(MemoryLog, "append", lose_the_answer)
        response = await a.post("note", idempotency_key="k")
        assert (response.status_code, response.json()["code"]) == (503, "outcome_unknown")
        assert "retry-after" not in response.headers
        async with a.connect() as socket:
            await socket.send('{"type":"note"}')
            assert (await next_frame(socket, "answer"))["code"] == "outcome_unknown"
        async with await open_log(a.log_url, "main") as log:
            with pytest.raises(OutcomeUnknown):
                await log.append("a", b"x")
    assert await direct.last_position() == 4
    again = await a.post("note", idempotency_key="k")
    assert (again.status_code, again.json()["id"]) == (200, "msg_2")


async def test_a_post_to_a_frozen_server_is_unknown_and_its_key_settles_it(
    nats_server, start, client_of, monkeypatch
):
    client = await client_of(await start(nats_server.url))
    await client.say("room.open", protocol=2)
    async with client.connect() as socket:
        await next_frame(socket, "hello")
        with monkeypatch.context() as patch:
            patch.setattr("roomlog.bus.jetstream.log._APPEND_SECONDS", 0.1)
            nats_server.freeze()
            await socket.send('{"type":"note","idempotency_key":"k"}')
            assert (await next_frame(socket, "answer"))["code"] == "outcome_unknown"
        nats_server.thaw()
    assert (await client.post("note", idempotency_key="k")).json()["id"] == "msg_2"


async def test_a_post_that_is_stored_but_not_read_back_is_unknown_too(a, gateway, monkeypatch):
    await a.say("room.open", protocol=2)
    [room] = gateway._service.rooms.open

    async def stall(position):
        raise LogUnreachable("stalled")

    monkeypatch.setattr(room.reader, "reach", stall)
    answer = (await a.post("note")).json()
    assert (answer["code"], answer["id"]) == ("outcome_unknown", "msg_2")


async def test_a_wiped_store_ends_its_credentials(nats_server, start, client_of, tmp_path):
    gateway = await start(nats_server.url)
    old = await client_of(gateway)
    await old.say("note")
    for stream in nats_server.ask("$JS.API.STREAM.NAMES")["streams"]:
        nats_server.ask(f"$JS.API.STREAM.DELETE.{stream}")
    new = Client(old.http, gateway.url, "main", await issue(nats_server.url, "b"))

    async def replaced():
        return (await new.post("note", idempotency_key="k")).is_success

    await eventually(replaced, timeout=60, interval=0.1)
    assert (await old.post("note")).status_code == 401


async def test_a_log_outlives_a_restart_of_its_gateway(sqlite_url):
    settings = Settings(port=free_ports(1)[0])
    async with AsyncExitStack() as stack:
        async with Gateway(sqlite_url, settings) as first:
            url = log_url_through(await first.issue("a"), first.url)
            log = await stack.enter_async_context(await open_log(url, "main"))
            follower = await stack.enter_async_context(following(log))
            await log.append("a", b"one")
            await follower.reaches(1)
        with pytest.raises(LogUnreachable, match="nothing listens") as error:
            await log.append("a", b"lost")
        assert not isinstance(error.value, OutcomeUnknown)
        async with Gateway(sqlite_url, settings):
            await log.append("a", b"two")
            assert [entry.body for entry in await follower.reaches(2)] == [b"one", b"two"]


async def test_a_log_leaves_a_gateway_that_has_lost_its_own(
    nats_server, start, monkeypatch, clients, loyal
):
    monkeypatch.setattr(service, "CHECK_SECONDS", 0.05)
    cut_off, healthy = await start(nats_server.url), await start(nats_server.url)
    url = log_url_through(await healthy.issue("a"), cut_off.url, healthy.url)
    async with await open_log(url, "main") as log, following(log) as follower:
        await log.append("a", b"one")
        await follower.reaches(1)
        assert (clients(cut_off), clients(healthy)) == (2, 0)
        await cut_off._service.credentials._log.close()
        await eventually(lambda: clients(healthy))
        await append_patiently(log, "a", b"two")
        assert await follower.reaches(2) == await read_all(log)


@pytest.mark.heavy
async def test_a_log_leaves_a_frozen_gateway_and_a_new_one_passes_it_by(nats_url, room_name, start):
    with gateway_process(nats_url) as frozen:
        spare = await start(nats_url)
        url = log_url_through(await spare.issue("a"), frozen.url, spare.url)
        async with await open_log(url, room_name) as log, following(log) as follower:
            await log.append("a", b"one")
            await follower.reaches(1)
            frozen.process.send_signal(signal.SIGSTOP)
            async with await open_log(url, room_name) as newcomer:
                await newcomer.append("a", b"two")
            await follower.reaches(2)
            assert await append_patiently(log, "a", b"three") == 3


async def post_all(clients, count, progress):
    """Over HTTP, with each key sent again until there is a verdict."""
    for n in range(count):
        while True:
            with suppress(httpx.TransportError):
                if (await clients[0].post("note", n=n, idempotency_key=str(n))).is_success:
                    break
            clients.reverse()
        progress.append(n)


async def stream_all(clients, seen):
    place = "after=msg_0"
    while True:
        with suppress(OSError, ConnectionClosed):
            async with clients[0].connect(f"stream?{place}") as socket:
                while True:
                    if (page := json.loads(await socket.recv())).get("messages"):
                        seen += page["messages"]
                        place = f"after={page['next']}&fingerprint={page['fingerprint']}"
        clients.reverse()


async def test_one_of_two_gateways_is_killed_mid_run(nats_url, room_name, http, loyal):
    with ExitStack() as stack:
        doomed, other = (stack.enter_context(gateway_process(nats_url)) for _ in range(2))
        tokens = {name: await issue(nats_url, name) for name in ("thin", "lead", "w1", "w2")}
        runs, posted, seen = [], [], []

        def thin():
            return [Client(http, each.url, room_name, tokens["thin"]) for each in (doomed, other)]

        def member(name):
            return join(room_name, name, url=log_url_through(tokens[name], doomed.url, other.url))

        async def square(task):
            runs.append(task.payload)
            if len(runs) == 30:
                await eventually(lambda: posted and seen)
                doomed.process.kill()
            return await task.step("square", lambda: task.payload**2)

        async with member("lead") as lead, member("w1") as w1, member("w2") as w2:
            posting = asyncio.create_task(post_all(thin(), 150, posted))
            background = [asyncio.create_task(stream_all(thin(), seen))]
            background += [asyncio.create_task(w.work(square, concurrency=4)) for w in (w1, w2)]
            async with lead.lease("plan", lease_seconds=60) as lease:
                tasks = [await lead.announce(n) for n in range(100)]
                assert [await task.result() for task in tasks] == [n * n for n in range(100)]
                await lead.put("total", 100, version=0, fence=lease)
            await posting
            last = await lead.send("end")
            await eventually(lambda: any(message["id"] == last for message in seen))
            for task in background:
                task.cancel()
            await asyncio.wait(background)

        assert doomed.process.wait() == -9
    assert sorted(runs) == list(range(100))
    async with await open_log(nats_url, room_name) as log:
        ids = [judged.entry.id async for judged in history(log)]
    assert [message["id"] for message in seen] == ids[: len(seen)]
    notes = [each for each in seen if each["type"] == "note"]
    assert [each["n"] for each in notes if "duplicate" not in each["verdict"]] == list(range(150))


async def test_a_post_makes_a_deleted_room_anew_before_the_gateway_has_noticed(
    nats_url, room_name, start, client_of
):
    client = await client_of(await start(nats_url), room=room_name)
    for _ in range(3):
        assert (await client.say("note"))["id"] == "msg_2"
        await admin.delete_room(nats_url, room_name)


async def test_a_recreated_room_never_repeats_the_old_ones_grant(
    nats_url, room_name, start, client_of
):
    client = await client_of(await start(nats_url), room=room_name)
    old = await client.say("lease.acquire", resources=["db"])
    await admin.delete_room(nats_url, room_name)
    await (await open_log(nats_url, room_name)).close()
    answer = (await client.post("lease.acquire", resources=["db"])).json()
    assert answer["code"] == "outcome_unknown" or answer["token"] > old["token"]
