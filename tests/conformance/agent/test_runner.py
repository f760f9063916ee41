"""Which checks a call runs, and what the runner gives a check: a protocol and more processes."""

import asyncio
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from roomlog.conformance.agent.cases import CHECKS
from roomlog.conformance.agent.check import Check, choose
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.runner import Running, check_agent

from .test_checks import harness, judged, plain, problems

BASIC = Check("worker", "basic", ("A1",), None)
KINDS = [
    BASIC,
    replace(BASIC, name="added", extended=True),
    replace(BASIC, name="waits", protocol=2),
    replace(BASIC, name="cut off", gateway=True),
    replace(BASIC, name="votes", group="voter", extended=True),
]


@pytest.mark.parametrize(
    ("call", "names"),
    [
        ({}, ["basic"]),
        ({"only": ["worker", "A1"]}, ["basic"]),
        ({"only": ["voter"]}, ["votes"]),
        ({"protocol": 2}, ["basic", "added", "waits", "votes"]),
        ({"gateway": True}, ["basic", "added", "cut off", "votes"]),
    ],
)
def test_only_a_call_that_asks_for_more_goes_beyond_the_basic_set(call, names):
    assert [check.name for check in choose(KINDS, **call)] == names


@pytest.mark.parametrize(("word", "flag"), [("waits", "--protocol 2"), ("cut", "--gateway")])
def test_a_check_that_the_call_cannot_play_names_the_flag(word, flag):
    with pytest.raises(ValueError, match=f"need {flag}$"):
        choose(KINDS, [word])


def test_the_basic_set_is_fixed():
    assert len(choose(CHECKS)) == 22


def test_a_second_process_is_judged_by_its_own_grants():
    async def play(room):
        assert room.state.protocol == 2
        await room.until(lambda: room.monitor.worked, "start work")
        second = room.another()
        await second.until(lambda: room.state.queue.size, "queue")
        await room.kill()
        assert second.own and not second.monitor.worked
        room.post("operator", "lease.revoke", resources=["conduct"])
        await second.until(lambda: second.monitor.worked, "start work")

    assert problems(judged(harness, [Check("holder", "restarts", (), play)], protocol=2)) == []


@pytest.mark.parametrize(("fails_below", "status"), [(2, "passed"), (99, "failed")])
def test_a_failure_while_the_kit_was_held_up_is_played_again_more_slowly(fails_below, status):
    paces = []

    async def play(room):
        paces.append(room.lease_seconds)
        room.follows = 1
        await room.watch(0.05)
        time.sleep(room.lease_seconds / 10)
        if room.lease_seconds < fails_below:
            await room.watch(0.01)
            raise RuleViolation("it was late")

    @asynccontextmanager
    async def launch(role):
        yield Running(len, asyncio.StreamReader(), None)

    [result] = asyncio.run(check_agent([replace(BASIC, play=play)], launch, lease_seconds=1))
    assert (result.status, paces) == (status, [1, 2] if status == "passed" else [1, 2, 4])
    assert ("raise --lease-seconds" in result.message) == (status == "failed")


def test_any_other_failure_is_final():
    paces = []

    async def play(room):
        paces.append(room.lease_seconds)
        await room.watch(1)
        raise RuleViolation("it was late")

    [result] = judged(plain(), [replace(BASIC, play=play)])
    assert (result.status, result.message, paces) == ("failed", "it was late", [3])


def test_a_timeout_names_the_agents_last_refusal_other_than_an_idle_claim():
    async def act(role, lines, write):
        write(b'{"op":"follow","after":"msg_0"}\n')
        write(b'{"op":"post","message":{"type":"lease.renew","in_reply_to":"msg_1"}}\n')
        write(b'{"op":"post","message":{"type":"task.claim"}}\n')
        await asyncio.Event().wait()

    async def play(room):
        await room.until(lambda: room.monitor.worked, "start work")

    [result] = judged(act, [replace(BASIC, play=play)])
    assert result.message.startswith(
        "it did not start work within 30 s; its last refusal was no_lease at msg_2: the sender has"
    )
