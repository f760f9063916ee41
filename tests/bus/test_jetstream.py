"""The traps of one NATS server, each against a real one."""

import asyncio
import logging
import shutil
import socket

import pytest

from roomlog.bus import HistoryChanged, LogBroken, LogUnreachable, OutcomeUnknown, open_log
from roomlog.bus.devtools.local_nats import free_ports
from roomlog.bus.jetstream import log as jetstream
from roomlog.bus.jetstream.client import connection as nats_connection
from roomlog.bus.jetstream.stream import RoomStream, Stream
from roomlog.bus.maintenance import admin
from support.logs import append_patiently, fill, following, read_all
from support.nats import NatsServer
from support.processes import freeze, python_process, thaw
from support.waiting import eventually


@pytest.fixture
def url(nats_url):
    return nats_url


def publish_raw(url, subject, head=b"", body=b""):
    """Publish bytes that no client library would send."""
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as link:
        sizes = b"%d %d" % (len(head), len(head) + len(body)) if head else b"%d" % len(body)
        verb = b"HPUB" if head else b"PUB"
        link.sendall(b'CONNECT {"verbose":false,"headers":true}\r\n')
        link.sendall(b"%b %b %b\r\n%b%b\r\nPING\r\n" % (verb, subject, sizes, head, body))
        with link.makefile("rb") as said:
            assert b"PONG\r\n" in said


async def test_the_stream_keeps_everything(log):
    await log.append("a", b"x")
    await log.send("a", b"y")
    await eventually(lambda: log.read(1, 1))
    config = (await log.stream.info())["config"]
    assert config["subjects"] == [f"roomlog.{log.room}.*"]
    assert (config["max_msgs"], config["max_bytes"], config["max_age"]) == (-1, -1, 0)
    assert (config["storage"], config["deny_delete"]) == ("file", True)
    assert not config.get("allow_direct")
    for position in (1, 2):  # no Nats-Msg-Id, no expected sequence
        assert "hdrs" not in (await log.stream.call("MSG.GET", {"seq": position}))["message"]


async def test_garbage_is_delivered_and_stops_no_reader(url, log):
    garbage = [
        (b"a", b"NATS/1.0 408 Request Timeout\r\n\r\n", b""),
        (b"a", b"NATS/1.0 100 Idle Heartbeat\r\n\r\n", b""),
        (b"a", b"NATS/1.0\r\nStatus: 404\r\n\r\n", b"body"),
        (b"a", b"x", b""),
        (b"a", b"NATS/1.0 \xff\xfe\xfd \xff\r\n\xff: \xff\r\n\r\n", b"\xff"),
        (b"*", b"", b""),
        (b">", b"", b"{}"),
        (b"\xff\xe2\x82", b"", b"x"),
        (b"a\x0b\x00b", b"", b"x"),
        ("é".encode(), b"", b"x"),
        (b"n" * 2000, b"", b"x"),
        (b"a", b"", b"x" * 1024 * 1024),
    ]
    async with following(log) as follower:
        for position, (token, head, body) in enumerate(garbage, 1):
            publish_raw(url, f"roomlog.{log.room}.".encode() + token, head, body)
            assert (await follower.reaches(position))[-1].body == body
        assert follower.entries[7].sender == "\ufffd"
        await log.append("a", b"after")
        entries = await follower.reaches(len(garbage) + 1)
    assert await read_all(log) == entries
    assert [(await log.read(n, 1))[0] for n in range(len(entries))] == entries


async def test_every_way_of_reading_gives_the_same_microsecond(log):
    await fill(log, 400)
    one_by_one = await asyncio.gather(*(log.stream.entry(p) for p in range(1, 401)))
    assert await read_all(log) == one_by_one


async def test_a_publisher_cannot_set_the_time_of_an_imported_room(url, log, opened):
    await log.append("a", b"")
    room = log.room + "-copy"
    await admin.import_entries(url, room, await read_all(log))
    copy = await opened(url, room)
    stored = (await copy.stream.call("MSG.GET", {"seq": 1}))["message"]
    header = b"NATS/1.0\r\nRoomlog-Origin: 5:626f7373\r\n\r\n"
    publish_raw(url, stored["subject"].encode(), header, b"on the import's subject")
    publish_raw(url, f"roomlog.{room}.b".encode(), header, b"ordinary")
    [entry] = await eventually(lambda: copy.read(1, 9))
    assert (entry.body, entry.sender) == (b"ordinary", "b")
    assert entry.ts > 10**15


async def test_readers_leave_no_consumers_behind(log):
    await fill(log, 30)
    await read_all(log)
    async with following(log) as follower:
        await follower.reaches(30)

    async def none_left():
        return (await log.stream.info())["state"]["consumer_count"] == 0

    await eventually(none_left, timeout=20)


async def test_a_follower_replaces_a_consumer_that_is_deleted(log):
    async with following(log) as follower:
        await log.append("a", b"")
        await follower.reaches(1)
        [name] = (await log.connection.api(f"CONSUMER.NAMES.{log.stream.name}"))["consumers"]
        await log.connection.api(f"CONSUMER.DELETE.{log.stream.name}.{name}")
        await log.append("a", b"")
        assert len(await follower.reaches(2)) == 2


@pytest.mark.parametrize("senders", ["abc", pytest.param("ab", marks=pytest.mark.heavy)])
async def test_a_hole_made_by_an_outsider_is_reported(log, senders):
    for sender in senders:
        await log.append(sender, b"")
    await log.stream.call("PURGE", {"filter": f"roomlog.{log.room}.b"})
    async with following(log) as follower:
        with pytest.raises(LogBroken, match="lacks msg_2"):
            await follower.fails()


async def test_newer_and_foreign_streams_are_left_alone(url, log, opened):
    await log.stream.call("UPDATE", log.stream.config() | {"description": "roomlog format 3"})
    with pytest.raises(LogBroken, match="upgrade roomlog"):
        await opened(url)
    foreign = Stream(log.connection, f"roomlog_{log.room}-2")
    await foreign.create({"name": foreign.name, "subjects": [f"theirs.{log.room}"]})
    with pytest.raises(LogBroken, match="not a room"):
        await admin.delete_room(url, f"{log.room}-2")
    assert await foreign.info()


async def test_replicas_need_a_cluster(url, opened):
    with pytest.raises(LogBroken, match="replicas"):
        await opened(f"{url}?replicas=3")


async def test_an_unreachable_server_gets_one_quiet_line(caplog):
    caplog.set_level(logging.WARNING)
    [port] = free_ports(1)
    with pytest.raises(LogUnreachable, match=rf"127.0.0.1:{port} \(connection refused") as caught:
        await open_log(f"nats://me:hunter2@127.0.0.1:{port}", "room")
    assert "hunter2" not in str(caught.value)
    assert caplog.records == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_silent_server_is_given_up_on_or_passed_over(url, opened, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        log = await opened(f"{url},{address},{address}")
        assert await log.append("a", b"") == 1
        monkeypatch.setattr(nats_connection, "CONNECT_SECONDS", 0.2)
        with pytest.raises(LogUnreachable, match="no answer"):
            await opened(f"nats://{address}")


async def test_a_servers_own_limits_are_reported_and_keep_the_connection(tmp_path, opened):
    config = "max_payload: 65536\naccounts { A { jetstream { max_file: 200000 }, users = [{user: u, password: p}] } }"  # noqa: E501
    with NatsServer(tmp_path, config=config) as server:
        log = await opened(f"{server.url}?user=u&password=p")
        wire = log.connection.current
        with pytest.raises(ValueError, match="max_payload"):
            await log.append("a", b"x" * 65537)
        with pytest.raises(LogUnreachable, match="limits") as caught:
            for _ in range(9):
                last = await log.append("a", b"x" * 60_000)
        assert not isinstance(caught.value, OutcomeUnknown)
        assert len(await log.read(0, 99)) == last
        if server.version >= (2, 10):
            assert await log.append("a", b"small") == last + 1
        else:  # it stores the entry, perhaps delivers it, and only then takes it back
            with pytest.raises(LogBroken, match=f"lacks msg_{last + 1}.*storage limit"):
                await log.read(last, 1)
        assert log.connection.current is wire


async def test_kill_9_and_restart_lose_and_repeat_nothing(nats_server, opened):
    log = await opened(nats_server.url)
    acknowledged = {}
    async with following(log) as follower:
        for turn in range(3):
            for n in range(30):
                body = b"%d-%d" % (turn, n)
                acknowledged[await append_patiently(log, "a", body)] = body
            await asyncio.to_thread(nats_server.restart)
        entries = await follower.reaches(await append_patiently(log, "a", b"end"))
    assert entries == await read_all(log)
    assert all(entries[position - 1].body == body for position, body in acknowledged.items())
    assert len(acknowledged) == 90


async def test_an_outage_of_any_length_is_waited_out(nats_server, opened, monkeypatch):
    log = await opened(nats_server.url)
    dials, dial = [], nats_connection.dial

    async def counted(*args):
        dials.append(1)
        return await dial(*args)

    monkeypatch.setattr(nats_connection, "dial", counted)
    monkeypatch.setattr(nats_connection, "_REDIAL_SECONDS", 0)
    monkeypatch.setattr(jetstream, "_RETRY_SECONDS", 0)
    await log.append("a", b"before")
    async with following(log) as follower:
        await follower.reaches(1)
        nats_server.kill()
        await eventually(lambda: len(dials) > 200)  # nats-py's own reconnection stops at 60
        for call in (log.append, log.send):
            with pytest.raises(LogUnreachable) as caught:
                await call("a", b"never sent later")
            assert not isinstance(caught.value, OutcomeUnknown)
        await asyncio.to_thread(nats_server.start)
        await append_patiently(log, "a", b"after")
        assert [entry.body for entry in await follower.reaches(2)] == [b"before", b"after"]


async def test_a_time_out_means_unknown(nats_server, opened, monkeypatch):
    log = await opened(nats_server.url)
    monkeypatch.setattr(jetstream, "_APPEND_SECONDS", 0.1)
    nats_server.freeze()
    with pytest.raises(OutcomeUnknown):
        await log.append("a", b"late")
    nats_server.thaw()
    assert (await eventually(lambda: log.read(0, 1)))[0].body == b"late"


@pytest.mark.heavy
async def test_a_frozen_server_is_noticed_and_rejoined(nats_server, opened):
    log = await opened(nats_server.url)
    async with following(log) as follower:
        await follower.reaches(await log.append("a", b"before"))
        wire = log.connection.current
        nats_server.freeze()
        await eventually(lambda: wire.closed)
        with pytest.raises(LogUnreachable):
            await log.last_position()
        nats_server.thaw()
        last = await append_patiently(log, "a", b"after")
        assert await follower.reaches(last) == await read_all(log)


FOLLOWER = """
import asyncio, sys
from roomlog.bus import open_log

async def main():
    async for batch in (await open_log(*sys.argv[1:])).follow(None):
        print(*(entry.position for entry in batch), sep="\\n", flush=True)

asyncio.run(main())
"""


async def test_a_client_paused_until_the_server_drops_it_catches_up(tmp_path, opened):
    with NatsServer(tmp_path, config='ping_interval: "300ms"\nping_max: 1') as server:
        log = await opened(server.url)
        await append_patiently(log, "a", b"")
        with python_process(FOLLOWER, server.url, log.room) as process:
            assert await asyncio.to_thread(process.stdout.readline) == "1\n"
            freeze(process.pid)

            async def dropped():
                await append_patiently(log, "a", b"")
                names = await log.connection.api(f"CONSUMER.LIST.{log.stream.name}")
                return not any(consumer["num_waiting"] for consumer in names["consumers"])

            await eventually(dropped, interval=0.1)
            last = await append_patiently(log, "a", b"")
            thaw(process.pid)
            for position in range(2, last + 1):
                assert await asyncio.to_thread(process.stdout.readline) == f"{position}\n"


@pytest.mark.parametrize("rewritten", [0, 5])
async def test_a_rolled_back_store_stops_followers(nats_server, opened, tmp_path, rewritten):
    log = await opened(nats_server.url)
    await fill(log, 2)
    nats_server.stop()
    shutil.copytree(nats_server.store, tmp_path / "backup")
    nats_server.start()
    last = await append_patiently(log, "a", b"lost")
    batches = log.follow((await log.read(last - 2, 1))[0])
    assert (await anext(batches))[-1].body == b"lost"
    nats_server.stop()
    shutil.rmtree(nats_server.store)
    shutil.copytree(tmp_path / "backup", nats_server.store)
    nats_server.start()
    await fill(await opened(nats_server.url), rewritten)
    with pytest.raises(HistoryChanged, match="rolled back"):
        await anext(batches)


def test_a_port_in_use_is_reported(nats_server, tmp_path):
    with pytest.raises(LogUnreachable, match="address already in use"):
        NatsServer(tmp_path / "second", nats_server.port).start()


def test_a_missing_program_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOMLOG_NATS_SERVER", str(tmp_path / "absent"))
    with pytest.raises(LogUnreachable, match="not installed"):
        NatsServer(tmp_path)


async def test_headers_count_towards_the_size_limit(log):
    wire = log.connection.current
    with pytest.raises(ValueError, match="max_payload"):
        wire.publish(b"nowhere", b"x" * wire.max_payload, head=b"NATS/1.0\r\n\r\n")
    assert await log.append("a", b"") == 1
    assert log.connection.current is wire


async def test_send_hides_a_refusal_that_append_reports(log):
    await log.stream.call("UPDATE", log.stream.config() | {"max_msgs": 1})
    await log.append("a", b"kept")
    await log.send("a", b"lost without a word")
    with pytest.raises(LogUnreachable, match="maximum messages"):
        await log.append("a", b"refused")
    assert [entry.body for entry in await read_all(log)] == [b"kept"]


async def test_a_changed_setting_is_not_a_new_stream(log):
    await fill(log, 2)
    last_seen = (await read_all(log))[-1]
    await log.stream.call("UPDATE", log.stream.config() | {"max_consumers": -1, "discard": "old"})
    async with following(log, last_seen) as follower:
        assert len(await follower.reaches(await log.append("a", b""))) == 1


async def test_a_creator_with_other_settings_takes_the_stream_as_it_is(log):
    await log.append("a", b"")
    info = await log.stream.create(log.stream.config() | {"max_msgs": 5})
    assert (info["config"]["max_msgs"], info["state"]["last_seq"]) == (-1, 1)


async def test_a_servers_reply_can_land_in_a_room_under_any_name(log):
    """Why `from` proves nothing among those with direct access (docs/how-to/production.md)."""
    log.connection.current.publish(b"$JS.API.INFO", b"", f"roomlog.{log.room}.boss".encode())
    async with following(log) as follower:
        [entry] = await follower.reaches(1)
    assert (entry.sender, b"account_info_response" in entry.body) == ("boss", True)


@pytest.mark.heavy
async def test_more_rooms_than_one_page_of_names(nats_server, opened):
    connection = (await opened(nats_server.url, "r0")).connection
    for number in range(1, 1030):
        stream = RoomStream(connection, f"r{number}")
        await stream.call("CREATE", stream.config() | {"storage": "memory"})
    assert await admin.list_rooms(nats_server.url) == sorted(f"r{n}" for n in range(1030))


async def test_reading_goes_on_while_no_consumer_can_be_made(log):
    """As in a cluster that has a leader for the stream, and none yet for itself."""
    await log.stream.call("DELETE")
    await log.stream.create(log.stream.config() | {"max_consumers": 1})
    squatter = {"stream_name": log.stream.name, "config": {"durable_name": "x"}}
    await log.connection.api(f"CONSUMER.DURABLE.CREATE.{log.stream.name}.x", squatter)
    async with following(log) as follower:
        for _ in range(2):
            entries = await follower.reaches(max(await fill(log, 30)))
    assert [entry.position for entry in entries] == list(range(1, 61))
    assert entries == await read_all(log)


async def test_a_burst_to_a_silent_server_fails_at_once(nats_server, opened, monkeypatch):
    log = await opened(nats_server.url)
    with monkeypatch.context() as patch:
        patch.setattr(jetstream, "_APPEND_SECONDS", 0.1)
        nats_server.freeze()
        burst = (log.append("a", b"%d" % n) for n in range(300))
        errors = await asyncio.gather(*burst, return_exceptions=True)
    assert [type(error) for error in errors] == [OutcomeUnknown] * 128 + [LogUnreachable] * 172
    nats_server.thaw()
    assert await log.append("a", b"next") == 129


@pytest.mark.heavy
async def test_a_burst_on_a_slow_disk_is_stored_whole_and_in_order(tmp_path, opened):
    server, slowed = NatsServer(tmp_path), tmp_path / "slowed"
    # 1,500 writes of 4 ms each take longer than an append may wait for its answer.
    slowed.write_text(
        "#!/bin/sh\nexec strace -D -f -qq --seccomp-bpf -o /dev/null -e trace=pwrite64 "
        f'-e inject=pwrite64:delay_enter=4000 "{server.program}" "$@"\n'
    )
    slowed.chmod(0o755)
    server.program = str(slowed)
    with server:
        assert await fill(await opened(server.url), 1500) == list(range(1, 1501))
