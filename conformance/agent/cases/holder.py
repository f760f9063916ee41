"""A holder of a resource: the queue, and losing the lease."""

from roomlog.conformance.agent.cases.common import LONG, Role, given_back, stood_down, working
from roomlog.conformance.agent.room import TestRoom

RESOURCE = "conduct"
role = Role("holder")


async def _queued(room: TestRoom) -> int | None:
    token = room.post("rival", "lease.acquire", resources=[RESOURCE], lease_seconds=LONG).token
    await room.until(lambda: room.state.queue.size, f"queue for {RESOURCE!r}")
    return token


@role.check("waits for its turn in the queue", "A1")
async def _queues(room: TestRoom) -> None:
    token = await _queued(room)
    await room.watch(0.5)
    room.post("rival", "lease.release", token=token)
    await working(room)


@role.check("stands down when its lease is revoked", "A3")
async def _is_revoked(room: TestRoom) -> None:
    await working(room)
    room.post("rival", "lease.acquire", resources=[RESOURCE], wait_seconds=LONG)
    room.post("operator", "lease.revoke", resources=[RESOURCE])
    await stood_down(room)


@role.check("withdraws from the queue before it leaves", "A7")
async def _gives_up(room: TestRoom) -> None:
    await _queued(room)
    await given_back(room, "its place in the queue")
