"""`roomlog conformance` as a user runs it, on real programs."""

import json
import os
import shlex
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import pytest

from roomlog.cli.main import main
from roomlog.conformance.reader.runner import generated_cases, select, vector_cases

ROOMLOG = [sys.executable, "-m", "roomlog.cli"]
REPLAY = shlex.join([*ROOMLOG, "replay", "-", "--json"])
WRONG = shlex.join([sys.executable, str(Path(__file__).with_name("wrong_reader.py"))])
TICKS = "a tick is applied"  # one vector, of two entries
FIRST, SECOND = (f"""echo '{{"id":"msg_{n}","ok":true,"code":"applied"}}'""" for n in (1, 2))
cases_for = cache(vector_cases)
CASES = cases_for(1)


@pytest.fixture(autouse=True)
def load_the_vectors_once(monkeypatch):
    monkeypatch.setattr("roomlog.cli.commands.conformance.vector_cases", cases_for)
    monkeypatch.setattr("roomlog.cli.commands.conformance.PROGRESS_SECONDS", float("inf"))


@pytest.fixture
def run(capfd):
    def run(*args):
        try:
            code = main(["conformance", "--logs", "0", *map(str, args)])
        except SystemExit as stop:
            code = stop.code
        return code, *capfd.readouterr()

    return run


def shell(script):
    return shlex.join(["sh", "-c", script])


def test_this_implementation_passes(run):
    assert run("--logs", 3) == (0, f"PASS roomlog: {len(CASES) + 3} passed\n", "")


def test_protocol_2_is_checked_only_when_asked_for(run):
    code, out, _ = run("--protocol", 2, "--logs", 4, "--json", "--only=waits", "--only=generated")
    report = json.loads(out)
    assert (code, report["protocol"]) == (0, 2)
    assert {result["group"] for result in report["results"]} == {"waits", "generated"}
    assert run("--only", "W1")[0] == 2
    assert json.loads(run("--json", "--only", TICKS)[1])["protocol"] == 1


def test_generated_logs_for_protocol_2_open_on_it_or_are_upgraded():
    *opened, upgraded = generated_cases(range(1, 5), 50, 2)
    assert [json.loads(case.lines[0])["protocol"] for case in opened] == [2, 2, 2]
    assert "upgraded_by" in json.loads(upgraded.lines[24])


def test_a_generated_log_goes_through_every_theme():
    for case in generated_cases(range(1, 4), 1000):
        applied = (line for line, each in zip(case.lines, case.verdicts, strict=True) if each["ok"])
        families = {json.loads(line).get("type", "").partition(".")[0] for line in applied}
        assert families >= {"task", "lease", "record", "coordinator", "decision", "barrier"}


def test_a_long_run_shows_its_progress_on_standard_error(run, monkeypatch):
    monkeypatch.setattr("roomlog.cli.commands.conformance.PROGRESS_SECONDS", 0)
    _, out, err = run("--logs", 2, "--length", 5, "--only", "generated", "--json")
    assert json.loads(out)["passed"] == 2
    assert err.splitlines() == [
        "1/2 logs generated",
        "2/2 logs generated",
        "1/2 checked, 0 not passed: generated",
        "2/2 checked, 0 not passed: generated",
    ]


def test_replay_passes_as_a_program(run):
    only = ["--only", "streams", "--only", "o2", "--only", "524,288", "--only", "generated"]
    code, out, _ = run("--command", REPLAY, "--logs", 1, "--json", *only)
    report = json.loads(out)
    assert (code, report["ok"], report["passed"], report["suspects"]) == (0, True, 13, [])


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_replay_passes_the_checks_on_bytes_and_sizes_as_a_program(run):
    groups = [f"--only={group}" for group in ("encoding", "exports", "limits", "generated")]
    code, out, _ = run("--command", REPLAY, "--logs", 5, *groups)
    assert code == 0, out


def test_a_wrong_program_is_told_its_rule_in_every_format(run, tmp_path):
    args = ["--command", f"{WRONG} late-expiry", "--only", "a message expires", "--only", TICKS]
    code, out, _ = run(*args, "--junit", tmp_path / "out.xml", "--save", tmp_path / "new/kept")
    assert code == 1
    assert "FAILED judging: a message expires at its instant [J4]" in out
    assert 'msg_2: code is "applied", not "expired"' in out
    assert "J4  Expiry: 1 of 1 checks failed" in out
    assert out.endswith("1 passed, 1 failed\n")

    suites = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [suites.get(name) for name in ("tests", "failures", "errors")] == ["2", "1", "0"]
    assert [each.get("message")[:10] for each in suites.iter("failure")] == ["J4: msg_2:"]

    [saved] = (tmp_path / "new/kept").iterdir()
    assert saved.read_bytes() == b"".join(select(CASES, ["a message expires"])[0].lines)

    report = json.loads(run(*args, "--json")[1])
    assert report["suspects"] == [{"rule": "J4", "title": "Expiry", "failed": 1, "checked": 1}]
    assert report["results"][0]["evidence"]["expected"]["code"] == "expired"


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("true", "exited with code 0 after 0 of 2 verdicts"),
        (f"{FIRST}; echo out of cheese >&2; exit 7", "code 7 after 1 of 2 verdicts"),
        ("echo out of cheese >&2; exit 1", "stderr    out of cheese"),
        (f"{FIRST}; {SECOND}; exit 3", "exited with code 3 after 2 of 2"),
        (f"{FIRST}; kill -KILL $$", "died of signal 9"),
        ("echo Starting up", "output line 1 is not a JSON verdict"),
        (f"{FIRST}; {SECOND}; yes", "more than 2 lines for 2 entries"),
        ("cat /dev/zero", "output line 1 is not a JSON verdict"),
        (r"printf '\033[2J\001<\377\n'", r"\x1b[2J\x01<"),
    ],
)
def test_a_broken_program_gets_a_clear_report_and_blames_no_rule(run, tmp_path, script, words):
    code, out, err = run("--command", shell(script), "--only", TICKS, "--junit", tmp_path / "x")
    assert (code, err) == (1, "")
    assert words in out
    assert "Broken rules" not in out
    assert ElementTree.parse(tmp_path / "x").getroot().get("errors") == "1"


def test_a_program_that_reads_nothing_of_a_long_input_is_reported(run):
    assert "after 0 of 4 verdicts" in run("--command", "true", "--only", "524,288")[1]


def test_a_program_that_hangs_is_given_up_on(run):
    args = ["--only", "barriers", "--timeout-seconds", 0.05, "--jobs", 1, "--json"]
    code, out, _ = run("--command", "sleep 600", *args)
    report = json.loads(out)
    assert (code, report["errors"], report["skipped"]) == (1, 3, len(report["results"]) - 3)
    assert "it hung after 0 of 5 verdicts" in report["results"][0]["message"]


def test_a_program_that_waits_for_the_end_of_input_breaks_x4(run):
    buffering = shell(f"cat >/dev/null; {FIRST}; {SECOND}")
    assert run("--command", buffering, "--only", TICKS)[0] == 0
    code, out, _ = run("--command", buffering, "--only", "do not wait", "--timeout-seconds", 0.2)
    assert (code, "[X4]" in out, "flush each" in out) == (1, True, True)


@pytest.mark.parametrize(
    ("script", "words"), [(FIRST, "gave a verdict"), ("true", "exited with 0")]
)
def test_a_program_must_stop_at_another_protocol(run, script, words):
    code, out, _ = run("--command", shell(script), "--only", "protocol that it lacks")
    assert code == 1
    assert f"it must stop at line 1, but {words}" in out


@pytest.fixture
def lifeline(tmp_path):
    """A pipe that reads as ended only when every process that opened it is gone."""
    subprocess.run(["mkfifo", tmp_path / "pipe"], check=True)
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE) as reader:
        yield f"exec 3>{shlex.quote(str(tmp_path / 'pipe'))}; echo up >&3", reader.stdout
        reader.kill()


def test_a_programs_children_neither_hold_up_the_run_nor_outlive_it(run, lifeline):
    hold, pipe = lifeline
    assert (
        run("--command", shell(f"{hold}; sleep 600 & {FIRST}; {SECOND}"), "--only", TICKS)[0] == 0
    )
    assert pipe.read() == b"up\n"


@pytest.mark.parametrize("thread", ["main", "another"])
def test_an_interrupt_ends_the_program_too(lifeline, thread):
    hold, pipe = lifeline
    args = ["--command", shell(f"{hold}; sleep 600"), "--logs", "0", "--timeout-seconds", "600"]
    with subprocess.Popen(
        [*ROOMLOG, "conformance", *args],
        # A test run in the background inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as kit:
        assert pipe.readline() == b"up\n"
        others = {int(each) for each in os.listdir(f"/proc/{kit.pid}/task")} - {kit.pid}
        # Linux hands a signal to the thread whose id it was sent to, if that one can take it.
        os.kill(kit.pid if thread == "main" else min(others), signal.SIGINT)
        assert kit.wait() == 130
    assert set(pipe.read().split()) <= {b"up"}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--command", "./no-such-reader"], "cannot run ./no-such-reader: No such file"),
        (["--command", __file__], "Permission denied"),
        (["--command", " "], "the command is empty"),
        (["--command", "sh -c 'oops"], "no closing quotation"),
        (["--only", "Z9"], "no check has the rule, group or name 'Z9'"),
        (["--jobs", "0"], "'0' is not a whole number from 1"),
        (["--timeout-seconds", "nan"], "'nan' is not a number"),
        (["--junit", "no-such-folder/out.xml"], "there is no folder no-such-folder"),
        (["--junit", "."], "is a folder"),
        (["--save", __file__], "is a file"),
    ],
)
def test_wrong_usage_gets_one_line(run, args, words):
    code, out, err = run(*args)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert words in err


def test_where_prints_the_folder_of_the_spec(run):
    folder = Path(run("--where")[1].strip())
    assert (folder / "PROTOCOL.md").is_file()
    assert (folder / "schema/v1/message.json").is_file()
