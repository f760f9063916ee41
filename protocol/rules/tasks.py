"""Announcing a task, and forgetting it (rules T1, T12, T18)."""

from roomlog.protocol.codec import canonical
from roomlog.protocol.messages import TaskAnnounce
from roomlog.protocol.model import FINISHED_STATES, Task
from roomlog.protocol.rules import space, task_states
from roomlog.protocol.state import FORGET_TASK, TASK_EXPIRY, RoomState
from roomlog.protocol.times import parse_time
from roomlog.protocol.verdicts import Verdict

MAX_ANCESTORS = 32
_COMPARED_AS_SETS = ("capabilities", "required_steps", "depends_on", "after", "resources")


def announce(room: RoomState, sender: str, message: TaskAnnounce) -> Verdict:
    parent = None
    if message.parent is not None:
        parent = room.task_of_token.get(message.token or 0)
        if parent is None or parent.id != message.parent:
            return room.refuse("stale_token", "the token is not the parent's")
    if (task := room.tasks.get(message.task_id)) is not None:
        return _announce_again(room, task, message, parent)
    depends_on = message.depends_on and tuple(dict.fromkeys(message.depends_on))
    before = tuple(dict.fromkeys(depends_on + message.after)) if message.after else depends_on
    if before and (unknown := tuple(name for name in before if name not in room.tasks)):
        detail = f"it depends on {unknown[0]}, which the room does not know"
        return room.refuse("unknown_task", detail, missing=unknown)
    if parent is not None and len(task_states.ancestors(room, parent)) >= MAX_ANCESTORS:
        return room.refuse_full("levels below a root task", MAX_ANCESTORS)
    if len(room.tasks) >= room.settings.limits.tasks:
        return room.refuse_full("tasks", room.settings.limits.tasks)
    room.tasks[message.task_id] = task = Task(
        message.task_id,
        room.position,
        sender,
        room.clock,
        message.payload,
        message.capabilities,
        message.required_steps,
        depends_on,
        message.resources,
        message.max_attempts,
        message.ack,
    )
    task.name, task.after, task.payload_ref = message.name, message.after, message.payload_ref
    task.priority, task.meta = _priority(message, parent), message.meta
    room.charge(task)
    if parent is not None:
        task.parent, parent.children[task.id] = parent.id, None
        if message.meta is None and parent.meta is not None:
            task.meta, extent = parent.meta, space.extent(parent.meta)
            task.size += extent
            room.size += extent
    if message.start_at is not None:
        task.start_at, task.start = parse_time(message.start_at), room.deadline_of(message.start_at)
    if message.expires_at is not None:
        room.set_deadline(TASK_EXPIRY, task.id, room.deadline_of(message.expires_at))
    if before:
        _enter_behind_dependencies(room, task, [room.tasks[name] for name in before])
    else:
        task_states.enter(room, task, task_states.starting_state(room, task))
    return Verdict(room.entry_id, True, "applied", task_id=task.id, state=task.state)


def forget(room: RoomState, task_id: str) -> None:
    tree = task_states.tree(room, room.tasks[task_id])
    if any(_is_needed(room, task) for task in tree):
        room.forget_later(FORGET_TASK, task_id)
        return
    for task in tree:
        del room.tasks[task.id]
        room.size -= task.size + task.update_size + task.wait_size
        for attempt in task.history:
            del room.task_of_token[attempt.token]
        for name in task.depends_on + task.after:
            if name in room.tasks:
                room.tasks[name].dependants.pop(task.id, None)


def _is_needed(room: RoomState, task: Task) -> bool:
    return (
        task.state not in FINISHED_STATES
        or any(room.tasks[name].state not in FINISHED_STATES for name in task.dependants)
        or bool(room.waits.sources(("task", task.id)))
    )


def _announce_again(
    room: RoomState, task: Task, message: TaskAnnounce, parent: Task | None
) -> Verdict:
    same_value = canonical(task.payload) == canonical(message.payload)
    if not same_value or task.payload_ref != message.payload_ref:
        return task_states.refuse(
            room, "already_exists", task, "was announced with another payload"
        )
    if (task.name, task.parent) != (message.name, message.parent):
        why = "was announced with another name or parent"
        return task_states.refuse(room, "already_exists", task, why)
    verdict = room.accept(task_id=task.id, state=task.state)
    if room.protocol > 1:
        same = {
            name: {*getattr(task, name)} == {*getattr(message, name)} for name in _COMPARED_AS_SETS
        }
        same["max_attempts"] = task.max_attempts == message.max_attempts
        same["ack"] = task.ack == message.ack
        same["priority"] = task.priority == _priority(message, parent)
        same["start_at"] = task.start_at == (message.start_at and parse_time(message.start_at))
        verdict.differs = tuple(sorted(name for name in same if not same[name]))
    return verdict


def _priority(message: TaskAnnounce, parent: Task | None) -> int:
    if message.priority is not None:
        return message.priority
    return 0 if parent is None else parent.priority


def _enter_behind_dependencies(room: RoomState, task: Task, dependencies: list[Task]) -> None:
    for dependency in dependencies:
        dependency.dependants[task.id] = None
    must_complete = set(task.depends_on)
    task.waiting_on = tuple(
        other.id
        for other in dependencies
        if other.state not in (("completed",) if other.id in must_complete else FINISHED_STATES)
    )
    if failed := task_states.failed_dependencies(room, task):
        task_states.enter(room, task, "dead")
        task_states.record_failed_dependency(task, room.tasks[failed[0]])
    else:
        task_states.enter(room, task, task_states.starting_state(room, task))
