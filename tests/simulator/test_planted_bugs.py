"""The checkers can fail: each bug here is one edit to a function of the real code.

A bug must trip its `check` in one of the first `seeds` seeds of its workload.
"""

import __future__

import inspect
import pkgutil
import textwrap
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from roomlog.simulator.engine import reports
from roomlog.simulator.engine.runs import execute
from roomlog.simulator.engine.seeds import plan_for
from roomlog.simulator.engine.shrink import keeping

OWNER = "one live owner"
ON_TIME = "a lease ends on time"
EARLY = "no work before an ack"
STALE = "no stale write"
EPOCH = "one coordinator an epoch"
OUTCOME = "one outcome a proposal"
LATE = "no late vote counted"
BARRIER = "no barrier passed early"
EVIDENCE = "evidence behind each completion"
ONCE = "nothing happens twice"
STRAY = "no step outlives its attempt"
BRANCH = "one branch after a caught error"
FREE = "a stop costs no attempt"
UPDATE = "no lost update"
CHAINS = "reply chains end"
AGREE = "all readers agree"
FINISHES = "everything finishes"
ERROR = "no unexpected error"
LOST = "no lost wake-up"
WOKEN = "no early wake-up"
SIGNALS = "signals arrive in order"
WAIT = "no attempt used by a wait"
ORPHAN = "no orphan after a cancel"
PRIORITY = "higher priority first"
LIMIT = "no limit exceeded"
TICK = "one run a tick"


class Bug(NamedTuple):
    function: str
    right: str
    wrong: str
    workload: str
    check: str
    seeds: int


@contextmanager
def planted(bug):
    """Swaps the function's code, so that tables and imports that hold it see the bug too."""
    function = pkgutil.resolve_name(f"roomlog.{bug.function}")
    source = inspect.getsource(function)
    assert bug.right in source, f"{bug.function} has changed: plant this bug in its new text"
    edited = textwrap.dedent(source.replace(bug.right, bug.wrong))
    scope = {}
    flags = __future__.annotations.compiler_flag
    exec(compile(edited, "<planted>", "exec", flags), function.__globals__, scope)
    original, function.__code__ = function.__code__, scope[function.__name__].__code__
    try:
        yield
    finally:
        function.__code__ = original


# fmt: off
BUGS = {
    # In the rules.
    "a writer does not wait for readers": Bug(
        "protocol.rules.resources:blocker",
        "room.held.earliest(resources, mode)", "room.held.earliest(resources, 'shared')",
        "leases", OWNER, 50),
    "the queue grants every waiter at once": Bug(
        "protocol.rules.resources:serve_queue",
        " and not watch(room, lease)", "",
        "leases", OWNER, 50),
    "a renewal extends nothing": Bug(
        "protocol.rules.leases:renew",
        "else:\n            lease_table.extend(room, lease)", "else:\n            pass",
        "leases", ON_TIME, 50),
    "anyone may use a live token": Bug(
        "protocol.rules:_judge_message",
        "lease is None or lease.holder != sender", "lease is None",
        "leases", STALE, 200),
    "a token is just the time": Bug(
        "protocol.rules.lease_table:grant",
        "max(room.last_token + 1, room.ts)", "room.ts",
        "leases", STALE, 200),
    "anyone may ack": Bug(
        "protocol.rules.claims:ack",
        "sender != task.producer and", "False and",
        "tasks", EARLY, 500),
    "a task does not wait for its dependencies": Bug(
        "protocol.rules.tasks:_enter_behind_dependencies",
        "task_states.starting_state(room, task)", '"open"',
        "tasks", EARLY, 50),
    "a completion needs no evidence": Bug(
        "protocol.rules.attempts:complete",
        "if task.required_steps and", "if False and",
        "tasks", EVIDENCE, 50),
    "a back-off never ends": Bug(
        "protocol.rules.attempts:fail",
        "room.set_deadline(TASK_BACKOFF, task.id, room.clock + backoff)", "pass",
        "tasks", FINISHES, 50),
    "anyone may speak for the epoch": Bug(
        "protocol.rules.coordinator:refuse_stale",
        "holder == sender and", "",
        "leader", EPOCH, 200),
    "an epoch is used again": Bug(
        "protocol.rules.coordinator:vacate",
        "room.seat.request = None", "room.seat.request = None; room.seat.epoch -= 1",
        "leader", EPOCH, 50),
    "a late vote counts": Bug(
        "protocol.rules.decisions:vote",
        "room.clock >= decision.deadline", "False",
        "decisions", LATE, 50),
    "a voter may vote again": Bug(
        "protocol.rules.decisions:vote",
        "if sender in decision.votes", "if False",
        "decisions", OUTCOME, 200),
    "a quorum is one short": Bug(
        "protocol.rules.decisions:vote",
        "count >= decision.quorum", "count + 1 >= decision.quorum",
        "decisions", OUTCOME, 50),
    "a barrier releases one short": Bug(
        "protocol.rules.barriers:check_in",
        "len(barrier.arrived) ==", "len(barrier.arrived) + 1 ==",
        "barriers", BARRIER, 50),
    "a barrier can be released before its deadline": Bug(
        "protocol.rules.barriers:resolve",
        'barrier.state == "open" and', "False and",
        "barriers", BARRIER, 200),
    "the last write wins": Bug(
        "protocol.rules.records:put",
        "message.version != version", "False",
        "records", UPDATE, 50),
    "a reply spends no hop": Bug(
        "protocol.rules.hops:left_for",
        "room.hops[parent] - 1", "room.hops[parent]",
        "messages", CHAINS, 50),
    "keys are forgotten at once": Bug(
        "protocol.rules:_judge_message",
        "clock < use.until", "False",
        "messages", ONCE, 200),
    "a snapshot loses the keys": Bug(
        "protocol.snapshot:load_into",
        "room.keys.keep(use, room.clock)", "pass",
        "leases", AGREE, 200),
    "a child's end wakes nobody": Bug(
        "protocol.rules.task_states:pass_on",
        "wait.needed -= 1", 'wait.needed -= cause.state == "completed"',
        "trees", LOST, 100),
    "the first child's end wakes its parent": Bug(
        "protocol.rules.task_states:pass_on",
        "if not wait.needed", "if True",
        "trees", WOKEN, 50),
    "a signal wakes nobody": Bug(
        "protocol.rules.waits:signal",
        'task.state == "waiting" and', "False and",
        "trees", LOST, 50),
    "a signal that came just before the wait is overlooked": Bug(
        "protocol.rules.waits:_is_over",
        "name in task.signals", "False",
        "trees", LOST, 50),
    "a decision's end wakes nobody": Bug(
        "protocol.rules.task_states:wake_waiters",
        'state == "waiting"', 'state == "waiting" and subject[0] != "decision"',
        "trees", LOST, 50),
    "a barrier's end wakes nobody": Bug(
        "protocol.rules.task_states:wake_waiters",
        'state == "waiting"', 'state == "waiting" and subject[0] != "barrier"',
        "trees", LOST, 50),
    "a timer is late": Bug(
        "protocol.rules.task_states:enter",
        "task.id, until)", "task.id, until + 1_000_000)",
        "trees", LOST, 50),
    "a task does not wait for its start": Bug(
        "protocol.rules.task_states:starting_state",
        "task.start > room.clock", "False",
        "trees", WOKEN, 50),
    "the newest signal is received first": Bug(
        "protocol.rules.waits:receive",
        "kept.pop(0)", "kept.pop()",
        "trees", SIGNALS, 50),
    "a wait is not refunded": Bug(
        "protocol.rules.waits:wait",
        "attempts.refund(task, task.history[-1])", "pass",
        "trees", WAIT, 50),
    "a cancel spares grandchildren": Bug(
        "protocol.rules.task_states:tree",
        "for each in found:", "for each in found[:1]:",
        "trees", ORPHAN, 200),
    "a limit lets one more in": Bug(
        "protocol.rules.limits:_has_room",
        "limit.held < limit.at_once", "limit.held <= limit.at_once",
        "limits", LIMIT, 50),
    "a start counts for half its period": Bug(
        "protocol.rules.limits:_grant",
        "limit.period)", "limit.period // 2)",
        "limits", LIMIT, 50),
    "a rate's period ends unnoticed": Bug(
        "protocol.rules.limits:serve_queues",
        "room.set_deadline(LIMIT_PERIOD, limit.name, start)", "pass",
        "limits", LOST, 50),
    "a limit ignores a task's priority": Bug(
        "protocol.rules.limits:acquire",
        "else task.priority", "else 0",
        "trees", PRIORITY, 500),
    "a child does not inherit its priority": Bug(
        "protocol.rules.tasks:_priority",
        "parent.priority", "0",
        "trees", PRIORITY, 200),
    # In the harness.
    "each keeper names a tick in its own way": Bug(
        "agents.schedules:Plan.next_tick",
        ".{version}", ".{version}{now % 1000}",
        "schedules", TICK, 50),
    "RetryLater is a failure": Bug(
        "agents.tasks.runner:AttemptRunner._failure",
        "isinstance(error, RetryLater)", "False",
        "trees", WAIT, 50),
    "a sleep is cut short": Bug(
        "agents.tasks.waits:Waits._timer",
        "micros(seconds)", "micros(seconds / 2)",
        "trees", ERROR, 50),
    "a wait keeps its worker": Bug(
        "agents.tasks.suspension:Suspension._should_suspend",
        "return quiet >= _PATIENCE_SECONDS or not self._at_work()", "return False",
        "trees", FINISHES, 50),
    "another worker forgets a time-out": Bug(
        "agents.tasks.waits:Waits._outcome",
        'logged.status == "failed" and holds_one', 'holds_one and logged.by == self._session.agent',
        "trees", SIGNALS, 200),
    "a worker does not wait for its ack": Bug(
        "agents._session.lease_manager:LeaseManager.wait_granted",
        'in ("requested", "waiting")', '== "requested"',
        "tasks", EARLY, 50),
    "a lease is timed from the answer, not the request": Bug(
        "agents._session.lease_manager:LeaseManager._bind",
        "verdict.id, sent_at", "verdict.id, self._loop.time()",
        "leases", OWNER, 500),
    "a holder outstays its lease": Bug(
        "agents._session.lease_manager:LeaseManager._refresh",
        "(1 - MARGIN)", "(2 - MARGIN)",
        "leases", OWNER, 200),
    "a holder overlooks a revocation": Bug(
        "agents._session.lease_manager:LeaseManager._on_event",
        "self.abort(holding, why)", "pass",
        "leases", OWNER, 200),
    "a lost lease does not interrupt its block": Bug(
        "agents.held:CancelOnLoss._fire",
        "self._task.cancel()", "self._fired = False",
        "leases", ERROR, 200),
    "an effect runs before its start is logged": Bug(
        "agents.tasks.attempt:Task._resolve",
        'await self._log(name, "started", arguments)', "pass",
        "tasks", EVIDENCE, 50),
    "a successor runs a finished step again": Bug(
        "agents.tasks.attempt:Task._resolve",
        "return await self._values.result_of(earlier)", "return await self._run(name, effect)",
        "tasks", ONCE, 50),
    "an attempt ends while a parallel step runs": Bug(
        "agents.tasks.runner:AttemptRunner._handle",
        "= self._task._running,", "= type(self._task._running)(),",
        "tasks", STRAY, 50),
    "a caught error is forgotten": Bug(
        "agents.tasks.branches:Branches.go_on_to",
        "if not self._failures", "if True",
        "tasks", BRANCH, 50),
    "a drain is charged": Bug(
        "agents.tasks.runner:AttemptRunner._failure",
        "refund=True", "refund=False",
        "tasks", FREE, 50),
    "a draining worker takes tasks": Bug(
        "agents.tasks.worker:WorkerPool._takes_tasks",
        "return not (", "return not self._over.done() or not (",
        "tasks", ERROR, 200),
    "a refused directive is delivered": Bug(
        "agents.messages:Inbox._type_if_wanted",
        "not verdict.ok or", "",
        "leader", EPOCH, 200),
    "a duplicate is delivered": Bug(
        "agents.messages:Inbox._type_if_wanted",
        " or verdict.duplicate", "",
        "messages", ONCE, 200),
    "a lost message is not sent again": Bug(
        "agents._session.outbox:Outbox._retry_due",
        "now >= request.resend_at", "False",
        "tasks", FINISHES, 200),
    "a lock is taken for a commit": Bug(
        "agents.decisions:Decision.result",
        '"open", "locked"', '"open"',
        "decisions", OUTCOME, 50),
    "an escalated barrier is passed": Bug(
        "agents.barriers:Barrier.result",
        'in ("open", "escalated")', '== "open"',
        "barriers", BARRIER, 50),
    # In a fence.
    "a fence lets any token through": Bug(
        "simulator.actor:Outside.admits",
        "self.fences[name] == token", "True",
        "leader", STALE, 200),
}
# fmt: on


def first_catch(bug):
    for seed in range(1, bug.seeds + 1):
        run = execute(plan_for(seed, only=[bug.workload]))
        if bug.check in {violation.check for violation in run.violations}:
            return run
    pytest.fail(f"{bug.check!r} did not fail in {bug.seeds} seeds")


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.heavy
def test_a_planted_bug_is_caught(name):
    with planted(BUGS[name]):
        run = first_catch(BUGS[name])
    assert execute(run.plan).violations == [], "that seed must pass without the bug"


def test_a_failure_is_shrunk_to_faults_that_are_all_needed():
    bug = BUGS["a fence lets any token through"]
    with planted(bug):
        run = first_catch(bug)
        shrunk = reports.explain(run, "roomlog simulate")["shrunk"]
        kept = [fault["number"] for fault in shrunk["faults"]]
        assert kept and execute(keeping(run.plan, kept)).violations[0].check == STALE
        for spare in kept:
            assert not execute(keeping(run.plan, [n for n in kept if n != spare])).violations
    assert f"--seed {run.plan.seed} --faults {','.join(map(str, kept))}" in shrunk["replay"]
    story = "\n".join(shrunk["timeline"])
    assert "FAULT" in story and "lease.granted" in story and "writes schedule under T" in story
