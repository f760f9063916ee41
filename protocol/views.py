"""The state as plain JSON, the same for `roomlog status`, the gateway and the harness.

A view changes nothing and fires no deadline. `clock` is "now" on the room clock, for a caller
that knows how much time has passed since the last entry; by default none has.
"""

from typing import Any

from msgspec import to_builtins

from roomlog.protocol.entry import message_id
from roomlog.protocol.messages import PROTOCOL
from roomlog.protocol.model import Barrier, Decision, Lease, Task
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import as_seconds, format_time, whole_seconds

View = dict[str, Any]


def room_view(room: RoomState, clock: int | None = None) -> View:
    now = clock or room.clock
    leases = [lease for lease in room.leases.values() if lease.kind != "seat"]
    return {
        "protocol": PROTOCOL,
        "room_id": room.settings.room_id,
        "last_id": message_id(room.position),
        "ts": format_time(room.ts) if room.position else None,
        "heartbeat_seconds": as_seconds(room.settings.heartbeat),
        "remember_seconds": as_seconds(room.settings.remember),
        "members": {name: member_view(room, name, now) for name in room.members},
        "coordinator": coordinator_view(room, now),
        "tasks": {name: task_view(room, task, now) for name, task in room.tasks.items()},
        "leases": [lease_view(room, each, now) for each in leases if each.wait_until is None],
        "queue": [lease_view(room, each, now) for each in leases if each.wait_until is not None],
        "records": to_builtins(room.records),
        "decisions": {key: decision_view(room, each, now) for key, each in room.decisions.items()},
        "barriers": {key: barrier_view(room, each, now) for key, each in room.barriers.items()},
    }


def member_view(room: RoomState, name: str, clock: int | None = None) -> View:
    member, now = room.members[name], clock or room.clock
    return {
        "live": room.is_live(name, now),
        "left": member.left,
        "candidate": member.candidate,
        "capabilities": list(member.capabilities),
        "silent_seconds": whole_seconds(now - member.heard),
    }


def coordinator_view(room: RoomState, clock: int | None = None) -> View:
    lease = room.coordinator
    return {
        "epoch": room.seat.epoch,
        "holder": lease and lease.holder,
        "request": lease and message_id(lease.request),
        "remaining_seconds": lease and whole_seconds(lease.deadline - (clock or room.clock)),
    }


def lease_view(room: RoomState, lease: Lease, clock: int | None = None) -> View:
    waiting = "claimed" if lease.wait_until is None else "queued"
    return {
        "request": message_id(lease.request),
        "kind": lease.kind,
        "state": waiting if lease.token is None else "held",
        "holder": lease.holder,
        "token": lease.token,
        "resources": list(lease.resources),
        "mode": lease.mode,
        "note": lease.note,
        "task_id": lease.task_id,
        "lease_seconds": as_seconds(lease.length),
        "remaining_seconds": whole_seconds(lease.deadline - (clock or room.clock)),
    }


def task_view(room: RoomState, task: Task, clock: int | None = None) -> View:
    now = clock or room.clock
    lease = None if task.request is None else room.leases[task.request]
    return {
        "task_id": task.id,
        "state": task.state,
        "producer": task.producer,
        "announcement": message_id(task.position),
        "age_seconds": whole_seconds(now - task.announced),
        "payload": task.payload,
        "capabilities": list(task.capabilities),
        "required_steps": list(task.required_steps),
        "depends_on": list(task.depends_on),
        "waiting_on": list(task.waiting_on),
        "resources": list(task.resources),
        "ack": task.ack,
        "holder": lease and lease.holder,
        "request": lease and message_id(lease.request),
        "token": lease and lease.token,
        "remaining_seconds": lease and whole_seconds(lease.deadline - now),
        "attempts": task.attempts,
        "max_attempts": task.max_attempts,
        "history": [
            {"holder": a.holder, "token": a.token, "outcome": a.outcome, "error": a.error}
            for a in task.history
        ],
        "steps": to_builtins(task.steps),
        "late_results": [to_builtins(late) for late in task.late_results],
        "result": task.result,
        "error": task.error,
    }


def decision_view(room: RoomState, decision: Decision, clock: int | None = None) -> View:
    return {
        "proposal_id": decision.id,
        "state": decision.state,
        "proposer": decision.proposer,
        "question": decision.question,
        "voters": list(decision.voters),
        "quorum": decision.quorum,
        "options": list(decision.options),
        "commit": decision.commit,
        "votes": dict(decision.votes),
        "choice": decision.choice,
        "remaining_seconds": whole_seconds(decision.deadline - (clock or room.clock)),
    }


def barrier_view(room: RoomState, barrier: Barrier, clock: int | None = None) -> View:
    return {
        "phase": barrier.phase,
        "state": barrier.state,
        "opener": barrier.opener,
        "roster": list(barrier.roster),
        "fallback": barrier.fallback,
        "quorum": barrier.quorum,
        "arrived": dict(barrier.arrived),
        "missing": list(barrier.missing),
        "remaining_seconds": whole_seconds(barrier.deadline - (clock or room.clock)),
    }
