import os

import pytest

from support.shell import BIN, Shell


@pytest.fixture
def cli(sqlite_url, room_name, tmp_path, capsys, monkeypatch):
    """A shell in an empty folder, pointed at a room that does not exist yet."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ROOMLOG_URL", sqlite_url)
    monkeypatch.setenv("ROOMLOG_ROOM", room_name)
    monkeypatch.setenv("ROOMLOG_AGENT", "operator")
    with Shell(capsys, monkeypatch) as shell:
        yield shell


@pytest.fixture
def each_log(log_url, cli, monkeypatch):
    """Runs the test on the embedded log and on NATS."""
    monkeypatch.setenv("ROOMLOG_URL", log_url)
    return log_url
