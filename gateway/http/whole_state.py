"""`/state`, written in pieces, since a large room's takes seconds."""

from collections.abc import Awaitable, Callable, Iterator, Set
from copy import copy
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict

from roomlog.bus import pacing
from roomlog.protocol import views
from roomlog.protocol.pieces import PIECE_BYTES, PieceWriter
from roomlog.protocol.state import RoomState

_MANY: dict[str, Callable[[RoomState, int, str], object]] = {
    "tasks": lambda room, now, key: views.task_view(room, room.tasks[key], now),
    "records": lambda room, now, key: views.record_view(room, key),
    "decisions": lambda room, now, key: views.decision_view(room, room.decisions[key], now),
    "barriers": lambda room, now, key: views.barrier_view(room, room.barriers[key], now),
}
TABLES = tuple(_MANY)
_SIGN_OF_A_REF = b'_ref":{'


class WholeState:
    """The JSON of `views.room_view`. Only `read` needs the state to stand still."""

    def __init__(self, omitted: Set[str] = frozenset()) -> None:
        self._omitted = omitted  # of `TABLES`: they are left empty
        self._fields: dict[str, Any] = {}
        self._with_refs: list[tuple[str, str, object]] = []

    async def read(self, room: RoomState, now: int | None = None) -> None:
        now, rest, size = now or room.clock, copy(room), 0
        for name in _MANY:
            setattr(rest, name, {})
        self._fields = asdict(views.room_view(rest, now))
        for name, view_of in _MANY.items():
            show = partial(view_of, room, now)
            for key in () if name in self._omitted else getattr(room, name):
                text = msgspec.json.encode(view := show(key))
                self._fields[name][key] = msgspec.Raw(text)
                if _SIGN_OF_A_REF in text:
                    self._with_refs.append((name, key, view))
                if (size := size + len(text)) >= PIECE_BYTES:
                    size = 0
                    await pacing.breathe()

    async def fill(self, with_values: Callable[[object], Awaitable[object]]) -> None:
        for name, key, view in self._with_refs:
            self._fields[name][key] = await with_values(view)
            await pacing.breathe()

    def pieces(self) -> Iterator[bytes]:
        out = PieceWriter()
        for name, value in self._fields.items():
            if name in _MANY:
                yield from out.mapping(name, _taken(value))
            else:
                out.value(name, value)
        yield out.end()


def _taken(rows: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Frees each row as it is sent."""
    return ((key, rows.pop(key)) for key in list(rows))
