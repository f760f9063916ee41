"""Puts the demo's log into words. It knows only the entries and their verdicts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from roomlog.bus.reader import Listener
from roomlog.cli.demo.job import LISTING, SLOW_FILE
from roomlog.cli.describe import listed
from roomlog.protocol.codec import decode_object
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Event, Judged, Verdict

Tone = Literal["scene", "plain", "good", "mishap", "refused"]
_Said = tuple[Tone, str]


@dataclass(frozen=True)
class Line:
    id: str
    seconds: float
    tone: Tone
    text: str


class Narrator(Listener):
    def __init__(self, tell: Callable[[Line], None]) -> None:
        self._tell = tell
        self._start = 0

    def on_entry(self, judged: Judged) -> None:
        entry, verdict = judged.entry, judged.verdict
        self._start = self._start or entry.ts
        if judged.message is None or verdict.duplicate:
            return
        fields = decode_object(entry.body)
        deadlines = [said for event in verdict.events if (said := _deadline(event))]
        message = (_applied if verdict.ok else _refused)(entry.sender, fields, verdict)
        for tone, text in (*deadlines, *message):
            self._tell(Line(entry.id, round((entry.ts - self._start) / SECOND, 3), tone, text))


def _deadline(event: Event) -> _Said | None:
    match event.type:
        case "lease.lapsed" if event.epoch:
            return "plain", f"{event.holder} has missed three heartbeats, so the seat is vacant"
        case "lease.lapsed":
            return "plain", f"{event.holder}'s lease runs out, so {event.task_id} is open again"
        case "barrier.released":
            return "good", f"time is up: the barrier releases without {listed(event.missing)}"
        case "barrier.escalated":
            return "plain", "time is up with too few there, so the barrier asks for a person"
    return None


def _applied(who: str, fields: dict[str, Any], verdict: Verdict) -> Iterator[_Said]:
    task = verdict.task_id
    match fields["type"]:
        case "demo.scene":
            yield "scene", fields["title"]
        case "demo.cast":
            yield "plain", f"{len(fields['pids'])} processes have joined the room:"
            yield "plain", ", ".join(fields["pids"])
        case "demo.killed":
            yield "mishap", f"kill -KILL {fields['pid']}: {fields['agent']} is dead"
        case "demo.frozen":
            yield "mishap", f"kill -STOP {fields['pid']}: {fields['agent']} is frozen"
        case "demo.woken":
            yield "mishap", f"kill -CONT {fields['pid']}: {fields['agent']} wakes up"
        case "demo.published":
            yield "good", f"{who} writes {fields['file']}"
        case "task.announce" if task == LISTING:
            yield "plain", f"{who} announces {task}"
        case "demo.cue" if fields["do"] == "offer_files":
            yield "plain", "each file becomes a task of two steps: checksum, then count"
        case "task.claim" if task == LISTING:
            yield "plain", f"{who} claims it first, and waits for the ack"
        case "task.ack":
            yield "good", f"{who} acks the first claim: only {verdict.holder} may start"
        case "task.claim" if verdict.steps:
            done = listed(
                name for name, step in verdict.steps.items() if step.status == "succeeded"
            )
            yield (
                "good",
                f"{who} takes over {task}" + (f" and skips {done}, which is done" * bool(done)),
            )
        case "task.step" if (task, fields["status"]) == (SLOW_FILE, "succeeded"):
            yield "plain", f"{who} logs the {fields['step']} of {task}"
        case "task.complete":
            result = fields["result"]
            found = f"{len(result)} files" if task == LISTING else f"{result['words']} words"
            yield "good" if task == SLOW_FILE else "plain", f"{who} completes {task}: {found}"
        case "coordinator.heartbeat" if verdict.elected:
            yield "good", f"{who} is elected coordinator for epoch {verdict.epoch}"
        case "coordinator.directive":
            yield "plain", f'{who} orders "{fields["payload"]}"'
        case "barrier.open":
            yield "plain", f"{who} waits for {listed(fields['roster'])}; {fields['quorum']} will do"
        case "barrier.checkin":
            yield "plain", f"{who} checks in"
        case "decision.propose":
            yield "plain", f'{who} asks "{fields["question"]}" and needs {fields["quorum"]} votes'
        case "decision.vote":
            yield "plain", f"{who} verifies the checksums and votes {fields['choice']}"
        case "decision.commit":
            yield "good", f"{who} commits the decision: {verdict.choice}"


def _refused(who: str, fields: dict[str, Any], verdict: Verdict) -> Iterator[_Said]:
    match fields["type"]:
        case "task.claim" if fields.get("task_id") == LISTING:
            what = "claims it too"
        case "coordinator.directive":
            what = f'orders "{fields["payload"]}" in epoch {fields["epoch"]}'
        case "barrier.checkin":
            what = "checks in late"
        case _:
            return
    yield "refused", f"{who} {what}: refused, {verdict.code}"
