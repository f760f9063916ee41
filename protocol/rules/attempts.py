"""One attempt at a task: its steps, its end, and what comes too late (T5 to T8, T15, T16, T19)."""

from roomlog.protocol.messages import (
    MAX_INTEGER,
    LeaseRelease,
    Message,
    TaskComplete,
    TaskFail,
    TaskStep,
    TaskUpdate,
)
from roomlog.protocol.model import Attempt, Ending, KeptLateResult, KeptStep, Task
from roomlog.protocol.rules import space, task_states
from roomlog.protocol.state import TASK_BACKOFF, RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Verdict

MAX_STEPS = {1: 1000, 2: 10_000}  # by protocol
MAX_LATE_RESULTS = 1000
MAX_BACKOFF = 60 * SECOND
_MAX_DIGEST = 16


def step(room: RoomState, sender: str, message: TaskStep) -> Verdict:
    task = task_of(room, message)
    if task is None:
        return refuse_token(room)
    if (refusal := refuse_step(room, task, message.step)) is not None:
        return refusal
    arguments = None
    if room.protocol > 1:
        if message.status == "started":
            arguments = digest_in(message.result)
        elif message.step in task.steps:
            arguments = task.steps[message.step].arguments
    logged = KeptStep(
        message.status, sender, message.result, message.result_ref, message.usage or None, arguments
    )
    log_step(room, task, message.step, logged)
    if message.usage:
        for each in (task, *task_states.ancestors(room, task)):
            for unit, amount in message.usage.items():
                each.usage[unit] = min(each.usage.get(unit, 0) + amount, MAX_INTEGER)
    return Verdict(room.entry_id, True, "applied", task_id=task.id, state=task.state)


def digest_in(result: object) -> str | None:
    """The digest of a step's arguments, if its start gave one. No verdict depends on it."""
    found = result.get("arguments") if isinstance(result, dict) else None
    return found if isinstance(found, str) and len(found) <= _MAX_DIGEST else None


def refuse_step(room: RoomState, task: Task, name: str) -> Verdict | None:
    if _succeeded(task, name):
        return room.refuse("already_succeeded", f"step {name} has already succeeded")
    if name not in task.steps and len(task.steps) >= MAX_STEPS[room.protocol]:
        return room.refuse_full("steps a task", MAX_STEPS[room.protocol])
    return None


def log_step(room: RoomState, task: Task, name: str, logged: KeptStep) -> None:
    task.steps[name] = logged
    room.charge(task)
    if task.late_results and logged.status == "succeeded":
        task.late_results = tuple(late for late in task.late_results if late.step != name)


def update(room: RoomState, sender: str, message: TaskUpdate) -> Verdict:
    task = task_of(room, message)
    if task is None:
        return refuse_token(room)
    if message.sequence is not None:
        if message.sequence <= task.update_sequence:
            return task_states.refuse(room, "already_exists", task, "has sent this update before")
        task.update_sequence = message.sequence
    room.size += room.entry_size - task.update_size
    task.update, task.update_size = message.payload, room.entry_size
    return room.accept(task_id=task.id, state=task.state)


def complete(room: RoomState, sender: str, message: TaskComplete) -> Verdict:
    task = task_of(room, message)
    if task is None:
        return refuse_token(room)
    if task.required_steps and (
        missing := tuple(name for name in task.required_steps if not _succeeded(task, name))
    ):
        detail = f"required steps have not succeeded: {', '.join(missing[:10])}"
        return room.refuse("missing_evidence", detail, missing=missing)
    task.result, task.result_ref = message.result, message.result_ref
    room.charge(task)
    task_states.end_lease(room, task, "released", "completed")
    task_states.complete(room, task)
    return Verdict(room.entry_id, True, "applied", task_id=task.id, state=task.state)


def fail(room: RoomState, sender: str, message: TaskFail) -> Verdict:
    task = task_of(room, message)
    if task is None:
        return refuse_token(room)
    task_states.end_lease(room, task, "released", "failed")
    task.error = task.history[-1].error = space.charge_error(room, task, message.error)
    if message.park:
        task_states.move(room, task, "parked")
    elif not message.retry:
        task_states.give_up(room, task, "dead", task.error, "failure")
    elif task.attempts >= task.max_attempts:
        task_states.give_up(room, task, "dead", task.error, "attempts")
    else:
        task_states.move(room, task, "backoff")
        backoff = min(SECOND << (task.attempts - 1), MAX_BACKOFF)
        room.set_deadline(TASK_BACKOFF, task.id, room.clock + backoff)
    return room.accept(task_id=task.id, state=task.state)


def lose_lease(room: RoomState, task: Task, ending: Ending, refunded: bool) -> None:
    """The task's claim or lease ends with no word on the work."""
    task_states.end_lease(room, task, ending, ending)
    if task.state == "running" and refunded:
        refund(task, task.history[-1])
    if task.state == "running" and task.attempts >= task.max_attempts:
        error = f"attempt {task.attempts} of {task.max_attempts} ended with its lease {ending}"
        if ending == "lapsed" and room.protocol > 1:
            # Death is final, so a holder that an outage cut off has a moment to ask for a refund.
            task.error = error
            task_states.move(room, task, "backoff")
            room.set_deadline(TASK_BACKOFF, task.id, room.clock + room.settings.liveness_timeout)
        else:
            task_states.give_up(room, task, "dead", error, "attempts")
        return
    if task.state == "claimed" and ending == "lapsed" and room.protocol > 1:
        task.requeued = room.position
        task.demoted_to = room.ready.lowest_priority(at_most=task.priority)
    task_states.move(room, task, "open")


def end_backoff(room: RoomState, task_id: str) -> None:
    task = room.tasks[task_id]
    if task.attempts >= task.max_attempts:
        task_states.give_up(room, task, "dead", task.error, "attempts")
    else:
        task_states.move(room, task, "open")


def keep_late(room: RoomState, sender: str, message: Message) -> bool:
    """Take what is worth keeping from a former holder's refused message."""
    task = task_of(room, message)
    if task is None or task.state == "completed":
        return False
    attempt = next(past for past in task.history if past.token == message.token)
    if attempt.holder != sender:
        return False
    if isinstance(message, LeaseRelease):
        if not (message.refund and attempt.outcome == "lapsed" and attempt.counted):
            return False
        if task.state == "dead" and room.protocol > 1:
            return False
        was_dying = task.state == "backoff" and task.attempts >= task.max_attempts
        refund(task, attempt)
        if was_dying:
            task.error = None
            task_states.move(room, task, "open")
        elif task.died_of == "attempts":
            task_states.revive(room, task)
        return True
    if isinstance(message, TaskComplete):
        late = KeptLateResult(sender, None, message.result, message.result_ref)
    elif isinstance(message, TaskStep) and message.status == "succeeded":
        late = KeptLateResult(sender, message.step, message.result, message.result_ref)
    else:
        return False
    if (
        len(task.late_results) >= MAX_LATE_RESULTS
        or not space.fits(room, space.WORK_IN_HAND)
        or (late.step is not None and _succeeded(task, late.step))
        or any(kept.step == late.step for kept in task.late_results)
    ):
        return False
    task.late_results += (late,)
    room.charge(task)
    return True


def task_of(room: RoomState, message: Message) -> Task | None:
    task = room.task_of_token.get(message.token or 0)
    return task if task is not None and message.task_id in (None, task.id) else None


def refuse_token(room: RoomState) -> Verdict:
    return room.refuse("stale_token", "the token is not this task's")


def _succeeded(task: Task, name: str) -> bool:
    return name in task.steps and task.steps[name].status == "succeeded"


def refund(task: Task, attempt: Attempt) -> None:
    attempt.counted = False
    task.attempts -= 1
