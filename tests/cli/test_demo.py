import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from roomlog.cli.demo import job
from support.shell import alive, await_death, finish

ROOT = Path(__file__).resolve().parents[2]


def actors(demo):
    listing = subprocess.check_output(["ps", "-Ao", "pid=,ppid="], text=True)
    rows = [tuple(map(int, line.split())) for line in listing.splitlines()]
    return [pid for pid, parent in rows if parent == demo.pid]


def start_until(cli, tmp_path, words):
    demo = cli.start("demo", env=os.environ | {"TMPDIR": str(tmp_path)})
    assert any(words in line for line in demo.stdout)
    pids = actors(demo)
    assert len(pids) >= 5
    return demo, pids


def test_the_demo_tells_its_story_and_leaves_nothing(cli, tmp_path):
    demo, pids = start_until(cli, tmp_path, "have joined")
    story = demo.stdout.read()
    assert vars(finish(demo)) == {"code": 0, "out": "", "err": ""}
    beats = ["refused, taken", "kill -KILL", "takes over leases.py and skips checksum"]
    beats += ["kill -STOP", "kill -CONT", "refused, stale_epoch", "releases without"]
    beats += ["refused, dropped", "commits the decision: yes", "The demo passed"]
    assert re.search(".*".join(beats), story, re.DOTALL), story
    assert "acks the first claim" in story and "\x1b" not in story
    assert not any(map(alive, pids)) and list(tmp_path.iterdir()) == []


@pytest.mark.heavy
def test_on_nats_a_wrong_result_fails_its_check_alone(cli, nats_url, room_name, monkeypatch):
    index = job.whole_index
    monkeypatch.setattr(job, "whole_index", lambda home: index(home) | {job.SLOW_FILE: None})
    ran = cli("demo", "--json", "--url", nats_url, "--room", room_name)
    assert (ran.code, ran.json["ok"]) == (1, False)
    assert [check["ok"] for check in ran.json["checks"]] == [False] + [True] * 7
    assert not any(map(alive, ran.json["pids"].values()))
    cli.ok("audit", "--url", nats_url)
    cli("demo", "--json", "--url", nats_url, "--room", room_name).complains(2, "in use")


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.heavy)]
)
def test_an_interrupted_demo_clears_up(cli, tmp_path, number):
    demo, pids = start_until(cli, tmp_path, "have joined")
    os.killpg(demo.pid, number)
    ran = finish(demo)
    assert (ran.code, ran.err) == (128 + number, "")
    assert not any(map(alive, pids)) and list(tmp_path.iterdir()) == []


@pytest.mark.heavy
def test_a_killed_demo_takes_even_its_frozen_process_along(cli, tmp_path):
    demo, pids = start_until(cli, tmp_path, "is frozen")
    demo.kill()
    await_death(*pids)


@pytest.mark.heavy
def test_a_process_that_dies_unbidden_fails_the_demo(cli, tmp_path):
    demo, pids = start_until(cli, tmp_path, "have joined")
    os.kill(pids[0], signal.SIGKILL)
    finish(demo).complains(1, "ended by itself")
    assert not any(map(alive, pids))


@pytest.mark.heavy
@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_passes_when_installed_elsewhere(cli, tmp_path, nats_url, source):
    def run(*words, cwd=tmp_path):
        return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout

    copy, python = tmp_path / "source", tmp_path / "venv/bin/python"
    for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", "-q", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-qmt", cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", target)
    shutil.rmtree(copy)

    roomlog = python.with_name("roomlog")
    where = ["--url", nats_url] if source == "git" else []
    assert cli.run("demo", "--json", *where, program=roomlog).json["ok"] is True
    assert cli.run("lock", "a", "--", "echo", "held", program=roomlog).out == "held\n"
    for bare in ("agents", "bus", "protocol", "cli"):
        assert "ModuleNotFoundError" in cli.run("-c", f"import {bare}", program=python).err
