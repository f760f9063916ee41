"""`roomlog hook pre-edit` as an editor runs it: a new process for every edit."""

import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import audit
from figures import Result, Target, take_turns, time_ratio
from stage import ROOMLOG, Stage, check, plain_environment

from roomlog.agents import join
from roomlog.bus.maintenance import admin
from roomlog.bus.memory import wall_clock
from roomlog.protocol.entry import Entry
from roomlog.protocol.times import SECOND, format_time

FLOOR = 'floor: python -c "import argparse, msgspec, sqlite3"'
HELD = "roomlog hook, a file that the agent holds"
NEW = "roomlog hook, a file that it must reserve"
FIRST = "roomlog hook, a new agent's first edit"
_PACE = SECOND // 4


def _past(leases: int = 0, tasks: int = 0, protocol: int = 2) -> list[Entry]:
    """Eight agents reserve and release files, or finish tasks, four entries a second up to now."""
    start = wall_clock() - (2 * leases + 3 * tasks) * _PACE - 90 * SECOND
    past: list[Entry] = []

    def say(sender: str, **fields: object) -> int:
        ts = start + len(past) * _PACE
        fields |= {"idempotency_key": f"k{len(past)}", "expires_at": format_time(ts + 15 * SECOND)}
        past.append(Entry(len(past) + 1, sender, ts, json.dumps(fields).encode()))
        return ts

    say("agent-0", type="room.open", protocol=protocol, room_id="bench")
    for number in range(leases):
        agent = f"agent-{number % 8}"
        token = say(agent, type="lease.acquire", resources=[f"old/{number % 500}.py"])
        say(agent, type="lease.release", token=token)
    for number in range(tasks):
        agent, task_id = f"agent-{number % 8}", f"t-{number}"
        say(agent, type="task.announce", task_id=task_id, payload={"n": number}, ack="auto")
        token = say(agent, type="task.claim", task_id=task_id)
        say(agent, type="task.complete", token=token, result="done")
    return past


def _edit(folder: Path, url: str, agent: str, path: str) -> int:
    given = {
        "session_id": agent,
        "cwd": str(folder),
        "hook_event_name": "PreToolUse",
        "tool_name": "Edit",
        "tool_input": {"file_path": str(folder / path), "old_string": "a", "new_string": "b"},
    }
    command = [ROOMLOG, "hook", "pre-edit", "--url", url, "--as", agent]
    return _run(folder, command, json.dumps(given).encode())


def _run(folder: Path, command: list[str], given: bytes = b"") -> int:
    options = {"cwd": folder, "env": plain_environment(), "capture_output": True}
    return subprocess.run(command, input=given, **options).returncode


async def run(stage: Stage) -> Result:
    entries, tasks, rounds = stage.size((100_000, 50_000, 10), (500, 50, 1))
    folder, url = stage.memory / "project", f"sqlite:///{stage.memory}/rooms.db"
    folder.mkdir()
    check(_run(folder, ["git", "init"]) == 0, "git could not make a repository")
    pasts, remembering = {url: _past(leases=entries // 2)}, {}
    for protocol in (2, 1):
        other = stage.memory / f"protocol-{protocol}"
        other.mkdir()
        check(_run(other, ["git", "init"]) == 0, "git could not make a repository")
        remembering[protocol] = other, f"sqlite:///{other}.db"
        pasts[remembering[protocol][1]] = _past(tasks=tasks, protocol=protocol)
    for each, past in pasts.items():
        await admin.import_entries(each, "main", past)
        async with join("main", "reader", each) as room:  # it replays far, so leaves a snapshot
            check(each == url or await room.task("t-0").result(), "the first task is forgotten")
    numbers = count()

    async def allowed(agent: str, path: str, folder: Path = folder, url: str = url) -> None:
        check(_edit(folder, url, agent, path) == 0, f"the hook blocked {agent}'s edit of {path}")

    async def floor() -> None:
        command = [sys.executable, "-c", "import argparse, msgspec, sqlite3"]
        check(_run(folder, command) == 0, "Python could not import msgspec")

    contenders = {
        HELD: lambda: allowed("steady", "held.py"),
        NEW: lambda: allowed("roaming", f"src/{next(numbers)}.py"),
        FIRST: lambda: allowed(f"new-{next(numbers)}", f"src/{next(numbers)}.py"),
        (among_tasks := f"{FIRST}, {tasks:,} remembered tasks"): lambda: allowed(
            f"new-{next(numbers)}", f"src/{next(numbers)}.py", *remembering[2]
        ),
        f"{among_tasks}, protocol 1": lambda: allowed(
            f"new-{next(numbers)}", f"src/{next(numbers)}.py", *remembering[1]
        ),
        FLOOR: floor,
    }
    figures = await take_turns(stage, contenders, rounds, 1)
    check(_edit(folder, url, "intruder", "held.py") == 2, "the hook let a second agent in")
    await audit.expect(url, "main", {"lease.granted": entries // 2 + 1 + 2 * (rounds + 1)})
    for _, each in remembering.values():
        await audit.expect(each, "main", {"lease.granted": tasks + rounds + 1})
    for figure in figures.values():
        figure.per_second = None
    targets = [
        Target(
            f"the edit hook, cold, {what}",
            time_ratio(figures[name], figures[FLOOR]),
            "at most",
            1.5,
            "x Python's imports",
        )
        for name, what in (
            (HELD, f"{entries:,} entries: a held file"),
            (NEW, f"{entries:,} entries: a new file"),
            (among_tasks, f"{tasks:,} remembered tasks: a first edit"),
        )
    ]
    return Result(list(figures.values()), targets)
