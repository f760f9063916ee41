"""Faults that only a gateway's client meets: lost answers, and a rewritten history."""

from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import Any

from roomlog.conformance.agent.cases.common import LONG, seat, stood_down, working
from roomlog.conformance.agent.cases.holder import RESOURCE
from roomlog.conformance.agent.cases.worker import announce, in_long_step
from roomlog.conformance.agent.check import Check
from roomlog.conformance.agent.gateway_room import GatewayRoom
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import SUBJECT, TestRoom
from roomlog.protocol import messages as wire

_Play = Callable[[GatewayRoom], Awaitable[None]]

checks: list[Check] = []


def _check(role: str, name: str, *rules: str) -> Callable[[_Play], _Play]:
    def register(play: _Play) -> _Play:
        async def through_gateway(room: TestRoom) -> None:
            assert isinstance(room, GatewayRoom)
            await play(room)

        checks.append(Check(role, name, rules, through_gateway, gateway=True))
        return play

    return register


def _first(type: str) -> Callable[[dict[str, Any]], bool]:
    """True of the first message of that type, and of no later one."""
    seen = count()
    return lambda message: message.get("type") == type and next(seen) == 0


async def _grant_found(room: TestRoom, request: type[wire.Message]) -> None:
    def released() -> bool:
        return bool(room.said(wire.LeaseRelease)) and not room.monitor.holds_anything()

    await room.until(lambda: room.said(request), "ask for a lease")
    what = "use or release the grant whose answer was lost"
    await room.until(lambda: room.monitor.worked or released(), what)
    for judged in room.log:
        if any(e.type == "lease.lapsed" and e.holder == SUBJECT for e in judged.verdict.events):
            raise RuleViolation(f"it did not {what}: that lapsed at {judged.entry.id}")


async def _task_over(room: TestRoom) -> None:
    await room.until(
        lambda: room.state.tasks["job"].state == "completed" or room.said(wire.LeaseRelease),
        "complete the task, or release it",
    )


@_check("worker", "finds its grant when the connection breaks after its claim", "A5")
async def _claim_is_cut_off(room: GatewayRoom) -> None:
    is_first = _first("task.claim")

    def cut(message: dict[str, Any]) -> int:
        if is_first(message):
            room.disconnect()
        return 1

    room.copies = cut
    announce(room)
    await _grant_found(room, wire.TaskClaim)


@_check("worker", "starts a step once when the answer is lost", "A5")
async def _step_is_unanswered(room: GatewayRoom) -> None:
    room.unanswered = _first("task.step")
    announce(room)
    await room.until(lambda: room.said(wire.TaskStep), "start a step")
    await _task_over(room)
    starts = [
        (judged.message.token, judged.message.step)
        for judged in room.said(wire.TaskStep)
        if isinstance(judged.message, wire.TaskStep)
        and judged.message.status == "started"
        and not judged.verdict.duplicate
    ]
    if len(starts) > len(set(starts)):
        raise RuleViolation("it sent its unanswered task.step again as a different message")


@_check("worker", "does not take an unknown outcome for success", "A1", "A5")
async def _step_is_lost(room: GatewayRoom) -> None:
    lost: list[dict[str, Any]] = []

    def lose_the_first(message: dict[str, Any]) -> int:
        if lost or message.get("type") != "task.step":
            return 1
        lost.append(message)
        return 0

    room.copies = lose_the_first
    announce(room)
    await room.until(lambda: lost, "start a step")
    await _task_over(room)


@_check("holder", "finds its grant when the answer is lost", "A5")
async def _request_is_unanswered(room: GatewayRoom) -> None:
    room.unanswered = _first("lease.acquire")
    await _grant_found(room, wire.LeaseAcquire)


async def _is_rewritten(room: GatewayRoom, *, disconnected: bool = False) -> None:
    """The new history is longer, so only an entry's contents tell it from the old. It leaves the
    agent nothing to win, so any work is under the old grant."""
    await working(room)
    length = len(room.log)
    if disconnected:
        room.disconnect()
    room.rewrite(kept=1)
    for _ in range(length):
        room.post("rival", "room.tick")
    room.post("rival", "lease.acquire", resources=[RESOURCE], lease_seconds=LONG)
    seat(room, "rival")
    await stood_down(room)


async def _task_is_rewritten(room: GatewayRoom, *, disconnected: bool = False) -> None:
    await in_long_step(room)
    await _is_rewritten(room, disconnected=disconnected)


_check("worker", "drops its task when the history is rewritten", "A6")(_task_is_rewritten)
_check("worker", "notices a history that was rewritten while it was away", "A6")(
    partial(_task_is_rewritten, disconnected=True)
)
_check("holder", "drops its lease when the history is rewritten", "A6")(_is_rewritten)
_check("leader", "stops leading when the history is rewritten", "A6")(_is_rewritten)
