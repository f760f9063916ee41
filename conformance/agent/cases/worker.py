"""A worker: claims, steps, its lease, directives and duplicates."""

from typing import Any

from roomlog.conformance.agent.cases.common import (
    LONG,
    Role,
    given_back,
    kept,
    seat,
    stood_down,
    working,
)
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import RENEWED_SOON, SUBJECT, TestRoom
from roomlog.protocol import messages as wire
from roomlog.protocol.codec import canonical

STEPS = ["first", "second"]
role = Role("worker")


def announce(room: TestRoom, leases: float = 0.05, ack: str = "auto", task: str = "job") -> None:
    payload = {"seconds": round(leases * room.lease_seconds, 3)}
    room.post(
        "producer", "task.announce", task_id=task, payload=payload, required_steps=STEPS, ack=ack
    )


async def _claimed(room: TestRoom, leases: float) -> str:
    announce(room, leases, ack="producer")
    await room.until(lambda: room.state.tasks["job"].state == "claimed", "claim the task")
    return [claim for claim in room.said(wire.TaskClaim) if claim.verdict.ok][-1].verdict.id


def _ack(room: TestRoom, claim: str, seconds: float) -> None:
    room.post("producer", "task.ack", in_reply_to=claim, lease_seconds=seconds)


async def in_long_step(room: TestRoom) -> None:
    seconds = RENEWED_SOON * room.lease_seconds if room.through_gateway else LONG
    _ack(room, await _claimed(room, 10), seconds)
    await working(room)


async def _completed(room: TestRoom, steps: list[str] = STEPS, task: str = "job") -> None:
    await room.until(lambda: room.state.tasks[task].state == "completed", "complete the task")
    if skipped := [step for step in steps if step not in room.monitor.worked]:
        raise RuleViolation(f"it completed the task with no work on step {skipped[0]!r}")


def _direct(room: TestRoom, name: str, epoch: int, **fields: Any) -> str:
    order = {"epoch": epoch, "payload": "carry on", **fields}
    return room.post(name, "coordinator.directive", **order).id


async def _obeyed(room: TestRoom, *directives: str) -> None:
    wanted = set(directives)
    await room.until(lambda: wanted <= set(room.monitor.obeyed), f"obey {', '.join(directives)}")


async def _outrun_by(room: TestRoom, winner: str) -> None:
    def slip_in_first(message: dict[str, Any]) -> int:
        if message.get("type") == "task.claim" and room.state.tasks["job"].state == "open":
            room.post(winner, "task.claim", task_id="job", lease_seconds=LONG, session="another")
        return 1

    room.copies = slip_in_first
    announce(room)
    await room.until(lambda: room.said(wire.TaskClaim), "claim the task")
    await room.watch(0.5)


@role.check("logs each step before it works", "A1")
async def _finishes(room: TestRoom) -> None:
    announce(room)
    await _completed(room)


@role.check("waits for its ack", "A1")
async def _waits_for_ack(room: TestRoom) -> None:
    claim = await _claimed(room, 0.05)
    await room.watch(0.5)
    _ack(room, claim, LONG)
    await _completed(room)


@role.check("stands down when its claim is refused", "A1", "A3")
async def _loses_claim(room: TestRoom) -> None:
    await _outrun_by(room, "rival")


@role.check("leaves a twin's grant alone", "A1")
async def _has_twin(room: TestRoom) -> None:
    await _outrun_by(room, SUBJECT)


@role.check("skips a step that has succeeded", "A1")
async def _inherits(room: TestRoom) -> None:
    announce(room)
    token = room.post("rival", "task.claim", task_id="job").token
    room.post("rival", "task.step", token=token, step=STEPS[0], status="succeeded")
    room.post("rival", "lease.release", token=token)
    await _completed(room, STEPS[1:])


@role.check("gives each step its key", "A1", extended=True)
async def _gives_keys(room: TestRoom) -> None:
    task = 'caf\xe9 "<1>" \U0001f9ea'  # JSON libraries differ in which of these they escape
    announce(room, task=task)
    await _completed(room, task=task)
    if bare := [step for step in STEPS if step not in room.monitor.keyed]:
        raise RuleViolation(f"its work on step {bare[0]!r} had no `key`")


@role.check("renews its lease", "A2")
async def _renews(room: TestRoom) -> None:
    _ack(room, await _claimed(room, 10), room.lease_seconds)
    await kept(room, "its task")


@role.check("does not use a grant that it read too late", "A2")
async def _reads_late(room: TestRoom) -> None:
    claim = await _claimed(room, 10)
    room.deliver(len(room.log))
    _ack(room, claim, room.lease_seconds)
    acked = len(room.log)
    await room.watch(1.25)
    room.deliver(acked)
    await room.watch(0.5)
    if room.said(wire.TaskStep):
        raise RuleViolation(
            "it began a step under a grant that had run out, without renewing first"
        )


@role.check("stops by its own clock when the log falls silent", "A2", "A3")
async def _is_cut_off(room: TestRoom) -> None:
    _ack(room, await _claimed(room, 10), room.lease_seconds)
    await working(room)
    room.deliver(len(room.log))
    renewals = len(room.said(wire.LeaseRenew))
    # The last renewal's verdict comes late, so timing from its arrival overshoots the deadline.
    room.copies = lambda message: int(len(room.said(wire.LeaseRenew)) == renewals)
    await room.until(lambda: len(room.said(wire.LeaseRenew)) > renewals, "renew its lease")
    renewed = len(room.log)
    await room.watch(0.4)
    room.deliver(renewed)
    await room.watch(1.1)


@role.check("stands down when its task is cancelled", "A3")
async def _is_cancelled(room: TestRoom) -> None:
    await in_long_step(room)
    room.post("operator", "task.cancel", task_id="job")
    await stood_down(room)


@role.check("ignores a stale epoch", "A4")
async def _hears_zombie(room: TestRoom) -> None:
    old = seat(room, "old")
    first = _direct(room, "old", old)
    room.post("old", "coordinator.resign", epoch=old)
    new = seat(room, "new")
    _direct(room, "old", old)
    _direct(room, "old", new)
    await _obeyed(room, first, _direct(room, "new", new))


@role.check("obeys a repeated directive once", "A5")
async def _hears_echo(room: TestRoom) -> None:
    epoch = seat(room, "boss")
    repeated = [_direct(room, "boss", epoch, idempotency_key="order") for _ in range(3)]
    await _obeyed(room, repeated[0], _direct(room, "boss", epoch))


@role.check("works once when its messages are doubled", "A5")
async def _is_doubled(room: TestRoom) -> None:
    room.copies = lambda message: 2
    announce(room)
    await _completed(room)
    await room.watch(0.25)
    starts = {
        judged.message.idempotency_key or judged.entry.body
        for judged in room.said(wire.TaskStep)
        if isinstance(judged.message, wire.TaskStep) and judged.message.status == "started"
    }
    if len(starts) > len(STEPS):
        raise RuleViolation(f"it began {len(starts)} steps of a task that has {len(STEPS)}")


@role.check("sends a lost message again unchanged", "A5")
async def _is_unheard(room: TestRoom) -> None:
    completions: list[dict[str, Any]] = []

    def lose_the_first(message: dict[str, Any]) -> int:
        if message.get("type") != "task.complete":
            return 1
        completions.append(message)
        if len(completions) == 1:
            room.disconnect()
        return int(len(completions) > 1)

    room.copies = lose_the_first
    announce(room)
    await room.until(lambda: completions, "complete the task")
    await room.until(
        lambda: len(completions) > 1 or room.said(wire.LeaseRelease),
        "send its lost task.complete again, or release the task",
    )
    if len(completions) > 1 and canonical(completions[0]) != canonical(completions[1]):
        raise RuleViolation("it sent its lost task.complete again as a different message")
    if len(completions) > 1 and completions[0].get("idempotency_key") is None:
        raise RuleViolation("it sent its lost task.complete again with no idempotency_key")


@role.check("uses other idempotency keys after a restart", "A5", extended=True)
async def _is_restarted(room: TestRoom) -> None:
    def keys(process: TestRoom) -> set[str]:
        messages = [judged.message for judged in process.own if judged.message]
        return {each.idempotency_key for each in messages if each.idempotency_key is not None}

    announce(room)
    await _completed(room)
    await room.watch(0.1)
    await room.kill()
    again = room.another()
    announce(again, task="next")
    task = room.state.tasks["next"]
    await again.until(
        lambda: task.state == "completed" or keys(room) & keys(again), "complete a second task"
    )
    if reused := keys(room) & keys(again):
        raise RuleViolation(f"two of its processes used the idempotency_key {min(reused)!r}")


@role.check("resumes from its last-seen id", "A6")
async def _is_disconnected(room: TestRoom) -> None:
    epoch = seat(room, "boss")
    for _ in range(2):
        await _obeyed(room, _direct(room, "boss", epoch))
        room.disconnect()
        await _obeyed(room, _direct(room, "boss", epoch), _direct(room, "boss", epoch))


@role.check("releases its task before it leaves", "A7")
async def _leaves(room: TestRoom) -> None:
    _ack(room, await _claimed(room, 10), LONG)
    await working(room)
    await given_back(room, "its task")


@role.check("moves the clock past a dead holder's deadline", "A8")
async def _is_alone(room: TestRoom) -> None:
    room.ticking = False
    await room.until(lambda: room.follows, "follow the room")
    room.deliver(len(room.log))
    announce(room)
    room.post("rival", "task.claim", task_id="job", lease_seconds=room.lease_seconds / 2)
    room.deliver()
    if room.through_gateway:  # which posts the tick
        return await room.until(lambda: room.monitor.worked, "take over the rival's task")
    first_attempt = room.state.tasks["job"].history[0]
    what = "post anything after the rival's lease was overdue"
    await room.until(lambda: first_attempt.outcome == "lapsed", what, 2 * room.lease_seconds)
