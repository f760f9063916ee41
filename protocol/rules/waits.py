"""A task that waits without a worker, and the signals that it can wait for (rules W1 to W4)."""

from collections.abc import Container

from roomlog.protocol.messages import TaskReceive, TaskSignal, TaskWait
from roomlog.protocol.model import FINISHED_STATES, KeptStep, Signal, Task, Wait
from roomlog.protocol.rules import attempts, task_states
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import micros
from roomlog.protocol.verdicts import Code, Verdict

MAX_SIGNALS = 1000  # of one name, not yet received


def wait(room: RoomState, sender: str, message: TaskWait) -> Verdict:
    task = attempts.task_of(room, message)
    if task is None:
        return attempts.refuse_token(room)
    if (refusal := _refuse_subjects(room, task, message)) is not None:
        return refusal
    tasks = tuple(dict.fromkeys(message.tasks))
    unfinished = {name: None for name in tasks if room.tasks[name].state not in FINISHED_STATES}
    needed = (message.quorum or len(tasks)) - (len(tasks) - len(unfinished))
    task.wait = Wait(
        tasks, unfinished, needed, message.signals, message.decisions, message.barriers
    )
    if message.until is not None:
        task.wait.until = room.deadline_of(message.until)
    elif message.seconds is not None:
        task.wait.until = room.clock + micros(message.seconds)
    room.size += room.entry_size - task.wait_size
    task.wait_size = room.entry_size
    room.waits.point(task.id, task.wait.subjects)
    task_states.end_lease(room, task, "released", "waited")
    attempts.refund(task, task.history[-1])
    task_states.move(room, task, "open" if _is_over(room, task, task.wait) else "waiting")
    return room.accept(task_id=task.id, state=task.state)


def signal(room: RoomState, sender: str, message: TaskSignal) -> Verdict:
    task = room.tasks.get(message.task_id)
    if task is None:
        return task_states.refuse_unknown(room, message.task_id)
    if task.state in FINISHED_STATES:
        return task_states.refuse(room, "wrong_state", task, f"is already {task.state}")
    kept = task.signals.setdefault(message.signal, [])
    if len(kept) >= MAX_SIGNALS:
        return room.refuse_full("unreceived signals of one name", MAX_SIGNALS)
    kept.append(Signal(sender, message.payload, message.payload_ref))
    room.charge(task)
    if task.state == "waiting" and task.wait is not None and message.signal in task.wait.signals:
        task_states.move(room, task, "open")
    return room.accept(task_id=task.id, state=task.state)


def receive(room: RoomState, sender: str, message: TaskReceive) -> Verdict:
    task = attempts.task_of(room, message)
    if task is None:
        return attempts.refuse_token(room)
    if (refusal := attempts.refuse_step(room, task, message.step)) is not None:
        return refusal
    if (kept := task.signals.get(message.signal)) is None:
        return room.refuse("no_signal", f"task {task.id} has no signal {message.signal}")
    oldest = kept.pop(0)
    if not kept:
        del task.signals[message.signal]
    step = KeptStep("succeeded", oldest.by, oldest.packed_payload, oldest.payload_ref)
    attempts.log_step(room, task, message.step, step)
    return room.accept(task_id=task.id, state=task.state, steps={message.step: step.shown()})


def _refuse_subjects(room: RoomState, task: Task, message: TaskWait) -> Verdict | None:
    kinds: tuple[tuple[Code, str, tuple[str, ...], Container[str]], ...] = (
        ("unknown_task", "task", message.tasks, room.tasks),
        ("unknown_proposal", "proposal", message.decisions, room.decisions),
        ("unknown_barrier", "barrier", message.barriers, room.barriers),
    )
    for code, kind, names, known in kinds:
        if unknown := tuple(name for name in dict.fromkeys(names) if name not in known):
            return room.refuse(code, f"the room knows no {kind} {unknown[0]}", missing=unknown)
    for own in (task, *task_states.ancestors(room, task)):
        if own.id in message.tasks:
            whom = "itself" if own is task else f"{own.id}, which it is part of"
            return room.refuse("not_allowed", f"task {task.id} cannot wait for {whom}")
    return None


def _is_over(room: RoomState, task: Task, wait: Wait) -> bool:
    return (
        (bool(wait.tasks) and wait.needed <= 0)
        or (wait.until is not None and wait.until <= room.clock)
        or any(name in task.signals for name in wait.signals)
        or any(room.decisions[name].state in ("committed", "failed") for name in wait.decisions)
        or any(room.barriers[name].state in ("released", "aborted") for name in wait.barriers)
    )
