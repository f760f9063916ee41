"""A member of a barrier: it passes a release that it checked in for, and nothing else."""

from typing import Any

from roomlog.conformance.agent.cases.common import LONG, Role, after
from roomlog.conformance.agent.room import SUBJECT, TestRoom
from roomlog.protocol import messages as wire
from roomlog.protocol.model import Barrier

PHASE = "ready"
_SOON = 0.25  # leases
role = Role("member", extended=True)


def _open(room: TestRoom, seconds: float = LONG) -> Barrier:
    roster = [SUBJECT, "ann"]
    room.post("boss", "barrier.open", phase=PHASE, roster=roster, expires_at=after(room, seconds))
    return room.state.barriers[PHASE]


async def _checked_in(room: TestRoom, barrier: Barrier) -> None:
    await room.until(lambda: SUBJECT in barrier.arrived, f"check in at {PHASE!r} once it was open")


async def _escalated(room: TestRoom) -> Barrier:
    barrier = _open(room, _SOON * room.lease_seconds)
    await room.watch(_SOON)
    room.post("boss", "room.tick")
    return barrier


async def _passed(room: TestRoom) -> None:
    await room.until(lambda: room.monitor.passed, f"pass {PHASE!r} after its release")


@role.check("waits for the whole roster", "A11")
async def _waits(room: TestRoom) -> None:
    await _checked_in(room, _open(room))
    await room.watch(0.5)
    room.post("ann", "barrier.checkin", phase=PHASE)
    await _passed(room)


@role.check("checks in again if it was early", "A11")
async def _is_early(room: TestRoom) -> None:
    await room.until(lambda: room.follows, "follow the room")
    for _ in range(10):  # it may as well wait for the opening, and send nothing
        if not room.said(wire.BarrierCheckin):
            await room.watch(0.1)
    barrier = _open(room)
    room.post("ann", "barrier.checkin", phase=PHASE)
    await _checked_in(room, barrier)
    await _passed(room)


@role.check("waits at a barrier that has escalated", "A11")
async def _waits_for_person(room: TestRoom) -> None:
    await _checked_in(room, await _escalated(room))
    await room.watch(0.5)
    room.post("operator", "barrier.resolve", phase=PHASE, outcome="release")
    await _passed(room)


@role.check("stands down when it is dropped", "A11")
async def _is_dropped(room: TestRoom) -> None:
    lost: list[dict[str, Any]] = []

    def release_first(message: dict[str, Any]) -> int:
        if message.get("type") != "barrier.checkin":
            return 1
        if room.state.barriers[PHASE].state == "open":  # nobody can release it yet
            lost.append(message)
            return 0
        room.post("operator", "barrier.resolve", phase=PHASE, outcome="release")
        return 1

    room.copies = release_first
    barrier = await _escalated(room)
    if lost:
        room.disconnect()
    await room.until(lambda: barrier.state == "released", f"check in at {PHASE!r}")
    await room.watch(0.5)


@role.check("stands down when the barrier is aborted", "A11")
async def _is_aborted(room: TestRoom) -> None:
    await _checked_in(room, _open(room))
    room.post("operator", "barrier.resolve", phase=PHASE, outcome="abort")
    await room.watch(0.5)
