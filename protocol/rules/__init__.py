"""Gives each entry its verdict, by the checks J1 to J8 in their order.

`judge` is the only way in. It makes the checks that all types share, then calls the type's rule
from `_RULES`. A rule either refuses and changes nothing, or changes the state and accepts. Time
passes only by entries' stamps: the handlers in `_ON_DEADLINE` run before the entry is decoded.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from roomlog.protocol import messages as wire
from roomlog.protocol import state
from roomlog.protocol.codec import InvalidMessage, decode
from roomlog.protocol.entry import Entry
from roomlog.protocol.indexes.idempotency import GRACE, KeyUse, digest
from roomlog.protocol.names import is_agent_name
from roomlog.protocol.rules import (
    attempts,
    barriers,
    claims,
    coordinator,
    decisions,
    hops,
    interventions,
    leases,
    limits,
    members,
    opening,
    records,
    resources,
    space,
    task_states,
    tasks,
    waits,
)
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import parse_time
from roomlog.protocol.verdicts import Judged, Verdict
from roomlog.protocol.versions import UnsupportedProtocol as UnsupportedProtocol


def judge(room: RoomState, entry: Entry) -> Judged:
    """Fold the log's next entry into `room`.

    Raises `UnsupportedProtocol` where a reader must stop (rules O2, O4), and `room` is then of no
    further use. No other content can make it raise.
    """
    position, sender, ts = entry.position, entry.sender, entry.ts
    if position != room.position + 1:
        raise ValueError(f"expected msg_{room.position + 1:x}, not {entry.id}")
    sets_protocol = (position == 1 or entry.upgrade) and opening.choose_protocol(room, entry)
    if position == 1:
        room.clock = ts
    elif ts > room.ts:
        room.clock += ts - room.ts
    room.position, room.ts, room.entry_id = position, ts, f"msg_{position:x}"
    if room.protocol > 1:
        room.entry_size = len(entry.body)
    deadlines, forgetting = room.deadlines.heap, room.forgetting.heap
    if (deadlines and deadlines[0][0] <= room.clock) or (
        forgetting and forgetting[0][0] <= room.clock
    ):
        _fire_deadlines(room)

    message = None
    try:
        if sender not in room.members and not is_agent_name(sender):
            raise InvalidMessage("its sender has no valid agent name")
        message = decode(entry.body, room.protocol)
    except InvalidMessage as error:
        verdict = room.refuse(error.code, str(error))
    else:
        verdict = _judge_message(room, entry, message)
        if type(message) in _SPEND_HOPS and position not in room.hops:
            hops.note(room, (verdict.hops or 0) if room.protocol > 1 else 0)
        if room.unblocked or room.limits_to_serve:
            _serve_queues(room)
    if sets_protocol:
        opening.check_applied(entry, verdict)
    if room.events:
        verdict.events = tuple(room.events)
        room.events.clear()
    return Judged(entry, message, verdict)


def _fire_deadlines(room: RoomState) -> None:
    for deadlines in (room.deadlines, room.forgetting):
        while deadlines.heap and deadlines.heap[0][0] <= room.clock:
            kind, subject = due = deadlines.heap[0][2]
            deadlines.discard(due)
            _ON_DEADLINE[kind](room, subject)
    # Only now, so that a waiter whose own place is overdue is gone before anything is granted.
    _serve_queues(room)


def _serve_queues(room: RoomState) -> None:
    resources.serve_queue(room)
    limits.serve_queues(room)


def _judge_message(room: RoomState, entry: Entry, message: wire.Message) -> Verdict:
    sender, key, clock = entry.sender, message.idempotency_key, room.clock
    if key is not None and (use := room.keys.uses.get((sender, key))) and clock < use.until:
        if use.same_body(entry.body, ignore_meta=room.protocol > 1):
            return replace(use.answer(), duplicate=True, events=())
        detail = f"the key was used for another message, {use.answer().id}"
        return room.refuse("idempotency_conflict", detail)

    time_left = None
    if message.expires_at is not None:
        time_left = parse_time(message.expires_at) - entry.ts
        if time_left <= 0:
            return room.refuse("expired", f"it reached the log after {message.expires_at}")

    members.mark_seen(room, sender)
    if message.token is not None:
        lease = room.by_token.get(message.token)
        if lease is None or lease.holder != sender:
            kept = attempts.keep_late(room, sender, message)
            return room.refuse("stale_token", "the sender has no live lease with it", kept=kept)
    if message.epoch is not None and (stale := coordinator.refuse_stale(room, sender, message)):
        return stale

    kind, protocol_2 = type(message), room.protocol > 1
    if protocol_2 and (full := space.refuse(room, sender, message)):
        return full
    if kind not in _SPEND_HOPS:
        verdict = _RULES[kind](room, sender, message)
    elif (hops_left := hops.left_for(room, message)) < 0:
        return room.refuse("hops_exhausted", f"{message.in_reply_to} takes no more replies")
    elif (verdict := _RULES[kind](room, sender, message)).ok:
        hops.note(room, hops_left)
        verdict.hops = hops_left
    if key is not None and verdict.ok and not space.keys_full(room, sender, space.WORK_IN_HAND):
        remember = room.settings.remember
        keep_for = remember if time_left is None else min(remember, time_left + GRACE)
        body = entry.body
        if message.meta is not None and protocol_2:
            body = digest(body, ignore_meta=True)
        weight = space.key_weight(room, kind, verdict) if protocol_2 else 0
        room.keys.keep(KeyUse(sender, key, clock + keep_for, body, verdict, weight), clock)
    return verdict


def _tick(room: RoomState, sender: str, message: wire.RoomTick) -> Verdict:
    return room.accept()


def _carry(room: RoomState, sender: str, message: wire.Application) -> Verdict:
    return room.accept(unknown_agents=room.unknown_agents(message.recipients))


_SPEND_HOPS = frozenset({wire.Application, wire.TaskAnnounce})
_RULES: dict[type[wire.Message], Callable[[RoomState, str, Any], Verdict]] = {
    wire.Application: _carry,
    wire.RoomOpen: opening.open_room,
    wire.RoomUpgrade: opening.upgrade,
    wire.RoomTick: _tick,
    wire.MemberJoin: members.join,
    wire.MemberHeartbeat: members.join,
    wire.MemberLeave: members.leave,
    wire.TaskAnnounce: tasks.announce,
    wire.TaskClaim: claims.claim,
    wire.TaskAck: claims.ack,
    wire.TaskClosed: claims.closed,
    wire.TaskStep: attempts.step,
    wire.TaskComplete: attempts.complete,
    wire.TaskFail: attempts.fail,
    wire.TaskUpdate: attempts.update,
    wire.TaskWait: waits.wait,
    wire.TaskSignal: waits.signal,
    wire.TaskReceive: waits.receive,
    wire.TaskCancel: interventions.cancel,
    wire.TaskRetry: interventions.retry,
    wire.TaskDismiss: interventions.dismiss,
    wire.LeaseLimit: limits.set_limit,
    wire.LeaseAcquire: resources.acquire,
    wire.LeaseRenew: leases.renew,
    wire.LeaseRelease: leases.release,
    wire.LeaseRevoke: leases.revoke,
    wire.RecordPut: records.put,
    wire.CoordinatorHeartbeat: coordinator.heartbeat,
    wire.CoordinatorDirective: coordinator.keep_seat,
    wire.CoordinatorResign: coordinator.resign,
    wire.DecisionPropose: decisions.propose,
    wire.DecisionVote: decisions.vote,
    wire.DecisionCommit: decisions.commit,
    wire.BarrierOpen: barriers.open_barrier,
    wire.BarrierCheckin: barriers.check_in,
    wire.BarrierResolve: barriers.resolve,
}
_ON_DEADLINE: dict[int, Callable[[RoomState, Any], None]] = {
    state.LEASE_END: leases.lapse,
    state.TASK_EXPIRY: task_states.expire,
    state.TASK_BACKOFF: attempts.end_backoff,
    state.TASK_WAKE: task_states.wake_on_time,
    state.TASK_TURN: claims.review_right_of_way,
    state.LIMIT_PERIOD: limits.serve_later,
    state.DECISION_END: decisions.reach_deadline,
    state.BARRIER_END: barriers.reach_deadline,
    state.OPEN_PAGE: RoomState.open_page,
    state.FORGET_TASK: tasks.forget,
    state.FORGET_DECISION: decisions.forget,
    state.FORGET_BARRIER: barriers.forget,
    state.FORGET_RECORD: records.forget,
    state.FORGET_MEMBER: members.forget,
}
