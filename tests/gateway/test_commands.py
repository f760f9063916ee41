import json
import os
import signal
import socket
import subprocess

import pytest

from roomlog.cli.main import main
from support.gateway import gateway_process


@pytest.fixture
def roomlog(sqlite_url, capsys, monkeypatch):
    monkeypatch.setenv("ROOMLOG_URL", sqlite_url)

    def roomlog(*args):
        try:
            code = main(list(args))
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return roomlog


DOCUMENTED_CALLS = r"""
curl "$URL/v1/rooms/docs_7/messages" -H "Authorization: Bearer $TOKEN" -H "Content-Type: application/json" \
  -d '{"type":"task.claim","task_id":"t-7QX2","lease_seconds":120,"idempotency_key":"indexer-3-wants-t-7QX2"}'
echo
curl "$URL/v1/rooms/docs_7/messages?after=msg_2a&limit=100" -H "Authorization: Bearer $TOKEN"
"""  # noqa: E501


@pytest.mark.heavy
def test_the_two_curl_calls(roomlog, sqlite_url):
    with gateway_process(sqlite_url) as gateway:
        env = {"URL": gateway.url, "TOKEN": roomlog("auth", "issue", "indexer-3")[1].strip()}

        def run():
            done = subprocess.run(
                ["sh", "-c", DOCUMENTED_CALLS],
                env=os.environ | env | {"no_proxy": "127.0.0.1"},
                capture_output=True,
                check=True,
            )
            return map(json.loads, done.stdout.splitlines())

        verdict, page = run()
        assert (verdict["code"], page["messages"]) == ("unknown_task", [])
        announce = {"type": "task.announce", "task_id": "t-7QX2", "payload": 7, "ack": "auto"}
        for _ in range(0x2A - 1):
            assert roomlog("post", "--room", "docs_7", json.dumps(announce))[0] == 0
        verdict, page = run()
    assert (verdict["payload"], verdict["lease_seconds"]) == (7, 120) and verdict["token"]
    assert (page["messages"][-1]["from"], page["messages"][-1]["verdict"]) == ("indexer-3", verdict)


def test_issue_list_and_revoke(roomlog):
    assert roomlog("auth", "list", "--json")[:2] == (0, "[]\n")
    code, token, _ = roomlog("auth", "issue", "a")
    assert code == 0 and len(token.splitlines()) == 1
    options = ["--role", "observer", "--room", "docs", "--room", "ci-*", "--seconds", "600"]
    second = json.loads(roomlog("auth", "issue", "a", *options, "--json")[1])
    assert (second["role"], second["rooms"]) == ("observer", ["docs", "ci-*"]) and second["expires"]
    roomlog("auth", "issue", "b")

    def states():
        return [row["state"] for row in json.loads(roomlog("auth", "list", "--json")[1])]

    assert roomlog("auth", "revoke", second["id"])[0] == 0
    assert states() == ["active", "revoked", "active"]
    assert roomlog("auth", "revoke", "a")[0] == 0
    assert states() == ["revoked", "revoked", "active"]
    table = roomlog("auth", "list")[1]
    assert table.split()[:7] == ["ID", "AGENT", "ROLE", "ROOMS", "STATE", "ISSUED", "EXPIRES"]
    assert "docs,ci-*" in table and token.strip() not in table
    for unknown in ("c", token.strip()[:-1]):
        code, _, error = roomlog("auth", "revoke", unknown)
        assert code == 2 and "no credential has" in error and "rl_" not in error


def test_a_credential_is_for_the_room_in_the_environment(roomlog, monkeypatch):
    assert json.loads(roomlog("auth", "issue", "a", "--json")[1])["rooms"] == ["*"]
    monkeypatch.setenv("ROOMLOG_ROOM", "docs")
    assert json.loads(roomlog("auth", "issue", "a", "--json")[1])["rooms"] == ["docs"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("auth", "issue,list,revoke"),
        ("auth issue a.b", "not an agent name"),
        ("auth issue gateway", "the gateway's own"),
        ("auth issue a --room Docs", "not a room name"),
        ("auth issue a --room *x", "not a room name"),
        ("auth issue a --role admin", "observer"),
        ("auth issue a --seconds nan", "more than 0 seconds"),
        ("auth issue a --url ws://127.0.0.1:1", "sqlite: or nats:"),
        ("auth revoke a", "no credential"),
        ("serve --port 70000", "--port: '70000' should be less than"),
        ("serve --rate fast", "--rate: 'fast' should be a valid number"),
        ("serve --allow-origin app.test", "--allow-origin: 'app.test' is not an origin"),
        ("serve --allow-host a:80", "give no port"),
        ("serve --tls-cert /no/such.pem", "--tls-cert"),
        ("serve --url memory://", "sqlite: or nats:"),
    ],
)
def test_bad_input_gets_one_line_and_creates_nothing(roomlog, tmp_path, args, words):
    code, output, error = roomlog(*args.split())
    assert (code, output, len(error.splitlines())) == (2, "", 1)
    assert words in error
    assert list(tmp_path.iterdir()) == []


def test_a_refusal_by_role_exits_3(roomlog, sqlite_url, monkeypatch):
    roomlog("post", '{"type":"task.announce","task_id":"t"}', "--as", "boss")
    with gateway_process(sqlite_url) as gateway:
        through = ["--url", gateway.url.replace("http", "ws"), "--as", "a"]
        for options, command in (
            ([], ["cancel", "t"]),
            (["--role", "observer"], ["post", '{"type":"note"}']),
            (["--room", "other"], ["status"]),
        ):
            monkeypatch.setenv("ROOMLOG_TOKEN", roomlog("auth", "issue", "a", *options)[1])
            code, output, error = roomlog(*command, *through)
            assert (code, output, len(error.splitlines())) == (3, "", 1) and "credential" in error


def test_a_port_in_use(roomlog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = roomlog("serve", "--port", str(taken.getsockname()[1]))
    assert code == 1 and "cannot listen on 127.0.0.1" in error


def test_it_listens_on_loopback_and_stops_quietly(sqlite_url):
    with gateway_process(sqlite_url, stderr=subprocess.PIPE) as gateway:
        assert gateway.url.startswith("http://127.0.0.1:")
        gateway.process.send_signal(signal.SIGTERM)
        assert gateway.process.communicate() == ("", "")
        assert gateway.process.returncode == 0
