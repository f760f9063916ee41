"""Hop counts, which end reply chains whatever the agents do (rules H1 to H3)."""

from roomlog.protocol.entry import position_of
from roomlog.protocol.messages import Message
from roomlog.protocol.state import RoomState

DEFAULT_HOPS = 8
WINDOW = 10_000


def left_for(room: RoomState, message: Message) -> int:
    """The hops that `message` has; negative if its parent had none."""
    own = DEFAULT_HOPS if message.max_hops is None else message.max_hops
    if message.in_reply_to is None:
        return own
    parent = position_of(message.in_reply_to)
    if parent in room.hops:
        inherited = room.hops[parent] - 1
        return inherited if message.max_hops is None else min(own, inherited)
    return own if room.hops_forgotten < parent < room.position else 0


def note(room: RoomState, hops: int) -> None:
    room.hops[room.position] = hops
    room.hops_order.append(room.position)
    if len(room.hops) > WINDOW:
        room.hops_forgotten = room.hops_order.popleft()
        del room.hops[room.hops_forgotten]
