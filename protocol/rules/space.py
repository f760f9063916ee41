"""The bounds on the bytes that a room remembers, and on each sender's keys (rules O5, O6)."""

from typing import Any

from roomlog.protocol import messages as wire
from roomlog.protocol.model import Task
from roomlog.protocol.rules import records
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Verdict

# How many times `max_bytes` each may use. Work in hand gets more, so that a full room can drain.
NEW_WORK, WORK_IN_HAND = 1, 2
_SHARES: dict[type[wire.Message], int] = {
    wire.TaskAnnounce: NEW_WORK,
    wire.TaskSignal: NEW_WORK,
    wire.RecordPut: NEW_WORK,
    wire.DecisionPropose: NEW_WORK,
    wire.BarrierOpen: NEW_WORK,
    wire.TaskStep: WORK_IN_HAND,
    wire.TaskUpdate: WORK_IN_HAND,
    wire.TaskWait: WORK_IN_HAND,
    wire.TaskComplete: WORK_IN_HAND,
    wire.TaskRetry: WORK_IN_HAND,
    wire.LeaseAcquire: WORK_IN_HAND,
    wire.BarrierCheckin: WORK_IN_HAND,
}
KEY_WEIGHT = 256
LEAST_KEY_ALLOWANCE = 2**26
SHORT_ERROR = 256
_CLAIM_OR_ACK = (wire.TaskClaim, wire.TaskAck)  # their verdicts carry a payload and steps
_KEEP_OR_FINISH = (
    wire.LeaseRenew,
    wire.LeaseRelease,
    wire.TaskWait,
    wire.TaskComplete,
    wire.TaskFail,
    wire.CoordinatorHeartbeat,
    wire.CoordinatorResign,
)


def refuse(room: RoomState, sender: str, message: wire.Message) -> Verdict | None:
    share = _SHARES.get(type(message))
    if share and not fits(room, share) and not _deletes(message):
        return room.refuse_full("bytes of live state", room.max_bytes)
    if room.keys.weights.get(sender, 0) < LEAST_KEY_ALLOWANCE or message.idempotency_key is None:
        return None
    share = NEW_WORK if type(message) in _CLAIM_OR_ACK else WORK_IN_HAND
    if _keeps_or_finishes(message) or not keys_full(room, sender, share):
        return None
    most = share * key_allowance(room)
    detail = (
        f"the idempotency keys of {sender} have reached the limit of {most:,} bytes; "
        "wait for some to end, and give messages an `expires_at` so that they end sooner"
    )
    return room.refuse("limit_exceeded", detail)


def key_allowance(room: RoomState) -> int:
    return max(room.max_bytes, LEAST_KEY_ALLOWANCE)


def keys_full(room: RoomState, sender: str, share: int) -> bool:
    weight = room.keys.weights.get(sender, 0)
    if weight < LEAST_KEY_ALLOWANCE:
        return False
    most = share * key_allowance(room)
    return weight >= most and room.keys.weight_of(sender, room.clock) >= most


def _keeps_or_finishes(message: wire.Message) -> bool:
    """A refusal would cost a lease or a result, and a repeat does no harm without its key."""
    if isinstance(message, wire.TaskStep):
        return message.status == "succeeded"
    return type(message) in _KEEP_OR_FINISH


def _deletes(message: wire.Message) -> bool:
    return isinstance(message, wire.RecordPut) and records.deletes(message)


def fits(room: RoomState, share: int) -> bool:
    return room.size + room.entry_size <= share * room.max_bytes


def key_weight(room: RoomState, kind: type[wire.Message], verdict: Verdict) -> int:
    """A key keeps its verdict, which can be far larger than the entry."""
    items = verdict.lost + verdict.missing + verdict.resources + verdict.unknown_agents
    weight = KEY_WEIGHT * (1 + len(items))
    if verdict.resources:
        weight += sum(map(len, verdict.resources)) + len(verdict.note or "")
    return weight + room.tasks[verdict.task_id or ""].size if kind in _CLAIM_OR_ACK else weight


def charge_error(room: RoomState, task: Task, text: str | None) -> str | None:
    """What to keep of `text`. A full room must still let a task stop, so it keeps less."""
    if text and not fits(room, WORK_IN_HAND):
        text = text[:SHORT_ERROR]
    room.charge(task)
    return text


def extent(value: Any) -> int:
    """A size that does not depend on how the value was spelt."""
    if isinstance(value, dict):
        return 1 + sum(len(key) + extent(item) for key, item in value.items())
    if isinstance(value, list):
        return 1 + sum(map(extent, value))
    return 1 + len(value) if isinstance(value, str) else 1
