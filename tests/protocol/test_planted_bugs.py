"""The walk and the hostile logs can fail: each finds every bug planted here in the real rules."""

import inspect
import textwrap
from itertools import islice
from random import Random
from types import CodeType

import pytest

from roomlog.protocol import export_format, rules
from roomlog.protocol.indexes.resources import PathIndex
from roomlog.protocol.rules import (
    attempts,
    barriers,
    claims,
    coordinator,
    decisions,
    lease_table,
    leases,
    records,
    resources,
    task_states,
)
from roomlog.simulator import walk
from roomlog.simulator.hostile import hostile_entries
from roomlog.simulator.walk.cases import CASES
from roomlog.simulator.walk.oracle import audit
from roomlog.simulator.walk.oracle_leases import Violation

SEEDS = 100

# A function, some of its text and what replaces it; the case that shows it; the promise broken.
BUGS = {
    "a path does not cover its children": (
        (PathIndex.overlapping, "if ancestor in at:", "if False:"),
        "leases",
        "never two live holders",
    ),
    "a newcomer ignores the queue": (
        (resources.blocker, "if found is None and room.queue.size:", "if False:"),
        "leases",
        "nobody jumps the queue",
    ),
    "a waiter passes the one ahead": (
        (
            resources.serve_queue,
            "not watch(room, lease)",
            "not (watch(room, lease) and room.held.earliest(lease.resources, lease.mode))",
        ),
        "leases",
        "nobody jumps the queue",
    ),
    "a withdrawn waiter wakes nobody": (
        (
            lease_table.remove,
            "room.blockers.sources(lease.request)",
            "room.blockers.sources(lease.token and lease.request)",
        ),
        "leases",
        "a waiter that can be served is",
    ),
    "a token ignores the time": (
        (lease_table.grant, "max(room.last_token + 1, room.ts)", "room.last_token + 1"),
        "leases",
        "tokens rise",
    ),
    "a lease outlives its deadline": (
        (lease_table.extend, "lease.deadline, room.position", "lease.deadline + 1, room.position"),
        "leases",
        "a request ends at its deadline",
    ),
    "a renewal does nothing": (
        (leases.renew, "lease_table.extend(room, lease)", "pass"),
        "leases",
        "a request lasts until its deadline",
    ),
    "anyone may ack": (
        (claims.ack, "if sender != task.producer and", "if False and"),
        "task",
        "no grant before the ack",
    ),
    "a completion needs no evidence": (
        (attempts.complete, "if task.required_steps and", "if False and"),
        "task",
        "a completion has its evidence",
    ),
    "a lapse never kills a task": (
        (attempts.lose_lease, "task.attempts >= task.max_attempts", "False"),
        "pool",
        "attempts are bounded",
    ),
    "a retry forgets dependencies": (
        (task_states.revive, "starting_state(room, each)", '"open"'),
        "pool",
        "a task waits for its dependencies",
    ),
    "a claim ignores held resources": (
        (claims.next_task, "partial(resources.blocker, room)", "lambda paths: None"),
        "pool",
        "never two live holders",
    ),
    "an election skips an epoch": (
        (
            coordinator.heartbeat,
            "= message.epoch, lease.request",
            "= seat.epoch + 2, lease.request",
        ),
        "coordinator",
        "epoch",
    ),
    "a bidder does not wait its turn": (
        (coordinator.heartbeat, "if room.clock < turn:", "if False:"),
        "coordinator",
        "nobody is elected out of turn",
    ),
    "an acquire passes the token fence": (
        (
            rules._judge_message,
            "if message.token is not None:",
            "if message.token is not None and not hasattr(message, 'mode'):",
        ),
        "leases",
        "a stale token does nothing",
    ),
    "anyone may use the current epoch": (
        (coordinator.refuse_stale, "holder == sender and ", ""),
        "coordinator",
        "a stale epoch does nothing",
    ),
    "a voter votes twice": (
        (decisions.vote, "if sender in decision.votes:", "if False:"),
        "majority",
        "each voter counts once",
    ),
    "a late vote counts": (
        (decisions.vote, "room.clock >= decision.deadline", "False"),
        "majority",
        "no late vote counts",
    ),
    "a later quorum wins": (
        (decisions.vote, 'decision.state == "open" and ', ""),
        "first-vote",
        "the first quorum stands",
    ),
    "a barrier needs no quorum": (
        (barriers.reach_deadline, ">= barrier.quorum", ">= 1"),
        "barriers",
        "no barrier is passed early",
    ),
    "the last write wins": (
        (records.put, "message.version != version", "message.version > version"),
        "record",
        "no update is lost",
    ),
    "a key is never kept": (
        (rules._judge_message, "if key is not None and verdict.ok ", "if False "),
        "record",
        "a key applies once",
    ),
}


def plant(monkeypatch, function, old, new):
    source = textwrap.dedent(inspect.getsource(function))
    assert old in source, f"{function.__name__} has changed: plant this bug afresh"
    module = compile(source.replace(old, new), "<planted>", "exec")
    code = next(
        each
        for each in module.co_consts
        if isinstance(each, CodeType) and each.co_name == function.__name__
    )
    monkeypatch.setattr(function, "__code__", code)


@pytest.mark.parametrize(("bug", "case", "promise"), BUGS.values(), ids=BUGS)
def test_the_walk_finds(bug, case, promise, monkeypatch):
    plant(monkeypatch, *bug)
    with pytest.raises(walk.Counterexample, match=promise):
        walk.walk(CASES[case], 5)


@pytest.mark.parametrize(("bug", "case", "promise"), BUGS.values(), ids=BUGS)
@pytest.mark.heavy
def test_hostile_logs_find(bug, case, promise, monkeypatch):
    plant(monkeypatch, *bug)
    with pytest.raises(Violation):
        for seed in range(SEEDS):
            audit(islice(hostile_entries(Random(seed)), 400))


def test_a_failed_walk_prints_a_shortest_log_that_shows_it(monkeypatch, capsys):
    plant(monkeypatch, *BUGS["a path does not cover its children"][0])
    assert walk.main(["leases"]) == 1
    printed = capsys.readouterr()
    log = [export_format.from_line(line.encode()) for line in printed.out.splitlines()]
    assert len(log) == 3
    assert "never two live holders" in printed.err
    with pytest.raises(Violation, match="never two live holders"):
        audit(log)
