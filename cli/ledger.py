"""Who owned what, worked out from plain JSON and apart from the rules, for `roomlog audit`.

It keeps its own clock and its own deadlines, and believes a verdict only as far as the entries
bear it out. So a fault in the rules, or a doctored record of their verdicts, shows as a finding.
"""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from msgspec import to_builtins

from roomlog.protocol.verdicts import Judged

Json = dict[str, Any]

_RELEASING = ("lease.release", "task.complete", "task.fail", "coordinator.resign")
_REVOKING = ("lease.revoke", "task.cancel")
_KEEPING_THE_SEAT = ("coordinator.heartbeat", "coordinator.directive")
_FINISHED = ("task.completed", "task.dead", "task.cancelled", "task.expired")
_SEAT = ("seat", "")


@dataclass(frozen=True)
class Finding:
    id: str
    check: str  # one_owner, evidence or verdict
    detail: str


@dataclass
class Grant:
    token: int
    request: str
    holder: str
    length: int
    deadline: int
    task_id: str | None = None
    seat: bool = False
    resources: tuple[str, ...] = ()
    shared: bool = False

    def marks(self) -> list[tuple[str, str]]:
        """Where it is filed, so that a rival finds it."""
        own = [("at", path) for path in self.resources]
        return self._whole() + own + [("under", above) for above in self._above()]

    def probes(self) -> list[tuple[str, str]]:
        """Where its rivals would be filed."""
        own = [(how, path) for path in self.resources for how in ("at", "under")]
        return self._whole() + own + [("at", above) for above in self._above()]

    def _whole(self) -> list[tuple[str, str]]:
        return [_SEAT] if self.seat else [] if self.task_id is None else [("task", self.task_id)]

    def _above(self) -> list[str]:
        paths = [path.split("/") for path in self.resources if path != "."]
        return ["/".join(parts[:end]) or "." for parts in paths for end in range(len(parts))]


@dataclass
class Job:
    required: tuple[str, ...]
    succeeded: set[str] = field(default_factory=set)
    completed_at: str | None = None
    finished: bool = False


class Ledger:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.jobs: dict[str, Job] = {}
        self.shared_requests: set[str] = set()
        self.clock = self.last_token = 0
        self.ts: int | None = None
        self._grants: dict[int, Grant] = {}
        self._by_request: dict[str, Grant] = {}
        self._filed: defaultdict[tuple[str, str], dict[int, Grant]] = defaultdict(dict)
        self._id = ""

    def enter(self, entry_id: str, sender: str, ts: int, message: Json, verdict: Json) -> None:
        """Take in the log's next entry. `ts` is in microseconds."""
        self._id = entry_id
        self.clock += 0 if self.ts is None else max(0, ts - self.ts)
        self.ts = ts
        self.counts["entries"] += 1
        applied = verdict["ok"] and not verdict.get("duplicate")
        kind, events = message.get("type") if applied else None, verdict.get("events", ())
        if not verdict["ok"]:
            self.counts[verdict["code"]] += 1
        if kind == "lease.acquire" and message.get("mode") == "shared":
            self.shared_requests.add(entry_id)
        shown = self._live(message.get("token"))
        for event in events:
            if event["type"] == "lease.granted":
                granted = self._granted(event)
                shown = granted if granted.token == message.get("token") else shown
            elif event["type"].startswith("lease."):
                self._ended(event, kind, sender)
            elif event["type"].startswith("task."):
                announced = kind == "task.announce" and message["task_id"] == event["task_id"]
                self._moved(event["task_id"], event["type"], message if announced else None)
        if not applied:
            return
        if shown is not None and shown.holder != sender:
            shown = None
        if shown is None and message.get("token") is not None:
            self._find("one_owner", f"{kind} by {sender} counted without a live lease of its own")
        if kind == "lease.renew" or kind in _KEEPING_THE_SEAT:
            self._renewed(sender, message)
        elif kind == "task.retry" and (job := self.jobs.get(message["task_id"])):
            vouched = set(message.get("succeeded") or ()) - job.succeeded
            self.counts["vouched"] += len(vouched)
            job.succeeded |= vouched
        elif kind in ("task.step", "task.complete"):
            self._worked(sender, message, verdict.get("task_id"), shown)

    def enter_judged(self, judged: Judged, verdict: Json | None = None) -> None:
        """The same, for an entry as a reader gives it: with its own verdict, or with another."""
        entry = judged.entry
        verdict = to_builtins(judged.verdict) if verdict is None else verdict
        message = json.loads(entry.body) if judged.message is not None else {}
        self.enter(entry.id, entry.sender, entry.ts, message, verdict)

    def hold(self, grant: Grant) -> None:
        self._grants[grant.token] = self._by_request[grant.request] = grant
        for mark in grant.marks():
            self._filed[mark][grant.token] = grant

    def _find(self, check: str, detail: str) -> None:
        self.findings.append(Finding(self._id, check, detail))

    def _live(self, token: Any) -> Grant | None:
        grant = self._grants.get(int(token)) if isinstance(token, int | float) else None
        return grant if grant is not None and self.clock < grant.deadline else None

    def _moved(self, name: str, state: str, announcement: Json | None) -> None:
        job = self.jobs.get(name)
        # An id is free again once its task has finished and been forgotten.
        if announcement is not None and (job is None or job.finished):
            job = self.jobs[name] = Job(tuple(announcement.get("required_steps") or ()))
            self.counts["tasks"] += 1
        if job is not None:
            job.finished = state in _FINISHED

    def _granted(self, event: Json) -> Grant:
        length = round(event["lease_seconds"] * 1_000_000)
        grant = Grant(
            event["token"], event["request"], event["holder"], length, self.clock + length
        )
        grant.task_id, grant.seat = event.get("task_id"), "epoch" in event
        grant.resources = tuple(event.get("resources", ()))
        grant.shared = grant.request in self.shared_requests
        self.shared_requests.discard(grant.request)
        self.counts["grants"] += 1
        if grant.token <= self.last_token:
            self._find("one_owner", f"token {grant.token} is no higher than an earlier one")
        self.last_token = max(self.last_token, grant.token)
        rivals = {
            rival.token: (rival, probe)
            for probe in grant.probes()
            for rival in self._filed.get(probe, {}).values()
            if self.clock < rival.deadline and not (rival.shared and grant.shared)
        }
        for rival, (how, name) in rivals.values():
            what = {"seat": "the coordinator's seat", "task": f"task {name}"}.get(how, name)
            detail = f"{what} went to {grant.holder} while {rival.holder} held it ({rival.request})"
            self._find("one_owner", detail)
        if (job := self.jobs.get(grant.task_id or "")) and job.completed_at:
            detail = f"task {grant.task_id} went to {grant.holder} after it was completed"
            self._find("one_owner", detail)
        self.hold(grant)
        return grant

    def _ended(self, event: Json, kind: str | None, sender: str) -> None:
        if (grant := self._grants.pop(event["token"], None)) is None:
            return
        self._by_request.pop(grant.request, None)
        for mark in grant.marks():
            self._filed[mark].pop(grant.token, None)
            if not self._filed[mark]:
                del self._filed[mark]
        released = kind in _RELEASING and sender == grant.holder
        if self.clock < grant.deadline and not released and kind not in _REVOKING:
            detail = f"{grant.holder}'s lease ({grant.request}) was ended early, and for no cause"
            self._find("one_owner", detail)

    def _renewed(self, sender: str, message: Json) -> None:
        if message["type"] == "lease.renew":
            named = [*map(self._live, [message.get("token"), *(message.get("tokens") or ())])]
            named.append(self._by_request.get(message.get("in_reply_to") or ""))
        else:
            named = [*self._filed.get(_SEAT, {}).values()]
        own = [each for each in named if each and each.holder == sender and self._live(each.token)]
        for grant in own:
            grant.deadline = self.clock + grant.length
        if not own and message["type"] != "lease.renew":
            self._find("one_owner", f"{message['type']} by {sender} counted without the seat")

    def _worked(self, sender: str, message: Json, name: str | None, shown: Grant | None) -> None:
        if (job := self.jobs.get(name or "")) is None:
            self._find("evidence", f"{message['type']} counted for {name}, which nobody announced")
            return
        if shown is not None and shown.task_id != name:
            self._find("one_owner", f"{sender} worked on task {name} under another lease")
        if message["type"] == "task.step":
            if message["status"] == "succeeded":
                job.succeeded.add(message["step"])
            return
        self.counts["completions"] += 1
        if job.completed_at is not None:
            self._find("one_owner", f"task {name} was already completed, at {job.completed_at}")
        job.completed_at = self._id
        if missing := [step for step in job.required if step not in job.succeeded]:
            detail = f"task {name} was completed, but step {missing[0]} never succeeded"
            self._find("evidence", detail)
