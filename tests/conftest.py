"""Fixtures for every topic."""

import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from support.nats import NatsCluster, NatsServer, UnsyncedNatsServer
from support.postgres import PostgresServer
from support.released import install


def pytest_configure():
    # A developer's own settings must not send tests to a real room.
    for name in list(os.environ):
        if name.startswith("ROOMLOG_") and name != "ROOMLOG_NATS_SERVER":
            del os.environ[name]
    # With no bytecode cache, each process that a test starts compiles roomlog anew: 0.3 s or more.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # A shell's `&` and `nohup` ignore these, and the processes under test would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_itemcollected(item):
    # `-k nats` and `-k "not cluster"` then go by a test's fixtures too.
    item.extra_keyword_matches.update(item.fixturenames)


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    """A server that the session's tests share: use `room_name`, and do not disturb it."""
    with UnsyncedNatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server.url
        assert server.running, f"it ended with {server.process.returncode}: see {server.output}"


@pytest.fixture
def nats_server(tmp_path):
    """A running server that this test may kill, freeze and restart."""
    with NatsServer(tmp_path / "nats") as server:
        yield server


@pytest.fixture
def nats_cluster(tmp_path):
    """Three running nodes; the cluster's `url` asks for three replicas."""
    cluster = NatsCluster(tmp_path / "cluster").start()
    yield cluster
    cluster.kill()


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def postgres_dsn(postgres_server):
    """An empty schema on a real server. Mark the test `heavy`."""
    return postgres_server.new_schema()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite://{tmp_path / 'rooms.db'}"


@pytest.fixture
def memory_url():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture(params=["sqlite", "nats"])
def log_url(request):
    """Each log that separate processes can share."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def low_value_limit(monkeypatch):
    """A value is too large past 512 KiB, which spares a test 64 MiB."""
    monkeypatch.setattr("roomlog.bus.values.MAX_VALUE_BYTES", 524_288)


@pytest.fixture
def room_name():
    return f"room-{uuid.uuid4().hex[:12]}"


@pytest.fixture(scope="session")
def released():
    """The released commit, installed: see support/released.py."""
    return install()


@pytest.fixture(scope="session")
def node_project(tmp_path_factory):
    """A folder outside the checkout, with the TypeScript client installed from `npm pack`."""
    folder = tmp_path_factory.mktemp("node")
    (folder / "package.json").write_text('{"type": "module"}')
    client = Path(__file__).parents[1] / "clients" / "typescript"
    npm = ["npm", "--offline", "--no-audit", "--no-fund", "--no-update-notifier", "--silent"]
    subprocess.run([*npm, "pack", client], cwd=folder, check=True)
    subprocess.run([*npm, "install", *folder.glob("roomlog-*.tgz")], cwd=folder, check=True)
    return folder


@pytest.fixture
def certificate(tmp_path):
    """The settings for TLS on 127.0.0.1."""
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True
    )
    return {"tls_cert": cert, "tls_key": key}
