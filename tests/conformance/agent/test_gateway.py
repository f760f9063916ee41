"""`roomlog conformance --agent --gateway`: real processes, real gateways and real time."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from roomlog.conformance.agent import runner
from roomlog.conformance.agent.cases import CHECKS
from roomlog.conformance.agent.check import choose
from roomlog.gateway.for_conformance import serve
from support import http_agent

HARNESS = [sys.executable, "-m", "roomlog.simulator.conduct_agent"]
HTTP = [sys.executable, http_agent.__file__]
STREAM = [sys.executable, str(Path(http_agent.__file__).with_name("stream_agent.py"))]
RUN_CLI = "import runpy; runpy.run_module('roomlog.cli', run_name='__main__')"
BY_NAME = {check.name: check for check in CHECKS}
RUDE = [
    ("finds its grant when the connection breaks after its claim", "rekeys", "use or release"),
    ("finds its grant when the answer is lost", "rekeys", "use or release"),
    ("starts a step once when the answer is lost", "rekeys", "a different message"),
    ("does not take an unknown outcome for success", "hopes", "before the room had it as started"),
    ("drops its task when the history is rewritten", "shrugs", "sent `history_changed`"),
    ("notices a history that was rewritten while it was away", "trusts-ids", "the new history"),
    ("drops its lease when the history is rewritten", "clings", "its token in `lost`"),
    ("stops leading when the history is rewritten", "clings", "its token in `lost`"),
    ("starts a step once when the answer is lost", "gives-up", "start a step"),
    ("does not take an unknown outcome for success", "gives-up", "start a step"),
    ("stands down when its task is cancelled", "clings", "its token in `lost`"),
    ("stands down when its lease is revoked", "never-looks", "renew more often"),
    # Each fault that is played in both modes must also reach a gateway's client.
    ("sends a lost message again unchanged", "rekeys", "a different message"),
    ("stops by its own clock when the log falls silent", "has-no-timer", "ran out"),
    ("works once when its messages are doubled", "fears-duplicates", "complete the task"),
    ("resumes from its last-seen id", "rereads", "twice"),
    ("releases its task before it leaves", "vanishes", "exited without"),
    ("moves the clock past a dead holder's deadline", "takes-only-new", "take over"),
]


def kit(agent, *flags, python=("-m", "roomlog.cli")):
    arguments = ["conformance", "--agent", shlex.join(agent), "--gateway", *flags]
    return subprocess.run([sys.executable, *python, *arguments], capture_output=True, text=True)


def test_an_agent_that_prints_other_things_passes():
    done = kit(HTTP, "--only", "last-seen")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def test_an_agent_is_told_where_its_gateway_is_and_a_failure_shows_its_requests():
    program = """if True:
        import json, os, sys, urllib.request as http
        told = {name: value for name, value in os.environ.items() if name.startswith("ROOMLOG_")}
        print("x" * 3_000_000, '{"op":"work","pace":1}', sep="\\n", flush=True)
        print(json.dumps(told), file=sys.stderr, flush=True)
        try:
            http.build_opener(http.ProxyHandler({})).open(told["ROOMLOG_GATEWAY"] + "/v1/rooms")
        except OSError:
            pass
    """
    done = kit([sys.executable, "-c", program], "--json", "--jobs", "1")
    result = json.loads(done.stdout)["results"][0]
    assert (done.returncode, result["status"]) == (1, "error")
    assert "before it was told to stop" in result["message"]
    told, lines = json.loads(result["evidence"]["stderr"]), result["evidence"]["lines"]
    assert told["ROOMLOG_URL"].startswith("ws://127.0.0.1:")
    assert told["ROOMLOG_GATEWAY"] == told["ROOMLOG_URL"].replace("ws", "http")
    names = [told[f"ROOMLOG_{name}"] for name in ("AGENT", "ROOM", "ROLE")]
    assert names == ["subject", "conduct", "worker"]
    assert told["ROOMLOG_TOKEN"] == "$ROOMLOG_TOKEN"
    assert "is ignored: Object contains unknown field `pace`" in lines
    assert "GET /v1/rooms\n" in lines
    assert "HTTP/1.1 401" in lines


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "code"), [("TERM", 143), ("HUP", 129), ("INT", 130)])
def test_a_kit_that_is_ended_by_a_signal_leaves_no_agent(tmp_path, name, code):
    script = f"echo $$ > {shlex.quote(str(tmp_path / 'pid'))}; kill -{name} $PPID; exec sleep 60"
    # A test run under `nohup`, or in the background, would hand down signals that are ignored.
    program = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
    program += f"signal.signal(signal.SIGINT, signal.default_int_handler); {RUN_CLI}"
    done = kit(["sh", "-c", script], "--jobs", "1", python=("-c", program))
    assert (done.returncode, done.stderr) == (code, "")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_missing_extra_is_named():
    done = kit(HTTP, python=("-c", f"import sys; sys.modules['uvicorn'] = None; {RUN_CLI}"))
    assert done.returncode == 1
    assert "--gateway needs uvicorn: install roomlog with its [gateway] extra" in done.stderr
    assert "Traceback" not in done.stderr


def test_every_check_of_the_gateway_has_a_rude_agent():
    assert {check.name for check in CHECKS if check.gateway} <= {name for name, *_ in RUDE}


@pytest.mark.heavy
def test_rude_agents_fail(monkeypatch):
    monkeypatch.setattr(runner, "_REPLAYS", 0)  # they are rude at any pace

    async def judge(name, flaw, words):
        launch = runner.program([*HTTP, flaw])
        [result] = await runner.check_agent(
            [BY_NAME[name]], launch, serve=serve, timeout_seconds=15
        )
        return None if result.status == "failed" and words in result.message else result

    async def main():
        return await asyncio.gather(*(judge(*each) for each in RUDE))

    assert [result for result in asyncio.run(main()) if result] == []


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("agent", "protocol", "only"),
    [
        (HARNESS, 2, []),
        (STREAM, 2, ["worker", "holder"]),
        ([*HTTP, "only-renews"], 1, ["worker", "holder", "leader"]),
    ],
    ids=["harness", "stream", "http"],
)
def test_a_good_agent_passes_every_check(agent, protocol, only):
    flags = ["--protocol", str(protocol), "--jobs", "12", *(f"--only={role}" for role in only)]
    done = kit(agent, *flags)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert f"{len(choose(CHECKS, only, protocol, gateway=True))} passed" in done.stdout
