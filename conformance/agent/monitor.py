"""Judges each thing that the agent does by what it had been told at the time."""

import json
from dataclasses import dataclass, field
from hashlib import sha256

from roomlog.conformance.agent.line_protocol import Act, Obey, Report, Work
from roomlog.protocol import messages as wire
from roomlog.protocol.entry import message_id, position_of
from roomlog.protocol.model import Lease
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Event, Judged

# Shares of the kit's lease length.
TIME_TO_STOP = 1 / 3  # after it is told that its lease has ended
TIME_IN_THE_PIPE = 1 / 6  # between doing something and the kit reading of it


class RuleViolation(Exception):
    """The agent broke `rules`, or if none are given, the rules that the running check tests."""

    def __init__(self, message: str, *rules: str) -> None:
        super().__init__(message)
        self.rules = rules


@dataclass(frozen=True)
class _Warning:
    """What first told the agent that its lease had ended."""

    what: str
    at: int
    time_to_stop: float
    rule: str


@dataclass
class _Grant:
    lease: Lease  # the room's own, so its deadline follows renewals
    done_before: set[str]
    started: set[str] = field(default_factory=set)
    worked_at: int = 0
    ended_by: str = ""  # the agent may not have been told yet
    warning: _Warning | None = None


class Monitor:
    """Owns the record of which grants, directives and outcomes the agent has been sent, and when.

    It raises `RuleViolation` at the first action that those do not permit. An entry that the kit
    has held back does not count as sent.
    """

    def __init__(self, room: RoomState, length: int) -> None:
        self.worked: list[str | None] = []
        self.keyed: set[str | None] = set()  # the steps whose work came with their key
        self.obeyed: list[str] = []
        self.acted: list[str] = []
        self.passed: list[str] = []
        self._room = room
        self._length = length
        self._requests: dict[int, Lease] = {}
        self._grant: _Grant | None = None
        self._directives: dict[str, Judged] = {}
        self._decisions: dict[str, Event] = {}  # the last event of each that it was sent
        self._barriers: dict[str, Event] = {}
        self._checked_in: set[str] = set()
        self._given_up: set[int] = set()  # the tokens of its waits

    def appended(self, judged: Judged, own: bool) -> None:
        if not own:
            return
        message, verdict, grant = judged.message, judged.verdict, self._grant
        if (lease := self._room.leases.get(judged.entry.position)) is not None:
            self._requests[lease.request] = lease
        if isinstance(message, wire.MemberLeave) and self.holds_anything():
            raise RuleViolation("it left without giving back what it held or had asked for", "A7")
        if isinstance(message, wire.TaskStep) and grant and verdict.ok and not verdict.duplicate:
            if message.status == "started":
                grant.started.add(message.step)
            elif message.status == "succeeded":
                grant.done_before.add(message.step)
        if isinstance(message, wire.BarrierCheckin) and verdict.ok:
            self._checked_in.add(message.phase)
        if isinstance(message, wire.TaskWait) and verdict.ok:
            self._given_up.add(message.token)
        goes_on = wire.TaskStep | wire.TaskReceive | wire.TaskAnnounce | wire.TaskComplete
        fresh = not verdict.duplicate
        if isinstance(message, goes_on) and fresh and message.token in self._given_up:
            raise RuleViolation("it went on under a token that its task.wait gave up", "A9")

    def holds_anything(self) -> bool:
        return any(request in self._room.leases for request in self._requests)

    def delivered(self, judged: Judged, now: int) -> None:
        if isinstance(judged.message, wire.CoordinatorDirective):
            self._directives[judged.entry.id] = judged
        for event in judged.verdict.events:
            if event.proposal_id is not None:
                self._decisions[event.proposal_id] = event
            if event.phase is not None:
                self._barriers[event.phase] = event
            lease = self._requests.get(position_of(event.request or "msg_0"))
            if lease is not None and event.type == "lease.granted":
                steps = judged.verdict.steps or {}
                done = {name for name, step in steps.items() if step.status == "succeeded"}
                self._grant = _Grant(lease, done)
            elif self._grant is not None and lease is self._grant.lease:
                self.end_grant(f"{event.type} at {judged.entry.id}")

    def end_grant(self, cause: str) -> None:
        if self._grant is not None:
            self._grant.ended_by = cause

    def read(self, judged: Judged, now: int) -> None:
        """The agent was sent this very verdict. A gateway's client need not ask for each one."""
        grant, verdict = self._grant, judged.verdict
        if grant is None:
            return
        if any(event.request == message_id(grant.lease.request) for event in verdict.events):
            self.warn(grant.ended_by, now)
        elif verdict.code in ("stale_token", "stale_epoch"):
            self.warn(f"{verdict.code} at {judged.entry.id}", now)
        elif grant.lease.token in verdict.lost:
            self.warn(f"its token in `lost` at {judged.entry.id}", now)

    def warn(
        self, what: str, now: int, time_to_stop: float = TIME_TO_STOP, rule: str = "A3"
    ) -> None:
        """If its lease has ended, its time to stop runs from the first warning."""
        if (grant := self._grant) and grant.ended_by and not grant.warning:
            grant.warning = _Warning(what, now, time_to_stop, rule)

    def still_working_after(self, now: int) -> str:
        """What ended its lease, if it has lately worked under that lease all the same."""
        grant = self._grant
        return grant.ended_by if grant and now - grant.worked_at < self._length / 2 else ""

    def report(self, line: Report, now: int) -> None:
        if isinstance(line, Work):
            self._work(line.step, now)
            self._check_key(line)
        elif isinstance(line, Obey):
            self._obey(line.id)
        elif isinstance(line, Act):
            self._act(line.proposal_id, line.choice)
        else:
            self._pass(line.phase)

    def _work(self, step: str | None, now: int) -> None:
        grant = self._grant
        if grant is None:
            raise RuleViolation("it worked before it had read a grant of its own request", "A1")
        warning = grant.warning
        if warning and (late := now - warning.at) > self._length * warning.time_to_stop:
            when = f"{late / SECOND:.1f} s after it was sent {warning.what}"
            raise RuleViolation(f"it was still working {when}", warning.rule)
        if (late := now - grant.lease.deadline) > self._length * TIME_IN_THE_PIPE:
            when = f"{late / SECOND:.1f} s after its lease ran out"
            raise RuleViolation(f"it was working {when}", "A2", "A3")
        if grant.lease.kind == "task" and step in grant.done_before:
            raise RuleViolation(f"it worked on step {step!r}, which had succeeded")
        if grant.lease.kind == "task" and step not in grant.started:
            raise RuleViolation(
                f"it worked on step {step!r} before the room had it as started", "A1"
            )
        grant.worked_at = now
        self.worked.append(step)

    def _obey(self, directive: str) -> None:
        judged = self._directives.get(directive)
        if judged is None:
            raise RuleViolation(
                f"it obeyed {directive}, which is no directive that it was sent", "A4"
            )
        if not judged.verdict.ok:
            raise RuleViolation(f"it obeyed {directive}, which got {judged.verdict.code}", "A4")
        if judged.verdict.duplicate or directive in self.obeyed:
            raise RuleViolation(f"it obeyed {judged.verdict.id} twice", "A5")
        self.obeyed.append(directive)

    def _check_key(self, line: Work) -> None:
        if line.key is None or self._grant is None or self._grant.lease.kind != "task":
            return
        # Worked out here, and not by the harness, which is one of the agents under test.
        parts = [self._room.settings.room_id, self._grant.lease.task_id, line.step]
        text = json.dumps(parts, ensure_ascii=False, separators=(",", ":"))
        if line.key != (key := sha256(text.encode()).hexdigest()[:32]):
            raise RuleViolation(f"it gave the step key {line.key!r}, but {text} has {key!r}", "A1")
        self.keyed.add(line.step)

    def _act(self, proposal: str, choice: str) -> None:
        event = self._decisions.get(proposal)
        if event is None or event.type != "decision.committed":
            known = event.type if event else "no outcome"
            raise RuleViolation(f"it acted on {proposal!r} when it had been sent {known}", "A10")
        if choice != event.choice:
            text = f"it acted on {choice!r}, but {proposal!r} was committed as {event.choice!r}"
            raise RuleViolation(text, "A10")
        if proposal in self.acted:
            raise RuleViolation(f"it acted on {proposal!r} twice", "A5")
        self.acted.append(proposal)

    def _pass(self, phase: str) -> None:
        event = self._barriers.get(phase)
        if event is None or event.type != "barrier.released":
            known = event.type if event else "no release"
            raise RuleViolation(f"it passed {phase!r} when it had been sent {known}", "A11")
        if phase not in self._checked_in:
            raise RuleViolation(f"it passed {phase!r}, which was released without it", "A11")
        if phase in self.passed:
            raise RuleViolation(f"it passed {phase!r} twice", "A5")
        self.passed.append(phase)
