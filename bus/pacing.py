"""Works through a large state a piece at a time, so that the event loop keeps serving."""

import types
from collections.abc import Generator

from roomlog.bus.spool import Spool, new_state
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry
from roomlog.protocol.packing import Sliceable
from roomlog.protocol.state import RoomState

_SMALL_BYTES = 2**20


@types.coroutine
def breathe() -> Generator[None, None, None]:
    """`asyncio.sleep(0)`, without an import that would slow a cold edit hook."""
    yield


async def whole(data: Sliceable) -> bytes:
    if isinstance(data, bytes):
        return data
    import asyncio

    return await asyncio.to_thread(data.__getitem__, slice(None))


async def dump(state: RoomState, last: Entry) -> bytes | Spool:
    """`snapshot.dump`, in a file if it is large. Nothing may change `state` meanwhile.

    Other tasks run between pieces. With only one piece, none does.
    """
    writer, out = snapshot.Writer(state, last), Spool()
    for count, piece in enumerate(writer.body()):
        if count:
            await breathe()
        out.write(piece)
    out.head = writer.header()
    return out.finish()


async def load(data: Sliceable, last: Entry, *, lazy: bool = False) -> RoomState:
    """`snapshot.load`. Unless `lazy` it opens every page, so that listing tasks blocks no loop."""
    state = new_state()
    for _ in snapshot.load_into(state, data, last, lazy=lazy):
        if len(data) >= _SMALL_BYTES:
            await breathe()
    return state
