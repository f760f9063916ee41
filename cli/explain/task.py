"""Why a task is where it is, and what would move it."""

from roomlog.agents._session.presence import WORKER
from roomlog.agents.frameworks.questions import PREFIX as QUESTION
from roomlog.agents.values import compose
from roomlog.cli.describe import (
    awaited,
    brief,
    brief_or_size,
    by_state,
    count,
    duration,
    listed,
    shorten,
)
from roomlog.cli.explain import remedies
from roomlog.cli.explain.base import (
    MOST_LISTED,
    Explanation,
    add_obstacles,
    in_the_way,
    outlook,
    presence,
    revocation,
    time_until,
)
from roomlog.cli.explain.waits import all_awaited, awaited_tasks, deadlocked
from roomlog.protocol.entry import message_id
from roomlog.protocol.indexes.ready_tasks import priority_in_line, rank
from roomlog.protocol.messages import TaskAck
from roomlog.protocol.model import Task
from roomlog.protocol.rules import space
from roomlog.protocol.rules.task_states import ancestors, failed_dependencies
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.views import children_by_state, wait_view

_MOST_CAUSES = 3


def explain_task(state: RoomState, task: Task, now: int, *, deep: bool = True) -> Explanation:
    """With `deep`, it goes on to the tasks that this one waits for."""
    found = Explanation("task", task.id, task.state)
    error = f": {shorten(task.error, 300)}" if task.error else ""
    match task.state:
        case "open":
            text = _open(found, state, task, now)
        case "blocked":
            text = f"waits for {listed(task.waiting_on)}"
        case "waiting":
            text = _waiting(found, state, task, now)
        case "claimed" | "running":
            text = _held(found, state, task, now)
        case "completed":
            result = brief_or_size(task.result, task.result_ref, 200)
            text = f"was completed by {task.history[-1].holder}: {result}"
        case "backoff" if task.attempts >= task.max_attempts:
            text = f"lost its last attempt, and dies unless its holder was only cut off{error}"
            found.suggest("To reopen it now, with fresh attempts", remedies.retry(task.id))
        case "backoff":
            text = f"failed attempt {task.attempts} of {task.max_attempts}, and will reopen{error}"
            found.suggest("To reopen it now, with fresh attempts", remedies.retry(task.id))
        case "parked":
            text = f"is parked until a person has looked{error}"
            _parked(found, state, task)
        case _:
            text = f"is {task.state}{' and dismissed' if task.dismissed else ''}{error}"
            _failed(found, state, task)
            if state.protocol > 1 and task.state != "cancelled" and not task.dismissed:
                found.suggest("If it needs nobody's attention", remedies.dismiss(task.id))
    if deep and awaited_tasks(task):
        text += _add_causes(found, state, task, now)
    found.headline = f"task {task.id} {text}"
    if found.remedies and state.size > state.max_bytes * 0.9:
        used = f"{state.size:,} of its {state.max_bytes:,} bytes"
        found.details.append(f"the room has used {used}: a retry or a signal may be refused")
    if task.parent is not None:
        found.details.append(f"it is part of task {shorten(task.parent)}")
    if task.children:
        found.details.append(f"its children: {by_state(children_by_state(state, task))}")
    if task.signals:
        found.details.append(f"it has not received signal {listed(task.signals)}")
    if task.state != "completed":
        if task.update is not None:
            found.details.append(f"its last update: {brief(task.update, 200)}")
        found.details += _past(task)
    return found


def _past(task: Task) -> list[str]:
    lines = [
        f"{attempt.holder}'s attempt: {attempt.outcome}"
        + (f" ({shorten(attempt.error, 200)})" if attempt.error else "")
        for attempt in task.history[-MOST_LISTED:]
        if attempt.outcome not in ("running", "waited")
    ]
    steps = dict.fromkeys(task.required_steps, "not started")
    steps |= {name: f"{step.status} ({step.by})" for name, step in task.steps.items()}
    lines += [f"step {name}: {status}" for name, status in steps.items()][:MOST_LISTED]
    late = (f"{each.by} sent a result too late, which is kept" for each in task.late_results)
    return lines + list(dict.fromkeys(late))


def _open(found: Explanation, state: RoomState, task: Task, now: int) -> str:
    since = f"has been open for {duration(max(0, now - task.changed) / SECOND)}"
    if leases := in_the_way(state, task.resources, "exclusive", state.position + 1):
        add_obstacles(found, state, leases, now)
        return f"{since}: it needs {listed(task.resources)}, and {leases[0].holder} is in the way"
    if task.resources and (first := state.ready.yields_to(task.resources, rank(task))):
        found.suggest(f"To give up {shorten(first.id)}", _cancel(state, first))
        return f"{since}: task {first.id} was passed over for its resources, and has right of way"
    if task.ack == "producer" and not state.is_live(task.producer, now) and not state.coordinator:
        found.details.append(
            f"only its producer can ack a claim; {presence(state, task.producer, now)}"
        )
    live = {name: each for name, each in state.members.items() if state.is_live(name, now)}
    workers = [name for name, member in live.items() if WORKER in member.capabilities]
    if task.name is not None:
        workers = [name for name, member in live.items() if task.name in member.names]
    able = [name for name in workers if set(task.capabilities) <= set(live[name].capabilities)]
    done = {name for name, step in task.steps.items() if step.status == "succeeded"}
    owed = [name for name in task.required_steps if name not in done]
    if len(owed) <= 1:  # a run of `roomlog work` is one step; with more owed it could only fail
        worker = remedies.work(task.capabilities, next(iter(owed), None), task.name)
        found.suggest("To start a worker for it", worker)
    if full := [name for name in able if space.keys_full(state, name, space.NEW_WORK)]:
        found.details.append(
            f"the idempotency keys of {listed(full)} have reached their limit, which stops claims "
            "until some end; a message with an `expires_at` frees its key sooner"
        )
    if able:
        if task.name is None and all(live[name].names for name in able):
            found.details.append("it has no name, and a pool of named handlers does not take it")
        rivals = (t for t in state.tasks.values() if t.state == "open" and t.name == task.name)
        if urgent := sum(priority_in_line(each) > priority_in_line(task) for each in rivals):
            found.details.append(f"it is behind {count(urgent, 'task')} of higher priority")
        return f"{since}, waiting its turn with {listed(able)}"
    if workers:
        return f"{since}: no live worker offers {listed(task.capabilities)}"
    if task.name is not None:
        return f"{since}: no live worker has the name {shorten(task.name)}"
    return f"{since}: no worker is live"


def _waiting(found: Explanation, state: RoomState, task: Task, now: int) -> str:
    wait = wait_view(state, task, now)
    assert wait is not None
    if task.wait is None:
        return f"waits for its start, at {awaited(wait)}"
    for name in wait.signals[:_MOST_CAUSES]:
        purpose = f"To send {shorten(name)} (add a payload if it takes one)"
        if (asked := _question(task, name)) is not None:
            found.details.append(f"{shorten(name)} asks: {asked}")
            if name.startswith("approval-"):
                purpose = f"To answer {shorten(name)} (add yes or no)"
        found.suggest(purpose, remedies.signal(task.id, name))
    others: list[tuple[str, str, str]]
    others = [("decision", name, state.decisions[name].state) for name in wait.decisions]
    others += [("barrier", name, state.barriers[name].state) for name in wait.barriers]
    for kind, name, its_state in others[:MOST_LISTED]:
        found.details.append(f"{kind} {shorten(name)} is {its_state}; `roomlog why` explains it")
    return f"waits for {awaited(wait)}"


def _question(task: Task, signal: str) -> str | None:
    """What an agent asked, if `signal` is for the answer."""
    if (step := task.steps.get(QUESTION + signal)) is None:
        return None
    asked, update = step.result, task.update
    if isinstance(update, dict) and update.get("signal") == signal and len(update) > 1:
        asked = update  # the same, and at hand even if it is large
    if not isinstance(asked, dict):
        return brief_or_size(asked, step.result_ref, 500)
    if "tool" not in asked:
        return brief(asked.get("value"), 500)
    return f"may {shorten(str(asked['tool']))} run with {brief(asked.get('arguments'), 500)}?"


def _cancel(state: RoomState, task: Task) -> remedies.Action:
    return remedies.cancel(task.id, task.id in state.barriers)


def _held(found: Explanation, state: RoomState, task: Task, now: int) -> str:
    assert task.request is not None
    lease = state.leases[task.request]
    if task.state == "claimed":
        found.details.append(presence(state, task.producer, now))
        found.details.append(f"the claim lapses in {time_until(lease.deadline, now)}")
        ack = compose(TaskAck, in_reply_to=message_id(lease.request))
        found.suggest(f"To ack it for {task.producer}", remedies.post(ack, task.producer))
        return f"is claimed by {lease.holder}, who waits for an ack from {task.producer}"
    found.details.append(outlook(state, lease, now))
    for name, queue in state.limit_queues.items():
        if any(state.leases[request].holder == lease.holder for _, _, request in queue):
            found.details.append(f"{lease.holder} is in the queue for limit {shorten(name)}")
    found.suggest(f"To take it from {lease.holder} and reopen it", revocation(state, lease))
    found.suggest("To give it up", _cancel(state, task))
    running = duration(max(0, now - task.changed) / SECOND)
    attempt = f"attempt {task.attempts} of {task.max_attempts}"
    return f"has been running on {lease.holder} for {running}, {attempt}"


def _parked(found: Explanation, state: RoomState, task: Task) -> None:
    doubtful = [name for name, step in task.steps.items() if step.status == "started"]
    seen = remedies.last_token(task) if doubtful and state.protocol > 1 else None
    if doubtful:
        found.suggest(f"If {listed(doubtful)} did happen", remedies.retry(task.id, doubtful, seen))
    # A signal of the wrong type stays in its step, so a plain retry would park the task again.
    redo = [name for name in task.steps if f"--redo {name}: " in (task.error or "")]
    again = "Once another signal has been sent" if redo else "To try again"
    found.suggest("If it did not" if doubtful else again, remedies.retry(task.id, (), seen, redo))
    found.suggest("To give it up", _cancel(state, task))


def _add_causes(found: Explanation, state: RoomState, task: Task, now: int) -> str:
    """Explains the tasks at the far end of its wait. Returns the end of the headline."""
    if task.id in (stuck := deadlocked(state, [task])):
        places: dict[str, int] = {}
        name = task.id
        while name not in places:
            places[name] = len(places)
            name = next(each for each in awaited_tasks(state.tasks[name]) if each in stuck)
        circle = list(places)[places[name] :]
        found.details.append(f"these wait for each other: {listed(circle, MOST_LISTED)}")
        last = state.tasks[circle[-1]]
        found.suggest(f"To break the circle by giving up {shorten(last.id)}", _cancel(state, last))
        return ", and that wait can never end"
    roots = [
        each
        for each in all_awaited(state, [task])
        if each is not task and (not awaited_tasks(each) or (each.wait and each.wait.signals))
    ]
    for root in roots[:_MOST_CAUSES]:
        cause = explain_task(state, root, now, deep=False)
        found.details.append(cause.headline)
        for remedy in cause.remedies:
            if remedy.actions[0].command != "cancel":  # that would kill this task too
                found.suggest(f"{remedy.purpose} ({shorten(root.id)})", *remedy.actions)
    if len(roots) > _MOST_CAUSES:
        found.details.append(f"and {len(roots) - _MOST_CAUSES:,} more tasks before it")
    return ""


def _failed(found: Explanation, state: RoomState, task: Task) -> None:
    failed = _failures(state, task)
    for each in failed:
        if cancelled := [up for up in ancestors(state, each) if up.state == "cancelled"]:
            top = cancelled[-1]
            found.details.append(f"{each.id} cannot be retried while {top.id} is cancelled")
            _failed(found, state, top)
            return
        for name in failed_dependencies(state, each):
            if name not in state.tasks or each.id not in state.tasks[name].dependants:
                found.details.append(f"{name} has been forgotten: add the work under a new id")
                return
    # One that died only of another's failure comes back with it.
    causes = [
        each
        for each in failed
        if each.died_of != "dependency" or not failed_dependencies(state, each)
    ]
    for cause in causes[:MOST_LISTED]:
        if cause is not task:
            found.details.append(f"task {cause.id} is {cause.state}: {shorten(cause.error or '')}")
    found.suggest("To give it fresh attempts", *(remedies.retry(each.id) for each in causes))


def _failures(state: RoomState, task: Task) -> list[Task]:
    """The task and the failed tasks that it depends on, each after its own dependencies."""
    found, unexplored = {task.id: task}, [task]
    while unexplored:
        for name in failed_dependencies(state, unexplored.pop()):
            if name in state.tasks and name not in found:
                found[name] = state.tasks[name]
                unexplored.append(found[name])
    return sorted(found.values(), key=lambda each: each.position)
