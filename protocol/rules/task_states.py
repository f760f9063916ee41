"""How a task moves between states, and what that does to the tasks behind it (T9 to T11, W2)."""

from heapq import heappop, heappush
from typing import Literal

from roomlog.protocol.model import FAILED_STATES, FINISHED_STATES, Ending, Task, TaskState
from roomlog.protocol.rules import lease_table
from roomlog.protocol.state import (
    FORGET_TASK,
    TASK_BACKOFF,
    TASK_EXPIRY,
    TASK_TURN,
    TASK_WAKE,
    RoomState,
)
from roomlog.protocol.verdicts import Code, Event, Verdict

# Staying put is never a move. The table in the spec is checked against this one.
MOVES: dict[TaskState, tuple[TaskState, ...]] = {
    "blocked": ("open", "waiting", "dead", "cancelled", "expired"),
    "open": ("claimed", "running", "cancelled", "expired"),
    "claimed": ("open", "running", "cancelled", "expired"),
    "running": ("open", "waiting", "backoff", "parked", "completed", "dead", "cancelled"),
    "waiting": ("open", "cancelled", "expired"),
    "backoff": ("open", "dead", "cancelled"),
    "parked": ("open", "cancelled"),
    "completed": (),
    "dead": ("open", "waiting", "blocked"),
    "cancelled": ("open", "waiting", "blocked"),
    "expired": ("open", "waiting", "blocked"),
}
_EVENTS = {state: f"task.{state}" for state in MOVES}


def move(room: RoomState, task: Task, state: TaskState) -> None:
    old = task.state
    assert state in MOVES[old], f"a task cannot go from {old} to {state}"
    if old == "open":
        if task.passed_over:
            room.deadlines.discard((TASK_TURN, task.id))
        room.ready.remove(task)
    elif old == "waiting":
        room.deadlines.discard((TASK_WAKE, task.id))
    elif old == "backoff":
        room.deadlines.discard((TASK_BACKOFF, task.id))
    elif old in FAILED_STATES:
        room.forgetting.discard((FORGET_TASK, task.id))
        task.error = task.died_of = None
        task.dismissed = False
    enter(room, task, state)


def enter(room: RoomState, task: Task, state: TaskState) -> None:
    task.state = state
    task.changed = room.clock
    room.events.append(Event(_EVENTS[state], task.id))
    if state == "open":
        room.ready.add(task)
    elif state == "running":
        room.deadlines.discard((TASK_EXPIRY, task.id))
    elif state == "waiting":
        if (until := task.start if task.wait is None else task.wait.until) is not None:
            room.set_deadline(TASK_WAKE, task.id, until)
    elif state in FINISHED_STATES:
        room.deadlines.discard((TASK_EXPIRY, task.id))
        if task.parent is None:  # a tree is forgotten with its root
            room.forget_later(FORGET_TASK, task.id)
        if task.wait is not None:
            task.wait = None
            room.waits.point(task.id, ())
        if room.on_finished is not None:
            room.on_finished(task)


def starting_state(room: RoomState, task: Task) -> TaskState:
    """Where a task goes when it is announced, revived or rid of its last dependency."""
    if task.waiting_on:
        return "blocked"
    return "waiting" if task.start > room.clock else "open"


def end_lease(room: RoomState, task: Task, ending: Ending, outcome: str) -> None:
    """End the task's claim or lease, if it has one, leaving its state to the caller."""
    if task.request is not None:
        lease_table.remove(room, room.leases[task.request], ending)
        task.request = None
        if task.state == "running":
            task.history[-1].outcome = outcome


def complete(room: RoomState, task: Task) -> None:
    move(room, task, "completed")
    task.late_results, task.error = (), None
    pass_on(room, [task])


def give_up(
    room: RoomState,
    task: Task,
    state: TaskState,
    error: str | None,
    died_of: Literal["attempts", "failure"] | None = None,
) -> None:
    move(room, task, state)
    task.error, task.died_of = error, died_of
    pass_on(room, [task])


def pass_on(room: RoomState, finished: list[Task]) -> None:
    """Tell the dependants and waiters of tasks that have just finished, and so on down."""
    for cause in finished:
        for name in cause.dependants:
            dependant = room.tasks[name]
            if cause.state == "completed" or cause.id not in dependant.depends_on:
                dependant.waiting_on = tuple(n for n in dependant.waiting_on if n != cause.id)
                if dependant.state == "blocked" and not dependant.waiting_on:
                    move(room, dependant, starting_state(room, dependant))
            elif dependant.state == "blocked":
                move(room, dependant, "dead")
                record_failed_dependency(dependant, cause)
                finished.append(dependant)
        for name in room.waits.sources(("task", cause.id)):
            waiter = room.tasks[name]
            wait = waiter.wait
            if waiter.state == "waiting" and wait is not None and cause.id in wait.unfinished:
                del wait.unfinished[cause.id]
                wait.needed -= 1
                if not wait.needed:
                    move(room, waiter, "open")


def wake_waiters(room: RoomState, subject: tuple[str, str]) -> None:
    """A decision or a barrier has ended."""
    for name in room.waits.sources(subject):
        if room.tasks[name].state == "waiting":
            move(room, room.tasks[name], "open")


def wake_on_time(room: RoomState, task_id: str) -> None:
    move(room, room.tasks[task_id], "open")


def record_failed_dependency(task: Task, dependency: Task) -> None:
    task.error = f"it depends on {dependency.id}, which is {dependency.state}"
    task.died_of = "dependency"


def failed_dependencies(room: RoomState, task: Task) -> tuple[str, ...]:
    """Those that failed, and those since forgotten: a new task with the same id is another task."""
    return tuple(
        name
        for name in task.waiting_on
        if (other := room.tasks.get(name)) is None
        or other.state in FAILED_STATES
        or task.id not in other.dependants
    )


def revive(room: RoomState, task: Task) -> list[Task]:
    """The task and those that come back with it (T10, T14).

    They go in the order of their announcements, so that each sees the new state of its ancestors
    and of all that it could wait on.
    """
    revived = []
    with_it = (each for each in tree(room, task) if each is task or each.died_of == "ancestor")
    due = sorted((each.position, each.id) for each in with_it)
    while due:
        each = room.tasks[heappop(due)[1]]
        if each.state in FAILED_STATES:
            if failed_dependencies(room, each) or cancelled_ancestor(room, each):
                continue
            _wait_again(room, each)
        elif each is not task:
            continue
        move(room, each, starting_state(room, each))
        revived.append(each)
        for name in each.dependants:
            if room.tasks[name].died_of == "dependency":
                heappush(due, (room.tasks[name].position, name))
    return revived


def _wait_again(room: RoomState, task: Task) -> None:
    """A task that it only had to come after may itself have been revived since it ended."""
    for name in task.after:
        other = room.tasks.get(name)
        unfinished = other and task.id in other.dependants and other.state not in FINISHED_STATES
        if unfinished and name not in task.waiting_on:
            task.waiting_on += (name,)


def expire(room: RoomState, task_id: str) -> None:
    task = room.tasks[task_id]
    end_lease(room, task, "revoked", "expired")
    give_up(room, task, "expired", "nobody was granted it before its deadline")


def ancestors(room: RoomState, task: Task) -> list[Task]:
    """Its parent first."""
    found = []
    while task.parent is not None:
        task = room.tasks[task.parent]
        found.append(task)
    return found


def cancelled_ancestor(room: RoomState, task: Task) -> Task | None:
    return next((each for each in ancestors(room, task) if each.state == "cancelled"), None)


def tree(room: RoomState, task: Task) -> list[Task]:
    """The task and all its descendants, each after its parent."""
    found = [task]
    for each in found:
        found += [room.tasks[name] for name in each.children]
    return found


def refuse(room: RoomState, code: Code, task: Task, why: str) -> Verdict:
    return room.refuse(code, f"task {task.id} {why}", task_id=task.id, state=task.state)


def refuse_unknown(room: RoomState, task_id: str) -> Verdict:
    return room.refuse("unknown_task", f"the room knows no task {task_id}")
