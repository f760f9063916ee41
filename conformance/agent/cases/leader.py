"""A candidate for coordinator: winning the seat, keeping it and losing it."""

from roomlog.conformance.agent.cases.common import Role, kept, seat, stood_down, working
from roomlog.conformance.agent.room import SUBJECT, TestRoom

role = Role("leader")


@role.check("leads only once it is elected", "A1")
async def _waits_for_seat(room: TestRoom) -> None:
    epoch = seat(room, "rival")
    await room.until(lambda: SUBJECT in room.state.candidates, "join as a candidate")
    await room.watch(0.5)
    room.post("rival", "coordinator.resign", epoch=epoch)
    room.post("rival", "member.leave")
    await working(room)


@role.check("keeps its seat", "A2", short_seat=True)
async def _keeps_seat(room: TestRoom) -> None:
    await kept(room, "the seat")


@role.check("stops leading when it is replaced", "A3", "A4")
async def _is_deposed(room: TestRoom) -> None:
    await working(room)
    room.post("operator", "lease.revoke", in_reply_to=f"msg_{room.state.seat.request:x}")
    seat(room, "rival")
    await stood_down(room)
