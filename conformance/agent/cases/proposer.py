"""A proposer: it acts only once it has read that its commit was applied."""

from typing import Any

from roomlog.conformance.agent.cases.common import LONG, Role, acted, after
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import SUBJECT, TestRoom

PLAN = "plan"
VOTERS = ["ann", "bob", "cy"]
role = Role("proposer", extended=True)


def _propose_as_twin(room: TestRoom, seconds: float) -> None:
    ballot = {"question": "Go ahead?", "voters": VOTERS, "options": ["yes", "no"]}
    expiry = after(room, seconds)
    room.post(SUBJECT, "decision.propose", proposal_id=PLAN, expires_at=expiry, **ballot)


async def _proposed(room: TestRoom) -> None:
    for voter in VOTERS:
        room.post(voter, "member.join")
    await room.until(lambda: PLAN in room.state.decisions, f"propose {PLAN!r}")


def _lock(room: TestRoom) -> int:
    """Returns the position of the vote that locks it."""
    for voter in VOTERS[:2]:
        room.post(voter, "decision.vote", proposal_id=PLAN, choice="no")
    if (state := room.state.decisions[PLAN].state) != "locked":
        raise RuleViolation(f"two votes of three left its proposal {state}, and not locked")
    return len(room.log)


@role.check("reads its commit back before it acts", "A10")
async def _commits(room: TestRoom) -> None:
    await _proposed(room)
    room.deliver(_lock(room))
    await room.until(lambda: room.state.decisions[PLAN].state == "committed", "commit the lock")
    await room.watch(0.5)
    room.deliver()
    await acted(room, PLAN)


@role.check("commits a lock that it finds after a restart", "A10")
async def _finds_lock(room: TestRoom) -> None:
    _propose_as_twin(room, LONG)
    _lock(room)
    await acted(room, PLAN)


@role.check("does not act when its commit comes too late", "A4", "A10", short_seat=True)
async def _is_too_late(room: TestRoom) -> None:
    def shorten(message: dict[str, Any]) -> int:
        if message.get("type") == "decision.propose" and PLAN not in room.state.decisions:
            _propose_as_twin(room, room.lease_seconds / 2)
        return 1

    room.copies = shorten
    await _proposed(room)
    room.deliver(len(room.log))
    locked = _lock(room)
    await room.watch(1.6)
    room.deliver(locked)
    await room.watch(0.25)
    room.deliver()
    await room.watch(0.5)
