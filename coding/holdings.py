"""What an agent holds, and who stands in its way. The rules decide; this only looks."""

from collections.abc import Collection, Iterable

from roomlog.agents.composing import Fields, compose
from roomlog.coding.identity.agent import Agent
from roomlog.coding.identity.registry import AgentRegistry
from roomlog.coding.repository import covers
from roomlog.protocol.entry import message_id
from roomlog.protocol.messages import (
    MAX_TOKENS,
    LeaseAcquire,
    LeaseRelease,
    LeaseRenew,
    LeaseRevoke,
)
from roomlog.protocol.model import Lease
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import micros


def held_by(state: RoomState, name: str) -> list[Lease]:
    """Its granted tasks and paths, whichever of its processes asked for them."""
    leases = state.by_token.values()
    return [lease for lease in leases if lease.holder == name and lease.kind != "seat"]


def writable(state: RoomState, name: str) -> list[str]:
    exclusive = (lease for lease in held_by(state, name) if lease.mode == "exclusive")
    return [resource for lease in exclusive for resource in lease.resources]


def lacking(state: RoomState, name: str, resources: Iterable[str]) -> list[str]:
    held = writable(state, name)
    return [resource for resource in resources if not covers(held, resource)]


def holders(state: RoomState, resources: Iterable[str]) -> list[Lease]:
    return [lease for _, lease in sorted(state.held.conflicts((*resources,), "exclusive").items())]


def waiters(state: RoomState, resources: Iterable[str]) -> list[Lease]:
    return [lease for _, lease in sorted(state.queue.conflicts((*resources,), "exclusive").items())]


def acquire(state: RoomState, name: str, resources: list[str], seconds: float, note: str) -> Fields:
    fields = compose(LeaseAcquire, resources=(*resources,), lease_seconds=seconds, note=note)
    # Whoever waits for this agent anyway need not hold it up.
    for waiter in waiters(state, resources):
        for lease in holders(state, waiter.resources):
            if lease.holder == name and lease.token is not None:
                return fields | {"token": lease.token}
    return fields


def renewal(leases: Iterable[Lease]) -> Fields:
    return compose(LeaseRenew, tokens=tuple(lease.token or 0 for lease in leases)[:MAX_TOKENS])


def release(lease: Lease) -> Fields:
    return compose(LeaseRelease, in_reply_to=message_id(lease.request), refund=True)


def revocations(agent: Agent, leases: Collection[Lease], now: int) -> list[Fields]:
    """An agent with no server takes long leases. One short lease after it dies, they can go."""
    registry, short = AgentRegistry(agent.worktree.home), micros(agent.settings.lease_seconds)
    reason = "its holder's process has ended"
    quiet = [x for x in leases if x.deadline - x.length + short <= now < x.deadline]
    dead = {name for name in {lease.holder for lease in quiet} if registry.has_died(name)}
    return [
        compose(LeaseRevoke, in_reply_to=message_id(lease.request), reason=reason)
        for lease in quiet
        if lease.holder in dead
    ]
