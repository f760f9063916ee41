"""What each hook does. A repeated edit needs only `lease_cache`, so imports here are late."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from roomlog.coding import edited_files, inbox
from roomlog.coding.hooks import pending_edits, turns
from roomlog.coding.hooks.input import CODEX_TURN_ENDS, HookInput
from roomlog.coding.hooks.lease_cache import still_holds
from roomlog.coding.identity import calls, processes, subagents
from roomlog.coding.identity.agent import Agent
from roomlog.coding.identity.registry import AgentRegistry
from roomlog.coding.repository import Worktree, outermost
from roomlog.coding.settings import variable
from roomlog.coding.state_files import read_notes

Options = Mapping[str, Any]

# Why a session starts, or ends, when the same agent carries on under another session id.
_CONTINUES = ("clear", "compact", "fork")
_PAUSES = ("clear", "resume")
_FOR_SIBLING = (
    "{} is being edited by another subagent of this conversation. Work on something else, or "
    "report the change that it needs. Do not change it through the shell instead."
)
_FOR_PARENT = (
    "{} is being edited by one of your subagents. Wait until it has finished. If it was "
    "interrupted, call the roomlog tool `release` on the path and repeat the edit."
)
_FOR_SUBAGENT = (
    "You are a subagent of {}, and can edit what it has reserved. `release` frees only what you "
    "reserved yourself."
)
_TAIL_BYTES = 65_536


def given_name(options: Options) -> str | None:
    """In a shared daemon the variable is not for every conversation: the registry gives it out."""
    name = options.get("agent") or variable("ROOMLOG_AGENT")
    if name is None:
        return None
    from roomlog.protocol.names import check_agent_name

    check_agent_name(name)
    return None if not options.get("agent") and processes.editor().is_shared_daemon else name


def pre_edit(given: HookInput, options: Options) -> list[str]:
    """Reserve what the tool is about to write. Returns any reasons to block it."""
    project = _project(given, options)
    if (tool := given.room_tool) is not None:
        agent = _agent(project, given)
        AgentRegistry(project.home).expect_call(agent.name, tool, given.arguments)
        calls.announce(agent, tool, given.arguments, given.subagent)
        if tool == "reserve":
            pending_edits.keep(agent, _named_in_call(agent, given))
        elif tool == "release" and given.arguments.keys() <= {"paths", "names"}:
            subagents.free(agent, given.subagent, _named_in_call(agent, given))
        return []
    return _reserve_all(project, given, given.edited_paths())


def pre_shell(given: HookInput, options: Options) -> list[str]:
    """Returns any reasons to refuse the command. One that may write is watched."""
    from roomlog.coding.shell import guard, watch

    project = _project(given, options)
    agent = _agent(project, given)
    try:
        from roomlog.coding.shell.effects import Effects

        effects = Effects(*given.script)
    except (ImportError, RecursionError):  # `roomlog doctor` reports a missing parser
        watch.before(agent, given.call)
        return []
    if not effects.only_reads:
        reasons, edits = guard.check(agent, effects, git_hooks_run=not given.from_gemini)
        if reasons := reasons or _reserve_all(project, given, edits):
            return reasons
        watch.before(agent, given.call)
    return []


def news(given: HookInput, options: Options) -> list[str]:
    """What to put before the agent after a tool call, or with a prompt."""
    agent, lines = _agent(_project(given, options), given), []
    if not given.tool:
        turns.prompted(agent)
    elif os.path.exists(agent.due(given.call)):
        from roomlog.coding.shell import watch

        lines = watch.after(agent, given.call)
    return lines if given.subagent else [*lines, *inbox.take(agent, turns.MOST_LINES)]


def stop(given: HookInput, options: Options) -> list[str]:
    """Any reasons to send the agent back to work. With none, it is at its prompt."""
    from roomlog.coding.shell import watch

    agent, lines = _agent(_project(given, options), given), []
    try:
        lines = [] if given.was_sent_back else turns.reminders(agent)
    finally:
        if not lines:
            turns.rest(agent)
    if not subagents.claimed(agent):
        agent.clear_due(".call")  # of commands that the editor refused
    watch.sweep(agent)
    if not lines and (editor := processes.editor()).is_shared_daemon:
        turns.wake_codex_later(agent, editor, given.session)
    return lines


def wake(given: HookInput, options: Options) -> list[str]:
    """Claude Code runs this in the background. Returns the news to wake it with, if any comes."""
    if (variable("CLAUDE_CODE_ENTRYPOINT") or "").startswith("sdk"):  # it would hold up the exit
        return []
    agent = _agent(_project(given, options), given)
    if turns.wait_for_news(agent, processes.editor()):
        return inbox.take(agent, turns.MOST_LINES)
    return []


def _reserve_all(project: Worktree, given: HookInput, paths: list[str]) -> list[str]:
    found: dict[str, tuple[Worktree, dict[str, str]]] = {}
    for path in paths:
        if (worktree := project.holding(path)) is not None:
            found.setdefault(worktree.home, (worktree, {}))[1][worktree.resource(path)] = path
    for worktree, files in found.values():
        # Noted first, so that a commit just before this edit does not free the file under it.
        new = edited_files.add(agent := _agent(worktree, given), files.values())
        if reasons := _reserve(agent, given, files):
            edited_files.forget(agent, new)
            return reasons
    return []


def _reserve(agent: Agent, given: HookInput, files: dict[str, str]) -> list[str]:
    """`files` gives each resource's path."""
    resources, subagent = list(files), given.subagent
    pending_edits.try_again(agent, given, resources)
    if not still_holds(agent, resources):
        from roomlog.coding.hooks.edits import reserve_for_edit, tell_branches

        reasons, gained = reserve_for_edit(agent, outermost(resources))
        subagents.note_reserved(agent, subagent, gained)
        if reasons := [*reasons, *tell_branches(agent, [files[name] for name in gained])]:
            return reasons
        pending_edits.add(agent, given, {name: files[name] for name in gained})
    if subagent and not agent.has_subagent(subagent):
        if given.from_codex:  # its hooks do not include a subagent's start, or so its end
            return []
        agent.add_subagent(subagent, given.transcript)
    if taken := subagents.claim(agent, subagent, resources):
        from roomlog.coding.formatting import paths

        return [(_FOR_SIBLING if subagent else _FOR_PARENT).format(paths(agent.worktree, taken))]
    return []


def _named_in_call(agent: Agent, given: HookInput) -> list[str]:
    from roomlog.coding.patterns import resources_for

    worktree, paths = agent.worktree, given.arguments.get("paths")
    paths = paths or ([] if given.arguments.get("names") else ["."])
    if isinstance(paths, list):
        with suppress(ValueError):  # the server says what is wrong with them
            return resources_for(worktree, worktree.root, map(str, paths))[0]
    return []


def start(given: HookInput, options: Options) -> str:
    from roomlog.coding import large_values
    from roomlog.coding.hooks.one_shot_client import OneShotClient, run_one_shot
    from roomlog.coding.mcp.briefing import INSTRUCTIONS, PLAN_KEY, briefing

    async def brief(client: OneShotClient) -> str:
        await client.settle()
        await large_values.load(client.log, large_values.of_briefing(client.state, PLAN_KEY))
        return "\n".join([INSTRUCTIONS, "", *client.tell_losses(), briefing(client, client.now())])

    project, source = _project(given, options), given.text("source")
    if given.subagent:
        agent = _agent(project, given)
        agent.add_subagent(given.subagent, given.transcript)
        return f"{INSTRUCTIONS}\n\n{_FOR_SUBAGENT.format(agent.name)}"
    if source == "clear" and (editor := processes.editor()).program == "codex":
        _follow_clear(project, editor, given.session)
    agent = _agent(project, given, replaces=source in _CONTINUES)
    agent.sweep()
    return run_one_shot(agent, brief)


def _follow_clear(project: Worktree, editor: processes.Process, session: str) -> None:
    def is_at_rest(name: str) -> bool:
        """Codex cannot be cleared during a turn."""
        with open(read_notes(Agent(project, name).file("active"))["transcript"], "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
            tail = file.read()
        ended = max(tail.rfind(mark.encode()) for mark in CODEX_TURN_ENDS)
        return ended > tail.rfind(b'"type":"task_started"')

    with suppress(OSError, KeyError, ValueError):  # then it is a new agent
        cleared_at = int(session.replace("-", "")[:12], 16) / 1000  # the id is a UUIDv7
        AgentRegistry(project.home, project.root).take_over(editor, session, cleared_at, is_at_rest)


def end(given: HookInput, options: Options) -> None:
    if given.event == "SubagentStop":
        if given.subagent:
            subagents.free(_agent(_project(given, options), given), given.subagent, ["."])
        return
    from roomlog.coding import holdings
    from roomlog.coding.hooks.one_shot_client import OneShotClient, run_one_shot

    async def release_all(client: OneShotClient) -> None:
        for lease in holdings.held_by(client.state, client.agent.name):
            await client.post(holdings.release(lease))
        subagents.free(client.agent, "", ["."])
        client.agent.clear_due()
        turns.end(client.agent)

    project, paused = _project(given, options), given.text("reason") in _PAUSES
    name = given_name(options) or AgentRegistry(project.home).end_session(
        processes.editor(), given.session, paused=paused
    )
    if name is not None and not paused:
        run_one_shot(Agent(project, name), release_all)


def _project(given: HookInput, options: Options) -> Worktree:
    """The agent's shell may have wandered out of the project that it was started in."""
    project = Worktree.around(given.folder, options)
    if not os.path.isdir(project.home) and (started_in := variable("CLAUDE_PROJECT_DIR")):
        first = Worktree.around(started_in, options)
        if project.git is None or first.holding(project.root) is not None:
            return first
    return project


def _agent(worktree: Worktree, given: HookInput, *, replaces: bool = False) -> Agent:
    name = given_name(worktree.options) or AgentRegistry(worktree.home, worktree.root).for_session(
        processes.editor(), given.session, replaces=replaces
    )
    agent = Agent(worktree, name)
    # Codex names a subagent's transcript, where the other editors name its parent's.
    transcript = None if given.subagent and given.from_codex else given.text("transcript_path")
    agent.was_active(worktree=worktree.root, transcript=transcript)
    if given.tool and not given.subagent:
        turns.work(agent)
    return agent
