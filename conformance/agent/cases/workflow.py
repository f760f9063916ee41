"""A worker whose handler waits: it gives the task up, and resumes from anyone's history."""

from collections.abc import Callable
from typing import Any

from roomlog.conformance.agent.cases.common import LONG, Role, after
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import TestRoom
from roomlog.protocol import messages as wire
from roomlog.protocol.codec import canonical, encode
from roomlog.protocol.model import Task
from roomlog.protocol.times import SECOND, format_time, micros, parse_time

CHILDREN = {"b/50%": "job/b%2F50%25", "a": "job/a"}  # their ids, by key
TIMER, SLEEP, SIGNAL = "timer:sleep:1:nap", "sleep:1:nap", "signal:1:go"
DONE = "done:task:1:job/b%2F50%25"
GO = {"colour": "green"}
_CLOCK_ERROR = 1 / 6  # leases: how far its idea of the log's clock may be out
role = Role("workflow", protocol=2)


def _announce(room: TestRoom, sleep_seconds: float = LONG) -> Task:
    work = round(0.05 * room.lease_seconds, 3)
    payload = {"seconds": work, "sleep_seconds": sleep_seconds, "keys": list(CHILDREN)}
    room.post("producer", "task.announce", task_id="job", name="flow", payload=payload, ack="auto")
    return room.state.tasks["job"]


def _begun_by_rival(room: TestRoom, sleep_ends: str) -> tuple[Task, int | None]:
    """Logs the history of a worker that has reached the sleep. Returns its token too."""
    task = _announce(room)
    token = room.post("rival", "task.claim", task_id="job", names=["flow"]).token
    room.post("rival", "task.step", token=token, step="first", status="succeeded")
    room.post("rival", "task.step", token=token, step=TIMER, status="succeeded", result=sleep_ends)
    return task, token


def _spawned_by_rival(room: TestRoom, *children: str) -> Task:
    """The same, for one that has slept, received the signal, spawned `children` and let go."""
    task, token = _begun_by_rival(room, after(room, 0))
    room.post("rival", "task.step", token=token, step=SLEEP, status="succeeded")
    _signal(room)
    room.post("rival", "task.receive", token=token, signal="go", step=SIGNAL)
    for child in children:
        fields = {"task_id": child, "parent": "job", "name": "part", "payload": GO, "ack": "auto"}
        room.post("rival", "task.announce", token=token, **fields)
    room.post("rival", "lease.release", token=token, refund=True)
    return task


def _signal(room: TestRoom, payload: Any = GO) -> None:
    room.post("operator", "task.signal", task_id="job", signal="go", payload=payload)


def _run_child(room: TestRoom, child: str) -> None:
    token = room.post("rival", "task.claim", task_id=child, names=["part"]).token
    room.post("rival", "task.complete", token=token, result=f"made by {child}")


async def _until(room: TestRoom, task: Task, done: Callable[[], object], what: str) -> None:
    """`room.until`, which does not wait on for a task that has ended or failed an attempt."""
    await room.until(lambda: done() or room.said(wire.TaskComplete, wire.TaskFail), what)
    if not done():
        why = f" ({task.error})" if task.error else ""
        raise RuleViolation(f"it did not {what}, and the task is {task.state}{why}")


def _has(task: Task, step: str) -> bool:
    return step in task.steps and task.steps[step].status == "succeeded"


def _logged_at(room: TestRoom, step: str) -> int:
    return next(
        judged.entry.ts
        for judged in room.log
        if isinstance(message := judged.message, wire.TaskStep)
        and (message.step, message.status, judged.verdict.ok) == (step, "succeeded", True)
    )


async def _slept(room: TestRoom, task: Task, until: int) -> None:
    await _until(room, task, lambda: _has(task, SLEEP), f"log the step {SLEEP!r}")
    if (early := until - _logged_at(room, SLEEP)) > micros(_CLOCK_ERROR * room.lease_seconds):
        raise RuleViolation(f"it ended its sleep {early / SECOND:.1f} s early")


async def _waiting(room: TestRoom, task: Task, what: str) -> None:
    await _until(
        room, task, lambda: task.state == "waiting", f"give the task up to wait for {what}"
    )


async def _spawned(room: TestRoom, task: Task) -> None:
    what = f"spawn {len(CHILDREN)} children"
    await _until(room, task, lambda: len(task.children) >= len(CHILDREN), what)
    if task.children.keys() != set(CHILDREN.values()):
        raise RuleViolation(f"its children are {[*task.children]}, not {[*CHILDREN.values()]}")
    for child in map(room.state.tasks.__getitem__, task.children):
        if (child.name, child.ack, child.payload) != ("part", "auto", GO):
            wanted = f"the name 'part', ack 'auto' and the payload {encode(GO).decode()}"
            raise RuleViolation(f"its child {child.id!r} does not have {wanted}")


async def _finished(room: TestRoom, task: Task) -> None:
    """Runs the children that are left, the last first, and judges how the handler ends."""
    await _spawned(room, task)
    for child in reversed(CHILDREN.values()):
        if room.state.tasks[child].state == "open":
            await _waiting(room, task, f"its child {child!r}")
            _run_child(room, child)
    await _until(room, task, lambda: task.state == "completed", "complete the task")
    if missing := [step for step in (SIGNAL, DONE, "second") if not _has(task, step)]:
        raise RuleViolation(f"it did not log the step {missing[0]!r}")
    if "second" not in room.monitor.worked:
        raise RuleViolation("it completed the task with no work on step 'second'")
    result = {"signal": GO, "parts": [f"made by {child}" for child in CHILDREN.values()]}
    if canonical(task.result) != canonical(result):
        got, wanted = (encode(each).decode() for each in (task.result, result))
        raise RuleViolation(f"its result is {got}, not {wanted}")


@role.check("gives its task up to wait, and logs each wait by its name", "A9")
async def _runs_through(room: TestRoom) -> None:
    length = room.lease_seconds / 2
    task = _announce(room, length)
    await _until(room, task, lambda: _has(task, TIMER), f"log the step {TIMER!r}")
    if not _has(task, "first") or "first" not in room.monitor.worked:
        raise RuleViolation("it went to sleep before it had done the step 'first'")
    try:
        end = parse_time(str(task.steps[TIMER].result))
    except ValueError:
        raise RuleViolation(f"the result of {TIMER!r} is no RFC 3339 time") from None
    began, error = end - micros(length), micros(_CLOCK_ERROR * room.lease_seconds)
    if not _logged_at(room, "first") - error <= began <= _logged_at(room, TIMER) + error:
        raise RuleViolation(f"its sleep of {length:g} s ends at {format_time(end)}")
    await _slept(room, task, end)
    await _waiting(room, task, "the signal")
    _signal(room)
    await _finished(room, task)


@role.check("ends a sleep at the time that another worker logged", "A9")
async def _inherits_sleep(room: TestRoom) -> None:
    end = after(room, room.lease_seconds)
    task, token = _begun_by_rival(room, end)
    room.post("rival", "lease.release", token=token, refund=True)
    await _slept(room, task, parse_time(end))


@role.check("sleeps on when it is woken early", "A9")
async def _is_woken_early(room: TestRoom) -> None:
    end = after(room, LONG / 2)
    task, token = _begun_by_rival(room, end)
    room.post("rival", "task.wait", token=token, seconds=0)
    await _waiting(room, task, "the end of its sleep")
    if _has(task, SLEEP):
        await _slept(room, task, parse_time(end))
    wakes = task.wait and task.wait.until
    # A wait in `seconds` counts from its entry, so it ends a little later than it was meant to.
    if not wakes or wakes > parse_time(end) + micros(room.lease_seconds):
        raise RuleViolation(f"its task.wait does not wake the task when its sleep ends, at {end}")


@role.check("replays another worker's history without repeating it", "A9")
async def _inherits_history(room: TestRoom) -> None:
    known = next(iter(CHILDREN.values()))
    task = _spawned_by_rival(room, known)
    _run_child(room, known)
    _signal(room, {"colour": "red"})  # not for this handler, which receives only one
    await _finished(room, task)
    for judged in room.said(wire.TaskAnnounce):
        if isinstance(judged.message, wire.TaskAnnounce) and judged.message.task_id == known:
            raise RuleViolation(f"it announced its child {known!r}, which the room knew")


@role.check("waits again for a child that is not over", "A9")
async def _inherits_children(room: TestRoom) -> None:
    task = _spawned_by_rival(room, *CHILDREN.values())
    _run_child(room, CHILDREN["a"])
    await _finished(room, task)
