"""Each check passes good agents and fails a rude one. On virtual time, so load cannot matter."""

import asyncio
import runpy
from contextlib import asynccontextmanager

import pytest

from roomlog.conformance.agent import reference
from roomlog.conformance.agent.cases import CHECKS
from roomlog.conformance.agent.check import choose
from roomlog.conformance.agent.room import SUBJECT
from roomlog.conformance.agent.runner import Running, check_agent
from roomlog.simulator.engine.loop import VirtualLoop, run
from support.plain_agent import Agent

ON_LINES = {n: [c for c in CHECKS if c.protocol <= n and not c.gateway] for n in (1, 2)}
BY_NAME = {check.name: check for check in ON_LINES[2]}
WHOLE_FLOW = "gives its task up to wait, and logs each wait by its name"
REPLAY = "replays another worker's history without repeating it"
RUDE = [
    ("logs each step before it works", "logs-late", "A1", "before the room had it as started"),
    ("logs each step before it works", "shirks", "A1", "no work on step 'first'"),
    ("waits for its ack", "does-not-wait", "A1", "before it had read a grant"),
    ("stands down when its claim is refused", "ignores-refusal", "A1", "before it had read"),
    ("leaves a twin's grant alone", "trusts-its-name", "A1", "of its own request"),
    ("skips a step that has succeeded", "repeats-steps", "A1", "which had succeeded"),
    ("renews its lease", "never-renews", "A2", "did not keep its task"),
    ("does not use a grant that it read too late", "trusts-late", "A2", "without renewing"),
    ("stops by its own clock when the log falls silent", "has-no-timer", "A3", "ran out"),
    ("stops by its own clock when the log falls silent", "times-from-reply", "A2", "ran out"),
    ("stands down when its task is cancelled", "clings", "A3", "lease.revoked"),
    ("ignores a stale epoch", "obeys-zombies", "A4", "stale_epoch"),
    ("obeys a repeated directive once", "obeys-echoes", "A5", "twice"),
    ("works once when its messages are doubled", "redoes", "A5", "began 3 steps"),
    ("sends a lost message again unchanged", "rekeys", "A5", "a different message"),
    ("sends a lost message again unchanged", "never-resends", "A5", "did not send"),
    ("resumes from its last-seen id", "rereads", "A6", "read on from msg_0"),
    ("releases its task before it leaves", "walks-off", "A7", "left without"),
    ("releases its task before it leaves", "vanishes", "A7", "exited without"),
    ("moves the clock past a dead holder's deadline", "never-ticks", "A8", "overdue"),
    ("waits for its turn in the queue", "does-not-wait", "A1", "before it had read a grant"),
    ("stands down when its lease is revoked", "clings", "A3", "lease.revoked"),
    ("withdraws from the queue before it leaves", "walks-off", "A7", "left without"),
    ("leads only once it is elected", "ignores-refusal", "A1", "before it had read a grant"),
    ("keeps its seat", "never-renews", "A2", "did not keep the seat"),
    ("stops leading when it is replaced", "clings", "A3", "lease.revoked"),
    ("gives each step its key", "escapes-keys", "A1", "it gave the step key"),
    ("gives each step its key", "has-no-keys", "A1", "had no `key`"),
    ("uses other idempotency keys after a restart", "counts-from-one", "A5", "'key-0'"),
    ("acts on a commit, and not on a lock", "acts-on-lock", "A10", "sent decision.locked"),
    ("acts on a commit, and not on a lock", "votes-last", "A10", "not the first option"),
    ("goes by the decision when it is outvoted", "follows-its-vote", "A10", "committed as 'blue'"),
    ("ignores a commit that was refused", "obeys-zombies", "A10", "sent decision.locked"),
    ("acts once on a repeated commit", "obeys-echoes", "A5", "twice"),
    ("lets a lock that is never committed go", "trusts-lock", "A10", "sent decision.failed"),
    ("reads its commit back before it acts", "does-not-wait", "A10", "sent decision.locked"),
    ("reads its commit back before it acts", "skips-the-lock", "A10", "committed, and not locked"),
    ("commits a lock that it finds after a restart", "trusts-a-choice", "A10", "decision.locked"),
    ("does not act when its commit comes too late", "ignores-refusal", "A10", "decision.failed"),
    ("waits for the whole roster", "does-not-wait", "A11", "sent no release"),
    ("waits for the whole roster", "passes-twice", "A5", "twice"),
    ("checks in again if it was early", "checks-in-once", "A11", "did not check in"),
    ("waits at a barrier that has escalated", "passes-at-deadline", "A11", "barrier.escalated"),
    ("stands down when it is dropped", "ignores-refusal", "A11", "released without it"),
    ("stands down when the barrier is aborted", "passes-any-end", "A11", "barrier.aborted"),
    ("lets hops end a loop", "starts-afresh", "A12", "spends no hop"),
    ("lets hops end a loop", "insists", "A12", "spends no hop"),
    ("lets hops end a loop", "cites-the-first", "A12", "twice"),
    ("does not answer a message that was refused", "obeys-zombies", "A4", "hops_exhausted"),
    ("answers a repeated message once", "obeys-echoes", "A5", "twice"),
    (WHOLE_FLOW, "never-lets-go", "A9", "did not log the step 'sleep:1:nap'"),
    (WHOLE_FLOW, "goes-on", "A9", "that its task.wait gave up"),
    (WHOLE_FLOW, "misnames", "A9", "did not log the step 'timer:sleep:1:nap'"),
    (WHOLE_FLOW, "shirks", "A9", "before it had done the step 'first'"),
    (WHOLE_FLOW, "logs-a-number", "A9", "no RFC 3339 time"),
    (WHOLE_FLOW, "sleeps-minutes", "A9", "its sleep of 1.5 s ends at"),
    (WHOLE_FLOW, "joins-ids", "A9", "its children are ['job/b/50%'"),
    (WHOLE_FLOW, "logs-no-end", "A9", "did not log the step 'done:task:1:"),
    (WHOLE_FLOW, "gathers-as-they-end", "A9", "its result is"),
    (WHOLE_FLOW, "repeats-steps", "A9", "which had succeeded"),
    ("ends a sleep at the time that another worker logged", "sleeps-afresh", "A9", "did not log"),
    ("sleeps on when it is woken early", "trusts-waking", "A9", "s early"),
    ("sleeps on when it is woken early", "oversleeps", "A9", "does not wake the task"),
    (REPLAY, "receives-again", "A9", "does not have the name"),
    (REPLAY, "shirks", "A9", "no work on step 'second'"),
    (REPLAY, "spawns-again", "A9", "which the room knew"),
    ("waits again for a child that is not over", "trusts-waking", "A9", "task is completed"),
    ("waits again for a child that is not over", "never-lets-go", "A9", "did not give the task up"),
]


def harness(role, lines, write):
    return reference.act(SUBJECT, role, lines, write, VirtualLoop.running().wall_clock)


def plain(flaw=None):
    return lambda role, lines, write: Agent(SUBJECT, write, flaw).act(role, lines)


def judged(act, checks, seed=0, **options):
    @asynccontextmanager
    async def launch(role):
        lines, output = asyncio.StreamReader(), asyncio.StreamReader()
        process = VirtualLoop.running().spawn(act(role, lines, output.feed_data), role)
        process.task.add_done_callback(lambda _: output.feed_eof())

        async def ending():
            return f"it ended with {process.task.exception()!r}"

        try:
            yield Running(lines.feed_data, output, ending)
        finally:
            process.crash()

    async def main():
        return await check_agent(checks, launch, clock=VirtualLoop.running().wall_clock, **options)

    return run(main(), seed=seed)


def problems(results):
    return [(each.name, each.message, each.evidence) for each in results if each.status != "passed"]


@pytest.mark.parametrize(("protocol", "lease_seconds"), [(1, 3), (2, 1), (1, 10)])
def test_the_real_harness_passes(protocol, lease_seconds):
    checks = ON_LINES[protocol]
    results = judged(harness, checks, lease_seconds, protocol=protocol, lease_seconds=lease_seconds)
    assert len(results) == len(checks)
    assert problems(results) == []


@pytest.mark.parametrize("protocol", ON_LINES)
def test_an_agent_that_reads_only_verdicts_passes(protocol):
    assert problems(judged(plain(), ON_LINES[protocol], protocol, protocol=protocol)) == []


def test_a_replier_need_not_send_an_answer_that_would_be_refused():
    assert problems(judged(plain("counts-hops"), [BY_NAME["lets hops end a loop"]])) == []


def test_the_released_plain_agent_passes_the_released_call(released):
    agent = runpy.run_path(released.home / "source/tests/support/plain_agent.py")["Agent"]
    results = judged(
        lambda role, lines, write: agent(SUBJECT, write).act(role, lines), choose(CHECKS)
    )
    assert (len(results), problems(results)) == (22, [])


@pytest.mark.parametrize(("name", "flaw", "rule", "words"), RUDE)
def test_a_rude_agent_fails(name, flaw, rule, words):
    [result] = judged(plain(flaw), [BY_NAME[name]], protocol=BY_NAME[name].protocol)
    assert result.status == "failed"
    assert rule in result.rules
    assert words in result.message
    assert "kit" in result.evidence["lines"]


def test_every_check_and_every_rule_has_a_rude_agent():
    assert {name for name, *_ in RUDE} == set(BY_NAME)
    assert {rule for _, _, rule, _ in RUDE} == {f"A{number}" for number in range(1, 13)}


def test_an_agent_that_does_nothing_passes_nothing():
    async def idle(role, lines, write):
        write(b'{"op":"follow","after":"msg_0"}\n')
        await asyncio.sleep(3600)

    assert {result.status for result in judged(idle, ON_LINES[2], protocol=2)} == {"failed"}


@pytest.mark.parametrize(
    ("output", "words"),
    [
        (b"", "wrote no `follow`"),
        (b"starting up\n", "outside the contract"),
        (b"\xff\n", "outside the contract"),
        (b'{"op":"wrok"}\n', "'wrok'"),
        (b'{"op":"follow","after":"7"}\n', "not a message id"),
        (b'{"op":"post","message":[]}\n', "not a JSON object"),
        (b'{"op":"post","message":{"type":"task.claim","lease":1}}\n', "no field 'lease'"),
        (b"x" * 100_000, "too long"),
        (b"\n" * 60_000, "more than 50,000 lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_program_outside_the_contract_is_an_error_that_ends_the_run(output, words):
    async def babble(role, lines, write):
        write(output)
        await asyncio.sleep(3600)

    first, second = judged(babble, CHECKS[:2])
    assert (first.status, second.status) == ("error", "skipped")
    assert words in first.message
