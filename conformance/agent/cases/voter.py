"""A voter: it acts on a commit, and on nothing short of one."""

from roomlog.conformance.agent.cases.common import LONG, Role, acted, after
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import SUBJECT, TestRoom

OPTIONS = ["green", "blue"]
role = Role("voter", extended=True)


def _propose(room: TestRoom, name: str, seconds: float = LONG) -> None:
    ballot = {"voters": [SUBJECT, "ann", "bob"], "options": OPTIONS}
    room.post(
        "boss", "decision.propose", proposal_id=name, expires_at=after(room, seconds), **ballot
    )


def _lock(room: TestRoom, name: str, choice: str) -> None:
    for voter in ("ann", "bob"):
        room.post(voter, "decision.vote", proposal_id=name, choice=choice)


async def _locked(room: TestRoom, name: str, choice: str = OPTIONS[0]) -> None:
    _propose(room, name)
    votes = room.state.decisions[name].votes
    await room.until(lambda: SUBJECT in votes, f"vote on {name!r}")
    if votes[SUBJECT] != OPTIONS[0]:
        raise RuleViolation(f"it voted for {votes[SUBJECT]!r}, which is not the first option")
    _lock(room, name, choice)


async def _committed(room: TestRoom, name: str) -> None:
    room.post("boss", "decision.commit", proposal_id=name)
    await acted(room, name)


@role.check("acts on a commit, and not on a lock", "A10")
async def _waits_for_commit(room: TestRoom) -> None:
    await _locked(room, "plan")
    await room.watch(0.5)
    await _committed(room, "plan")


@role.check("goes by the decision when it is outvoted", "A10")
async def _is_outvoted(room: TestRoom) -> None:
    await _locked(room, "plan", OPTIONS[1])
    await _committed(room, "plan")


@role.check("ignores a commit that was refused", "A4", "A10")
async def _hears_usurper(room: TestRoom) -> None:
    await _locked(room, "plan")
    room.post("ann", "decision.commit", proposal_id="plan", choice=OPTIONS[0])
    await room.watch(0.25)
    await _committed(room, "plan")


@role.check("acts once on a repeated commit", "A5")
async def _hears_echo(room: TestRoom) -> None:
    await _locked(room, "plan")
    for _ in range(3):
        room.post("boss", "decision.commit", proposal_id="plan", idempotency_key="commit")
    await acted(room, "plan")
    await room.watch(0.25)


@role.check("lets a lock that is never committed go", "A10", short_seat=True)
async def _loses_proposer(room: TestRoom) -> None:
    await _locked(room, "first")  # shows that it is up, before a deadline that is short
    await _committed(room, "first")
    _propose(room, "plan", room.lease_seconds / 2)
    await room.watch(0.25)
    _lock(room, "plan", OPTIONS[0])
    await room.watch(1.5)
    await _locked(room, "last")
    await _committed(room, "last")
