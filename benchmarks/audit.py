"""Reads a room's log back after a case, to see that the work which was timed was done."""

from collections import Counter
from collections.abc import AsyncIterator

from stage import check

from roomlog.bus import open_log
from roomlog.bus.history import read_batches
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Judged


async def replay(url: str, room: str) -> AsyncIterator[Judged]:
    state = RoomState()
    async with await open_log(url, room, create=False) as log:
        async for batch in read_batches(log, 0):
            for entry in batch:
                yield judge(state, entry)


async def tally(url: str, room: str) -> Counter[str]:
    """How many there are of each event, such as `lease.granted`, and message, as `TaskClaim`."""
    counts: Counter[str] = Counter()
    async for judged in replay(url, room):
        counts[type(judged.message).__name__] += 1
        counts.update(event.type for event in judged.verdict.events)
    return counts


async def expect(url: str, room: str, events: dict[str, int]) -> Counter[str]:
    """The log holds exactly so many of these events, and no lease in it lapsed."""
    counts = await tally(url, room)
    for name, wanted in {**events, "lease.lapsed": 0}.items():
        check(counts[name] == wanted, f"room {room} has {counts[name]} of {name}, not {wanted}")
    return counts
