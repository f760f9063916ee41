"""An operator's cancel, retry and dismiss (rules T13, T14, T20)."""

from roomlog.protocol.messages import TaskCancel, TaskDismiss, TaskRetry
from roomlog.protocol.model import FAILED_STATES, FINISHED_STATES, KeptStep, Task
from roomlog.protocol.rules import space, task_states
from roomlog.protocol.rules.task_states import refuse, refuse_unknown
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Verdict


def cancel(room: RoomState, sender: str, message: TaskCancel) -> Verdict:
    task = room.tasks.get(message.task_id)
    if task is None:
        return refuse_unknown(room, message.task_id)
    stopped = [each for each in task_states.tree(room, task) if each.state not in FINISHED_STATES]
    if not stopped:
        return refuse(room, "wrong_state", task, f"is already {task.state}")
    reason = space.charge_error(room, task, message.reason)
    why = f"cancelled by {sender}" + (f": {reason}" if reason else "")
    brief = why[: space.SHORT_ERROR]  # a snapshot has a copy for each descendant
    for each in stopped:
        task_states.end_lease(room, each, "revoked", "cancelled")
        task_states.move(room, each, "cancelled")
        each.error, each.died_of = (why, None) if each is task else (brief, "ancestor")
    task_states.pass_on(room, stopped)
    return room.accept(task_id=task.id, state=task.state)


def retry(room: RoomState, sender: str, message: TaskRetry) -> Verdict:
    task = room.tasks.get(message.task_id)
    if task is None:
        return refuse_unknown(room, message.task_id)
    if task.state not in FAILED_STATES and task.state not in ("parked", "backoff"):
        return refuse(room, "wrong_state", task, f"is {task.state}, so there is nothing to retry")
    if message.last_token not in (None, task.history[-1].token if task.history else 0):
        return refuse(room, "stale_attempt", task, "has run again since the sender looked")
    if failed := task_states.failed_dependencies(room, task):
        detail = f"it depends on {failed[0]}, which failed; retry that first"
        return room.refuse("dependency_failed", detail, missing=failed)
    if ancestor := task_states.cancelled_ancestor(room, task):
        detail = f"it is part of {ancestor.id}, which is cancelled; retry that"
        return room.refuse("dependency_failed", detail, missing=(ancestor.id,))
    named = (*message.succeeded, *sorted(message.results or ()), *message.redo)
    if unknown := tuple(name for name in named if name not in task.steps):
        return room.refuse("missing_evidence", f"no step {unknown[0]} was logged", missing=unknown)
    _settle_steps(task, sender, message)
    room.charge(task)
    for each in task_states.revive(room, task):
        each.attempts, each.error = 0, None
        for attempt in each.history:
            attempt.counted = False
    return room.accept(task_id=task.id, state=task.state)


def dismiss(room: RoomState, sender: str, message: TaskDismiss) -> Verdict:
    task = room.tasks.get(message.task_id)
    if task is None:
        return refuse_unknown(room, message.task_id)
    if task.state not in FAILED_STATES:
        return refuse(room, "wrong_state", task, f"is {task.state}; only a failure is dismissed")
    task.dismissed = True
    return room.accept(task_id=task.id, state=task.state)


def _settle_steps(task: Task, sender: str, message: TaskRetry) -> None:
    results, succeeded = message.results or {}, set(message.succeeded)
    for name, step in task.steps.items():
        if name in results:
            task.steps[name] = KeptStep("succeeded", sender, results[name])
        elif name in succeeded and step.status != "succeeded":
            task.steps[name] = KeptStep("succeeded", sender)
        elif task.state == "parked" and step.status == "started":
            task.steps[name] = KeptStep("failed", sender)
    if message.redo:
        for name in message.redo:
            task.steps.pop(name, None)
        dropped = {None, *message.redo}  # a late completion would skip the steps to redo
        task.late_results = tuple(late for late in task.late_results if late.step not in dropped)
