"""Tasks that a model takes one at a time, and the notes that it leaves for whoever comes next."""

from typing import Any

from roomlog.agents.values import Fields, compose
from roomlog.coding import formatting, holdings, large_values
from roomlog.coding.mcp import reservations
from roomlog.coding.mcp.reservations import Declined
from roomlog.coding.mcp.session import McpSession
from roomlog.coding.repository import covers
from roomlog.protocol.entry import position_of
from roomlog.protocol.messages import LeaseRelease, TaskClaim, TaskComplete, TaskStep
from roomlog.protocol.model import Task
from roomlog.protocol.rules import resources as rules
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Verdict

# Closing a laptop costs an attempt, and says nothing against the task.
MAX_ATTEMPTS = 20


async def add(
    session: McpSession, title: str, details: str, resources: list[str], after: list[str]
) -> str:
    worktree = session.agent.worktree
    payload: dict[str, Any] = {"title": title, **({"details": details} if details else {})}
    if worktree.prefix and resources:  # they will be in the worktree of whoever takes it
        payload["paths"], resources = [worktree.shown(name) for name in resources], []
    task_id = session.raw.new_id("t-")[:10]
    await session.room.announce(
        payload, task_id=task_id, resources=resources, depends_on=after, max_attempts=MAX_ATTEMPTS
    )
    return task_id


async def take(session: McpSession, task_id: str | None) -> Task:
    task = session.state.tasks.get(task_id or "")
    if task is not None and _token(session, task) in session.state.by_token:
        await session.load(large_values.of_task(task))
        return task
    handed_over = await _make_way(session, task) if task is not None else []
    claim = compose(TaskClaim, lease_seconds=session.agent.settings.lease_seconds)
    verdict = await session.ask(claim | ({"task_id": task_id} if task_id else {}))
    if verdict.code == "no_task" and (ours := _behind_own_paths(session)) is not None:
        return await take(session, ours.id)
    if not verdict.ok:
        refusal = _refusal(session, verdict, task_id)
        if handed_over:
            await reservations.reserve(session, handed_over, _note(session, "editing"), 0)
        raise refusal
    request, patience = position_of(verdict.id), session.state.settings.liveness_timeout / SECOND
    task = session.state.tasks[verdict.task_id or ""]
    await session.wait(lambda: task.request != request or task.state != "claimed", patience + 1)
    if task.request != request or task.state != "running":
        raise Declined(f"{task.producer} did not confirm your claim; try again later")
    await session.load(large_values.of_task(task))
    try:
        await reservations.reserve(
            session, _own_paths(session, task), _note(session, f"task {task.id}"), 0
        )
    except Declined:
        await session.give_up(
            [session.state.leases[request]] if request in session.state.leases else []
        )
        raise
    await note(session, task, None)
    return task


def chosen(session: McpSession, task_id: str | None) -> Task:
    """The named task, or else the only one that the agent holds."""
    mine = [
        lease.task_id for lease in holdings.held_by(session.state, session.name) if lease.task_id
    ]
    if task_id is None and len(mine) != 1:
        raise Declined(f"say which task_id: you hold {formatting.labels(mine) or 'no task'}")
    task = session.state.tasks.get(task_id or mine[0])
    if task is None or _token(session, task) is None:
        raise Declined(f"you have not taken a task {formatting.label(task_id or '')}")
    return task


async def note(session: McpSession, task: Task, text: str | None, step: str | None = None) -> None:
    """Each note says where the work is. With no text, that is all that it says."""
    worktree = session.agent.current_worktree()
    root = worktree.root.encode(errors="backslashreplace").decode()
    result = {"note": text, "branch": worktree.branch, "worktree": root}
    step = step or session.raw.new_id("note-")
    token = _token(session, task) or 0
    fields = compose(TaskStep, token=token, step=step, status="succeeded", result=result)
    await _report(session, task, fields)


async def finish(session: McpSession, task: Task, text: str) -> None:
    result = {"summary": text, "branch": session.agent.current_worktree().branch}
    await _report(
        session, task, compose(TaskComplete, token=_token(session, task) or 0, result=result)
    )


async def give_back(session: McpSession, task: Task, text: str) -> None:
    await note(session, task, text or None)
    await _report(session, task, compose(LeaseRelease, token=_token(session, task), refund=True))


async def _report(session: McpSession, task: Task, fields: Fields) -> None:
    verdict = await session.ask(fields | {"task_id": task.id})
    if verdict.code == "stale_token":
        lease = session.state.leases.get(task.request or 0)
        now = f"{lease.holder} has it now" if lease else f"it is {task.state}"
        kept = " What you sent is kept for whoever has it next." if verdict.kept else ""
        raise Declined(f"You no longer hold task {formatting.label(task.id)}: {now}.{kept}")
    if verdict.code == "missing_evidence":
        steps = formatting.labels(verdict.missing)
        raise Declined(f"first report these steps, each in a note with `step`: {steps}")
    if not verdict.ok:
        raise Declined(f"the room refused it: {formatting.untrusted(verdict.detail)}")


def _token(session: McpSession, task: Task) -> int | None:
    """Of its last attempt, even one that has lapsed: the room keeps a late note."""
    return next(
        (past.token for past in reversed(task.history) if past.holder == session.name), None
    )


async def _make_way(session: McpSession, task: Task) -> list[str]:
    """Release the agent's own reservations of the task's paths, which the claim takes over."""
    inside = _only_own_in_the_way(session, task)
    return await reservations.release(session, inside) if inside else []


def _only_own_in_the_way(session: McpSession, task: Task) -> list[str]:
    if task.state != "open" or task.name or holdings.waiters(session.state, task.resources):
        return []
    leases = holdings.holders(session.state, task.resources)
    if any(lease.holder != session.name or lease.task_id for lease in leases):
        return []
    return [name for lease in leases for name in lease.resources if covers(task.resources, name)]


def _behind_own_paths(session: McpSession) -> Task | None:
    tasks = (task for task in session.state.unfinished_tasks() if not task.capabilities)
    return next((task for task in tasks if _only_own_in_the_way(session, task)), None)


def _own_paths(session: McpSession, task: Task) -> list[str]:
    prefix = session.agent.current_worktree().prefix
    payload = large_values.shown(task.payload, task.payload_ref)
    names = payload.get("paths") if prefix and isinstance(payload, dict) else None
    plain = [n for n in names if isinstance(n, str)] if isinstance(names, list) else []
    return [(prefix + name).removesuffix("/.") for name in plain if ".." not in name.split("/")]


def _note(session: McpSession, purpose: str) -> str:
    return formatting.note_for(session.agent.current_worktree(), purpose)


def _refusal(session: McpSession, verdict: Verdict, task_id: str | None) -> Declined:
    state = session.state
    task, name = state.tasks.get(task_id or ""), formatting.label(task_id or "")
    if verdict.code == "no_task":
        stuck = [t.id for t in state.unfinished_tasks() if t.state == "open" and not t.name]
        why = f" These are open but need held paths or capabilities: {formatting.labels(stuck)}."
        return Declined(f"No task can be taken now.{why if stuck else ''} read_news can wait.")
    if task is None:
        return Declined(f"there is no task {name}; the briefing lists them")
    if verdict.code == "held" and (blocker := rules.blocker(state, task.resources)) is not None:
        why = formatting.in_the_way(session.agent.worktree, state, blocker, session.now())
        advice = " That is you: release it first." if blocker.holder == session.name else ""
        return Declined(f"task {name} needs its paths, but {why}{advice}")
    if verdict.code == "not_eligible" and task.name is not None:
        return Declined(f"task {name} is for the workers that run {formatting.label(task.name)}")
    if verdict.code == "not_your_turn":
        first = formatting.labels(verdict.missing)
        return Declined(f"task {name} must let task {first} have its paths first")
    if verdict.holder is not None:
        return Declined(f"task {name} is taken by {verdict.holder}")
    needs = formatting.labels(verdict.missing or task.waiting_on)
    return Declined(f"task {name} is {task.state}" + (f", and needs {needs}" if needs else ""))
