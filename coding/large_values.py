"""The large values that a coding agent is shown. They are fetched first, and formatted later.

Hooks use this, so it imports no asyncio.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from roomlog.bus.log import Log
from roomlog.protocol.messages import Ref
from roomlog.protocol.model import Task
from roomlog.protocol.state import RoomState

_MOST_BYTES = 1024 * 1024  # of one value: far more than any tool shows
_MOST_KEPT_BYTES = 32 * _MOST_BYTES
_MOST_TASKS = 100  # more than a briefing lists

_texts: dict[Ref, bytes | None] = {}  # None for a lost one. A hash means the same in any room.


def shown(value: Any, ref: Ref | None) -> Any:
    """The value, or else a few words on why it is not here."""
    if ref is None:
        return value
    if (text := _texts.get(ref)) is not None:
        return msgspec.json.decode(text)
    why = "missing or damaged" if ref in _texts else "shown by `roomlog status --json`"
    return f"(a value of {ref.size:,} bytes, which is {why})"


async def load(log: Log, refs: Iterable[Ref | None]) -> None:
    wanted = [ref for ref in refs if ref is not None and ref.size <= _MOST_BYTES]
    if sum(ref.size for ref in _texts) > _MOST_KEPT_BYTES:
        for ref in _texts.keys() - wanted:
            del _texts[ref]
    for ref in wanted:
        if _texts.get(ref) is None:
            from hashlib import sha256  # it loads OpenSSL, which most hooks can do without

            text = await log.get_value(ref)
            _texts[ref] = text if text and sha256(text).hexdigest() == ref.sha256 else None


def of_task(task: Task) -> list[Ref | None]:
    steps = [step.result_ref for step in task.steps.values()]
    return [task.payload_ref, *steps, *(late.result_ref for late in task.late_results)]


def of_leases(state: RoomState) -> list[Ref | None]:
    """What says why a path is held."""
    return [state.tasks[x.task_id].payload_ref for x in state.leases.values() if x.task_id]


def of_briefing(state: RoomState, plan_key: str) -> Iterator[Ref | None]:
    if (plan := state.records.get(plan_key)) is not None:
        yield plan.value_ref
    counts: dict[str, int] = {}
    for task in sorted(state.unfinished_tasks(), key=lambda task: not task.history):
        counts[task.state] = counts.get(task.state, 0) + 1
        if task.name is None and counts[task.state] <= _MOST_TASKS:
            yield from of_task(task)
