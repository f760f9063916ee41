"""Limits, restarts and layouts that NATS deployments have, each on real servers."""

import asyncio
import base64
import json
import os
import re
import signal
import subprocess
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import nkeys
import pytest

from roomlog.bus import LogBroken, LogUnreachable, open_log
from roomlog.bus.devtools.local_nats import find_nats_server, free_ports, server_version
from roomlog.bus.errors import StoreFull
from roomlog.bus.jetstream import leader_watch
from roomlog.bus.jetstream import log as jetstream
from roomlog.bus.jetstream.client import connection as nats_connection
from roomlog.bus.jetstream.client.connection import NatsConnection
from roomlog.bus.jetstream.consumer import Consumer
from roomlog.bus.jetstream.options import parse_nats_url
from roomlog.bus.jetstream.stream import APPENDS_AT_ONCE, RoomStream
from roomlog.bus.maintenance import admin
from roomlog.bus.maintenance.doctor import examine
from support.logs import append_patiently, fill, following, read_all
from support.nats import Key, NatsServer
from support.storage import post_ticks, roomlog
from support.waiting import eventually, eventually_sync


def needs(*version):
    if server_version(find_nats_server()) < version:
        pytest.skip(f"needs nats-server {'.'.join(map(str, version))}")


def account(settings="jetstream: enabled", permissions="{}"):
    user = f"{{user: u, password: p, permissions: {permissions}}}"
    return f"accounts {{ A {{ {settings}, users: [{user}] }} }}\n"


def jetstream_block(folder, settings):
    """It takes the place of the block that `NatsServer` writes."""
    return f'jetstream {{ store_dir: "{folder}/store", {settings} }}\n'


def login(server):
    return f"{server.url}?user=u&password=p"


async def faults(url, room=None, **options):
    return [
        f"{each.level} {each.check}: {each.detail}; {each.mend}"
        async for each in examine(url, room, **options)
        if each.level != "ok" and each.check != "version" and "before 2.10" not in each.detail
    ]


async def streams(url):
    async with NatsConnection(url) as connection:
        return (await connection.api("STREAM.NAMES"))["streams"] or []


async def reload(server, old, new):
    settings, done = (
        server.folder / "server.conf",
        server.output.read_text().count("Reloaded server"),
    )
    settings.write_text(settings.read_text().replace(old, new))
    server.process.send_signal(signal.SIGHUP)
    await eventually(lambda: server.output.read_text().count("Reloaded server") > done)


@pytest.fixture
def consumers(monkeypatch):
    """The name of each consumer that is asked for."""
    names, create = [], Consumer._create

    async def counted(cursor):
        names.append(cursor._name)
        await create(cursor)

    monkeypatch.setattr(Consumer, "_create", counted)
    # On a busy machine a slow server would otherwise cost a consumer too.
    monkeypatch.setattr("roomlog.bus.jetstream.consumer._SILENCE_SECONDS", 90)
    return names


async def does_everything(url):
    async with await open_log(url, "room") as log:
        async with following(log) as follower:
            await fill(log, 30)
            entries = await follower.reaches(30)
        assert await read_all(log) == entries
        await log.save_snapshot(30, b"state")
        assert await log.load_snapshot() == b"state"
        await admin.trim(log, 10)
        assert await admin.first_position(log) == 10
    await admin.import_entries(url, "copy", entries)
    assert await admin.list_rooms(url) == ["copy", "room"]
    for room in ("copy", "room"):
        await admin.delete_room(url, room)
    assert await faults(url) == []
    assert await streams(url) == []


async def test_following_30_000_entries_rebuilds_no_consumer(tmp_path, opened, consumers):
    with NatsServer(tmp_path) as server:
        log = await opened(server.url)
        await log.stream.call("DELETE")  # in memory, to spare 30,000 syncs
        await log.stream.create(log.stream.config() | {"storage": "memory"})

        async def add_15_000():
            for count in range(1, 15_001):
                await (log.send if count % 1000 else log.append)("a", b"")

        await add_15_000()
        async with following(log) as follower:  # half from the past, half as they come
            await add_15_000()
            entries = await follower.reaches(30_000)
    assert [entry.position for entry in entries] == list(range(1, 30_001))
    assert len(consumers) == 1


async def test_pulls_keep_within_max_request_batch(tmp_path, opened, consumers, caplog):
    config = jetstream_block(tmp_path, "limits { max_request_batch: 25 }")
    with NatsServer(tmp_path, config=config) as server:
        log = await opened(server.url)
        await fill(log, 200)
        async with following(log) as follower:
            assert await follower.reaches(200) == await read_all(log)
    assert (len(consumers), caplog.messages) == (2, [])  # the follower's and the read's


async def test_a_stream_that_limits_idle_consumers(nats_url, opened, consumers, caplog):
    needs(2, 10)
    log = await opened(nats_url)
    limits = {"consumer_limits": {"inactive_threshold": 20 * 10**9}}
    await log.stream.call("UPDATE", log.stream.config() | limits)
    async with following(log) as follower:
        await follower.reaches(max(await fill(log, 30)))
    assert (len(consumers), caplog.messages) == (1, [])


async def test_an_entry_larger_than_a_pull_is_delivered(nats_url, opened, monkeypatch):
    monkeypatch.setattr("roomlog.bus.contract.BATCH_BYTES", 1000)
    log = await opened(nats_url)
    async with following(log) as follower:
        [entry] = await follower.reaches(await log.append("a", b"x" * 50_000))
    assert len(entry.body) == 50_000


async def test_a_refused_consumer_is_reported_once_and_asked_for_again(
    tmp_path, opened, caplog, monkeypatch
):
    monkeypatch.setattr(jetstream, "_REFUSED_SECONDS", 0.2)
    with NatsServer(tmp_path, config=account("jetstream { max_consumers: 1 }")) as server:
        log = await opened(login(server))
        with await Consumer.open(log.stream, 1):
            async with following(log) as follower:
                assert await follower.reaches(max(await fill(log, 100))) == await read_all(log)
                [warning] = caplog.messages
                [fault] = await faults(login(server), log.room)
        assert "would have to poll" in fault and "maximum consumers" in fault
        assert "without a consumer" in warning and "maximum consumers" in warning

        async def pulling():
            listed = await log.connection.api(f"CONSUMER.LIST.{log.stream.name}")
            return any(each["delivered"]["consumer_seq"] for each in listed["consumers"])

        with await Consumer.open(log.stream, 1) as squatter:
            async with following(log) as follower:
                await follower.reaches(100)
                squatter.close()
                await eventually(pulling)
                entries = await follower.reaches(await log.append("a", b""))
        assert entries == await read_all(log)


async def test_a_refused_pull_is_reported(nats_url, opened, consumers, caplog):
    log = await opened(nats_url)
    async with following(log) as follower:
        await follower.reaches(await log.append("a", b""))
        [made] = (await log.connection.api(f"CONSUMER.LIST.{log.stream.name}"))["consumers"]
        changed = {"stream_name": log.stream.name, "config": made["config"] | {"max_batch": 5}}
        await log.connection.api(f"CONSUMER.CREATE.{log.stream.name}.{made['name']}", changed)
        assert len(await follower.reaches(max(await fill(log, 510)))) == 511
        await eventually(lambda: caplog.messages)  # two overlapping pulls can bring all 510 first
    [warning] = caplog.messages
    assert "MaxRequestBatch of 5" in warning


async def test_too_many_subscriptions_cost_no_connection(tmp_path, opened, caplog):
    with NatsServer(tmp_path, config="max_subscriptions: 1") as server:
        log = await opened(server.url)
        wire = log.connection.current
        async with following(log) as follower:
            await follower.reaches(max(await fill(log, 30)))
        assert not wire.closed
    [warning] = caplog.messages
    assert "too many subscriptions" in warning


async def test_too_many_connections_are_named(tmp_path, opened):
    config = account("jetstream: enabled, limits { max_connections: 1 }")
    with NatsServer(tmp_path, config=config) as server:
        await opened(login(server))
        with pytest.raises(LogUnreachable, match="maximum account active connections"):
            await opened(login(server))


async def test_an_accounts_max_payload_is_known_before_the_first_append(tmp_path, opened):
    config = account("jetstream: enabled, limits { max_payload: 4096 }")
    with NatsServer(tmp_path, config=config) as server:
        log = await opened(login(server))
        for _ in range(10):
            log.connection.current.drop("to dial again")
            with pytest.raises(ValueError, match="max_payload 4096"):
                await log.append("a", b"x" * 4097)
        wire = log.connection.current
        await log.save_snapshot(await log.append("a", b"x" * 4096), state := os.urandom(20_000))
        assert await log.load_snapshot() == state
        assert not wire.closed
        assert "only 4,096 bytes" in (await faults(login(server)))[0]


async def test_refused_credentials_are_an_outage_until_it_lasts(tmp_path, opened, monkeypatch):
    with NatsServer(tmp_path, config=account()) as server:
        log = await opened(login(server))

        async def refused():
            with pytest.raises(LogUnreachable) as caught:
                await log.append("a", b"")
            return "refused the credentials" in str(caught.value)

        async with following(log) as follower:
            await reload(server, "password: p", "password: other")
            await eventually(refused)
            await reload(server, "password: other", "password: p")
            await follower.reaches(await append_patiently(log, "a", b""))
            monkeypatch.setattr(nats_connection, "_REFUSAL_SECONDS", 0.5)
            await reload(server, "password: p", "password: other")
            with pytest.raises(LogBroken, match="refused the credentials"):
                await follower.fails()


async def test_an_auth_callout_that_restarts_ends_no_follower(tmp_path, opened, caplog):
    needs(2, 10)
    issuer = Key(nkeys.PREFIX_BYTE_ACCOUNT)
    config = f"""accounts {{ AUTH {{ users: [{{user: auth, password: p}}] }}, A {{ jetstream: enabled }} }}
        authorization {{ auth_callout {{ issuer: {issuer.public}, account: AUTH, auth_users: [auth] }} }}"""  # noqa: E501
    with NatsServer(tmp_path, config=config) as server:
        async with NatsConnection(f"{server.url}?user=auth&password=p") as service:
            wire = await service.wire()

            def admit(_subject, reply, _headers, body):
                asked = json.loads(base64.urlsafe_b64decode(body.split(b".")[1] + b"=="))["nats"]
                user = SimpleNamespace(public=asked["user_nkey"])
                jwt = issuer.vouch_for(user, "user", "A", subs=-1, data=-1, payload=-1)
                audience = asked["server_id"]["id"]
                answer = issuer.vouch_for(user, "authorization_response", audience, jwt=jwt)
                wire.publish(reply, answer.encode())

            serving = wire.subscribe(b"$SYS.REQ.USER.AUTH", admit)
            await wire.flush()
            log = await opened(login(server))
            async with following(log) as follower:
                wire.unsubscribe(serving)
                await wire.flush()
                log.connection.current.drop("to dial again")
                await eventually(lambda: "refused the credentials" in caplog.text)
                wire.subscribe(b"$SYS.REQ.USER.AUTH", admit)
                await follower.reaches(await append_patiently(log, "a", b""))


LAME_DUCK = 'lame_duck_grace_period: "290s"\nlame_duck_duration: "300s"\n'


async def test_a_lone_server_in_lame_duck_mode_is_an_outage(tmp_path, opened):
    with NatsServer(tmp_path, config=LAME_DUCK) as server:
        log = await opened(server.url)
        async with following(log) as follower:
            await follower.reaches(await log.append("a", b""))
            server.process.send_signal(signal.SIGUSR2)
            await eventually(lambda: log.connection.current.lame_duck)
            with suppress(LogUnreachable):  # never `LogBroken`; 2.9 even goes on answering
                await log.stream.info(seconds=0)
            await asyncio.to_thread(server.restart)
            await follower.reaches(await append_patiently(log, "a", b""))


@contextmanager
def behind_leaves(folder, count=1, config=""):
    """A hub with the domain `hub`, and leaf nodes that each have a domain of their own."""
    [port] = free_ports(1)
    hub = NatsServer(
        folder / "hub", name="hub", config=f'leafnodes {{ listen: "127.0.0.1:{port}" }}'
    )
    remote = f'{LAME_DUCK}leafnodes {{ remotes: [{{url: "nats://127.0.0.1:{port}"}}] }}'
    leaves = [NatsServer(folder / f"leaf{n}", name=f"leaf{n}", config=remote) for n in range(count)]
    try:
        for server in (hub, *leaves):
            server.config += (
                "\n" + jetstream_block(server.folder, f"domain: {server.name}") + config
            )
            server.start()
        for leaf in leaves:  # it takes clients before its link is up
            eventually_sync(lambda leaf=leaf: leaf.ask("$JS.hub.API.INFO"))
        yield hub, *leaves
    finally:
        for server in (hub, *leaves):
            server.kill()


async def test_a_domain_behind_a_leaf_node(tmp_path, opened):
    with behind_leaves(tmp_path, config="max_payload: 2MB") as (hub, leaf):
        url = f"{leaf.url}?domain=hub"
        await does_everything(url)
        log, direct = await opened(url), await opened(f"{hub.url}?domain=hub", create=False)
        await log.append("a", body := os.urandom(jetstream.contract.MAX_BODY_BYTES))
        assert [entry.body for entry in await read_all(log) + await read_all(direct)] == [body] * 2
        assert await streams(leaf.url) == []
        async with NatsConnection(f"{leaf.url}?domain=typo") as connection:
            with pytest.raises(LogUnreachable, match="domain 'typo' does not answer"):
                await connection.api("INFO", seconds=0)


async def test_a_leaf_node_with_no_jetstream_of_its_own(tmp_path, opened):
    with behind_leaves(tmp_path, config="max_payload: 2MB") as (_, leaf):
        leaf.config += "\njetstream: disabled"
        await asyncio.to_thread(leaf.restart)
        async with NatsConnection(leaf.url) as connection:
            with pytest.raises((LogBroken, LogUnreachable), match=r"\?domain=NAME"):
                await connection.api("INFO", seconds=0)
        await does_everything(f"{leaf.url}?domain=hub")


async def test_no_entry_or_snapshot_is_large_enough_to_close_a_leaf_nodes_link(tmp_path, opened):
    with behind_leaves(tmp_path, config="max_payload: 64KB") as (_, leaf):
        log = await opened(f"{leaf.url}?domain=hub", "r" * 64)
        with pytest.raises(ValueError, match="across a leaf node"):
            await log.append("a", b"x" * 50_000)
        await log.append("a" * 64, body := b"x" * log.connection.current.max_payload)
        await log.save_snapshot(1, body * 3)
        assert (await log.read(0, 1))[0].body == body
        assert await log.load_snapshot() == body * 3
        [fault] = await faults(f"{leaf.url}?domain=hub")
        assert "on both sides" in fault


async def test_a_room_in_two_domains_is_reported(tmp_path, opened):
    with behind_leaves(tmp_path) as (hub, leaf):
        log = await opened(f"{leaf.url}?domain=hub")
        await opened(leaf.url)
        hub.freeze()  # so that the nearer stream answers first
        with pytest.raises(LogBroken, match="domain 'hub' and also in 'leaf0'"):
            await log.append("a", b"")


async def test_clients_leave_a_server_in_lame_duck_mode(tmp_path, opened):
    with behind_leaves(tmp_path, 2) as (hub, *leaves):
        log = await opened(f"{leaves[0].url},{leaves[1].url}?domain=hub")
        wire = log.connection.current
        [leaving] = [leaf for leaf in leaves if leaf.url == wire.server]
        held, answerer = [], (await opened(hub.url)).connection.current
        answerer.subscribe(b"slow", lambda _, reply, *rest: held.append(reply))
        await answerer.flush()
        async with following(log) as follower:
            await follower.reaches(await log.append("a", b"before"))
            under_way = asyncio.create_task(wire.request(b"slow", b"", 60))
            await eventually(lambda: held)
            leaving.process.send_signal(signal.SIGUSR2)
            await eventually(lambda: log.connection.current is not wire)
            answerer.publish(held[0], b"answered")
            assert (await under_way).body == b"answered"
            await eventually(lambda: wire.closed)
            assert len(await follower.reaches(await log.append("a", b"after"))) == 2
        assert leaving.running


async def test_the_rest_of_a_burst_moves_to_the_next_server_in_order(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(jetstream, "_APPEND_SECONDS", 60)
    monkeypatch.setattr(leader_watch, "_OVERDUE_SECONDS", 60)
    with behind_leaves(tmp_path, 2) as (hub, *leaves):
        log = await opened(f"{leaves[0].url},{leaves[1].url}?domain=hub")
        wire = log.connection.current
        [leaving] = [leaf for leaf in leaves if leaf.url == wire.server]
        hub.freeze()
        burst = asyncio.create_task(fill(log, 400))
        leaving.process.send_signal(signal.SIGUSR2)
        await eventually(lambda: log.connection.current is not wire)
        later = asyncio.create_task(log.append("a", b"later"))
        await asyncio.sleep(0)
        hub.thaw()
        unsent = [*await burst, await later][APPENDS_AT_ONCE:]
        assert unsent == sorted(unsent)


@pytest.mark.heavy
async def test_a_cluster_node_in_lame_duck_mode_loses_nothing(nats_cluster, opened):
    needs(2, 10)
    log = await opened(nats_cluster.url)
    wire = log.connection.current
    [leaving] = [server for server in nats_cluster.servers if server.url == wire.server]
    async with following(log) as follower:
        leaving.process.send_signal(signal.SIGUSR2)
        while not wire.closed:
            await append_patiently(log, "a", b"")
        assert (wire.lame_duck, wire.cause) == (True, "the log was closed")
        entries = await follower.reaches(await append_patiently(log, "a", b""))
    assert entries == (await read_all(log))[: len(entries)]


async def test_an_account_that_requires_max_bytes(tmp_path, opened):
    needs(2, 10, 5)
    limits = "jetstream { max_bytes_required: true, disk_max_stream_bytes: 1MB, max_mem: 0 }"
    with NatsServer(tmp_path, config=account(limits)) as server:
        url = login(server)
        with pytest.raises(LogBroken, match=r"as in \?max_bytes=1GB"):
            await opened(url)
        with pytest.raises(LogBroken, match=r"lower \?max_bytes="):
            await opened(f"{url}&max_bytes=2MB")
        [fault] = await faults(url)
        assert fault.startswith("problem trial: a new room cannot be created")
        await does_everything(f"{url}&max_bytes=100KB")

        await opened(f"{url}&max_bytes=100KB")
        log = await opened(url)  # whoever joins needs no option
        with pytest.raises(LogUnreachable, match="maximum bytes"):
            for _ in range(11):
                last = await log.append("a", b"x" * 10_000)
        assert len(await read_all(log)) == last == 10
        with pytest.raises(StoreFull):
            await log.save_snapshot(last, b"x" * 200_000)
        await log.save_snapshot(last, b"state")
        [fault] = await faults(f"{url}&max_bytes=100KB")
        assert fault.startswith("warning storage") and "raise ?max_bytes=" in fault
        await log.stream.call("UPDATE", (await log.stream.info())["config"] | {"discard": "old"})
        assert "drops old entries" in (await faults(url))[0]
        assert await faults(f"{url}&max_bytes=1MB", mend=True) == []
        assert await log.append("a", b"x" * 10_000) == 11


async def test_no_room_gets_max_bytes_on_a_server_that_would_drop_entries(nats_url, opened):
    url = f"{nats_url}?max_bytes=2KB"
    if server_version(find_nats_server()) < (2, 10, 5):
        with pytest.raises(LogBroken, match="would drop the oldest"):
            await opened(url)
        return
    log = await opened(url)
    with pytest.raises(LogUnreachable, match="maximum bytes"):
        for _ in range(100):
            await log.append("a", b"x")
    assert await log.first_position() == 1


async def test_a_room_at_its_max_bytes_can_be_compacted(nats_url, opened, tmp_path):
    needs(2, 10, 5)
    url = f"{nats_url}?max_bytes=20KB"
    log = await opened(url)
    with pytest.raises(LogUnreachable, match="maximum bytes"):
        await post_ticks(log, 1000)
    where = ("--url", url, "--room", log.room)
    await asyncio.to_thread(roomlog, "compact", str(tmp_path / "old.jsonl"), "--keep", "5", *where)
    last = await log.last_position()
    assert await log.append("a", b"x" * 10_000) == last + 1


async def test_tls_first(tmp_path, opened, nats_url, monkeypatch):
    needs(2, 10, 4)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    config = f'tls {{ cert_file: "{cert}", key_file: "{key}", handshake_first: true }}'
    with NatsServer(tmp_path, config=config) as server:
        await does_everything(f"{server.url}?ca={cert}&tls_first=true")
        with pytest.raises(LogBroken, match="not trusted"):
            await opened(f"{server.url}?tls_first=true")
        with pytest.raises((LogBroken, LogUnreachable), match=r"drop \?tls_first"):
            await opened(f"{nats_url}?tls_first=true")
        monkeypatch.setattr(nats_connection, "CONNECT_SECONDS", 0.2)
        with pytest.raises(LogUnreachable, match=r"needs \?tls_first=true"):
            await opened(f"{server.url}?ca={cert}")


async def test_an_inbox_prefix_and_the_documented_permissions(tmp_path, opened):
    permissions = """{
        publish: ["$JS.API.>", "roomlog.>", "roomlog-snapshots.>", "roomlog-base.>", "$O.>"]
        subscribe: ["_INBOX_agents.>", "$JS.EVENT.ADVISORY.API"]
    }"""
    with NatsServer(tmp_path, config=account(permissions=permissions)) as server:
        with pytest.raises(LogBroken, match=r"\?inbox_prefix="):
            await opened(login(server))
        await does_everything(f"{login(server)}&inbox_prefix=_INBOX_agents")


@pytest.mark.parametrize(
    ("denied", "said"),
    [
        ("$JS.API.STREAM.CREATE.*", "problem trial: a new room cannot be created"),
        ("roomlog.>", "problem trial: a new room cannot be appended to"),
        ("$JS.API.STREAM.MSG.GET.*", "problem trial: a new room cannot be read"),
        ("$JS.API.CONSUMER.CREATE.>", "problem trial: a new room cannot be read"),
        pytest.param(
            "$JS.API.CONSUMER.MSG.NEXT.>",
            "problem trial: a new room cannot be read",
            marks=pytest.mark.heavy,
        ),
        ("$JS.API.CONSUMER.DELETE.>", "warning trial: readers cannot delete their consumers"),
        ("roomlog-base.>", "problem trial: a new room cannot keep snapshots"),
        ("$O.>", "problem trial: a new room cannot keep large values"),
        ("$JS.API.STREAM.PURGE.*", "problem trial: a new room cannot be compacted"),
        ("$JS.API.STREAM.DELETE.*", "warning trial: a new room was not tried"),
    ],
)
async def test_doctor_names_a_missing_permission_and_leaves_nothing(tmp_path, denied, said):
    config = account(permissions=f'{{publish: {{deny: "{denied}"}}}}')
    with NatsServer(tmp_path, config=config) as server:
        [fault] = await faults(login(server))
        assert fault.startswith(said) and denied.rstrip("*>") in fault
        assert await streams(login(server)) == []


async def test_doctor_only_warns_a_user_who_is_confined_to_its_room(tmp_path, opened):
    permissions = '{publish: ["$JS.API.>", "roomlog.mine.*"]}'
    with NatsServer(tmp_path, config=account(permissions=permissions)) as server:
        await opened(login(server), "mine")
        [fault] = await faults(login(server), "mine")
        assert fault.startswith("warning trial")


async def test_doctor_removes_what_a_killed_run_left(nats_server):
    async with NatsConnection(nats_server.url) as connection:
        for name in ("_doctor-1000-ab", "_doctor-99999999999-ab"):
            stream = RoomStream(connection, name)
            await stream.create(stream.config())
    assert await admin.list_rooms(nats_server.url) == []
    assert await faults(nats_server.url) == []
    assert await streams(nats_server.url) == ["roomlog__doctor-99999999999-ab"]


@pytest.mark.parametrize(
    "option",
    [
        *("max_bytes=0", "max_bytes=-1", "max_bytes=1.5GB", "max_bytes=9999999999TB"),
        *("domain=a.b", "domain=*", "domain=a%0D%0A", "tls_first=maybe"),
        *("inbox_prefix=a.>", "inbox_prefix=a.", "inbox_prefix=a%20b"),
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"option {option.partition('=')[0]} must"):
        parse_nats_url(f"nats://127.0.0.1:1?{option}")


def test_nats_py_is_capped_at_the_minor_that_is_tested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [wanted] = [each for each in project["dependencies"] if each.startswith("nats-py")]
    pins = (Path(__file__).parents[2] / "requirements-dev.txt").read_text()
    major, minor = re.search(r"nats-py==(\d+)\.(\d+)", pins).groups()
    assert wanted.endswith(f",<{major}.{int(minor) + 1}")


def test_sizes():
    for text, size in {"4096": 4096, "2kb": 2048, "3MiB": 3 << 20, "1GB": 1 << 30}.items():
        assert parse_nats_url(f"nats://127.0.0.1:1?max_bytes={text}").max_bytes == size
