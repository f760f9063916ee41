"""`roomlog conformance --agent` with real processes. Only the heavy tests depend on pace."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from roomlog.conformance.agent.cases import CHECKS
from roomlog.conformance.agent.check import choose
from support import plain_agent

REFERENCE = shlex.join([sys.executable, "-m", "roomlog.simulator.conduct_agent"])
PLAIN = shlex.join([sys.executable, plain_agent.__file__])


def kit(agent, *flags, env=None):
    command = [sys.executable, "-m", "roomlog.cli", "conformance", "--agent", agent, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=env)


def python(program):
    return shlex.join([sys.executable, "-c", program])


def test_the_reference_agent_passes():
    done = kit(REFERENCE, "--only", "A6", "--only", "A7", "--json")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert json.loads(done.stdout)["passed"] == 3


def test_a_rude_agent_fails_by_the_name_of_its_rule(tmp_path):
    done = kit(f"{PLAIN} obeys-zombies", "--only", "stale epoch", "--junit", tmp_path / "out.xml")
    assert done.returncode == 1
    assert "FAILED worker: ignores a stale epoch [A4]" in done.stdout
    assert "Refused messages" in done.stdout
    failure = ElementTree.parse(tmp_path / "out.xml").find(".//failure")
    assert failure.get("message").startswith("A4: it obeyed")


def test_an_agent_inherits_no_gateway_and_its_crash_is_shown_with_stderr_made_harmless():
    program = r"import os, sys; sys.exit(os.getenv('ROOMLOG_GATEWAY', 'no model key \x1b[2J'))"
    done = kit(python(program), "--jobs", "1", env=os.environ | {"ROOMLOG_GATEWAY": "a real one"})
    assert (done.returncode, done.stderr) == (1, "")
    assert "before it was told to stop" in done.stdout
    assert r"no model key \x1b[2J" in done.stdout.partition("stderr")[2]
    assert "\x1b" not in done.stdout


def test_a_flooding_agent_and_its_child_are_killed(tmp_path):
    program = (
        "import pathlib, subprocess\n"
        "child = subprocess.Popen(['sleep', '600'])\n"
        f"pathlib.Path({str(tmp_path / 'pid')!r}).write_text(str(child.pid))\n"
        "while True: print('x' * 9999)"
    )
    done = kit(python(program), "--only", "A6")
    assert (done.returncode, done.stderr) == (1, "")
    assert "outside the contract" in done.stdout
    state = ["ps", "-o", "stat=", "-p", Path(tmp_path / "pid").read_text()]
    assert subprocess.run(state, capture_output=True, text=True).stdout.strip()[:1] in ("", "Z")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./no-such-agent"], "cannot run ./no-such-agent"),
        ([""], "the command is empty"),
        ([PLAIN, "--only", "T4"], "no check has"),
        ([PLAIN, "--lease-seconds", "0"], "--lease-seconds"),
    ],
)
def test_wrong_usage_gets_a_line_and_exit_code_2(arguments, words):
    done = kit(*arguments)
    assert done.returncode == 2
    assert words in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.heavy
def test_a_good_agent_passes_the_basic_set_in_real_time():
    done = kit(PLAIN, "--lease-seconds", "6", "--jobs", "22")
    assert done.returncode == 0, done.stdout
    assert f"{len(choose(CHECKS))} passed" in done.stdout
