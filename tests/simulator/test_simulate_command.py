import json
import os
import shlex
import subprocess
import sys

import pytest

from roomlog.cli.main import main


def simulate(*args, hash_seed="0"):
    command = [sys.executable, "-m", "roomlog.cli", "simulate", *args]
    env = os.environ | {"PYTHONHASHSEED": hash_seed}
    done = subprocess.run(command, capture_output=True, env=env)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_seeds_repeat_byte_for_byte_across_processes(capsys):
    alone = simulate("--seeds", "1..16", "--json", "--jobs", "1", hash_seed="1")
    assert alone == simulate("--seeds", "1..16", "--json", "--jobs", "2", hash_seed="2")
    assert len({json.loads(line)["digest"] for line in alone.splitlines()}) == 16
    assert main(["simulate", "--seed", "16", "--json"]) == 0
    assert capsys.readouterr().out.encode() == alone.splitlines(keepends=True)[-1]


def test_a_failure_prints_commands_that_replay_it(tmp_path, capsys):
    (tmp_path / "fragile.py").write_text(
        "from roomlog.simulator import simulated\n"
        "async def main(room):\n"
        "    assert not simulated().disk, 'a second life \\x1b[2J'\n"
        "    simulated().disk['ran'] = True\n"
    )
    (tmp_path / "my plan.toml").write_text(
        'agents = [{name = "a", run = "fragile:main"}]\n'
        'faults = [{kind = "outage", at = 2, seconds = 1},'
        ' {kind = "crash", agent = "a", at = 5, seconds = 1}]\n'
    )
    assert main(["simulate", str(tmp_path / "my plan.toml"), "--seeds", "4..5"]) == 1
    out = capsys.readouterr().out
    assert "It needs 1 of the 2 faults:\n   2. from 5 s, a is killed" in out
    assert "0 of 2 seeds passed; failed: 4, 5" in out and "\x1b" not in out
    replay = next(line for line in out.splitlines() if line.startswith("Replay that: "))
    assert main(shlex.split(replay)[3:]) == 1
    again = capsys.readouterr().out
    assert "a second life" in again and "the log is down" not in again


def test_an_exported_run_replays(tmp_path, capsys):
    assert main(["simulate", "split-brain", "--json", "--export", str(tmp_path / "log")]) == 0
    entries = json.loads(capsys.readouterr().out)["entries"]
    assert main(["replay", str(tmp_path / "log"), "--json"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == entries


def test_the_naive_comparison(capsys):
    assert main(["simulate", "false-completion", "--naive", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["naive"], report["roomlog"]) == (3, 0)
    assert main(["simulate", "--list"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 12


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--seeds 9..1", "not a range"),
        ("--seed 1 --seeds 1..2", "not allowed with"),
        ("--seed x", "not a whole number"),
        ("--seed 1 --faults 99", "no number 99"),
        ("--seeds 1..2 --timeline", "for one run"),
        ("--agents 1", "from 2 to 26"),
        ("--workloads task", "no workload 'task'"),
        ("split-brian", "did you mean split-brain?"),
        ("split-brain --agents 3", "its own agents"),
        ("missing.toml --naive", "named scenario"),
    ],
)
def test_bad_input_gets_one_line(args, message, capsys):
    try:
        code = main(["simulate", *args.split()])
    except SystemExit as stop:
        code = stop.code
    err = capsys.readouterr().err
    assert code == 2 and message in err and err.count("\n") == 1
