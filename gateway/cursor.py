"""A client's place in a room's log."""

import asyncio
from typing import Self

from roomlog.bus.checks import BATCH_BYTES
from roomlog.gateway.room import Room
from roomlog.gateway.selection import EVERYTHING, Item, Selection
from roomlog.protocol.entry import Entry, message_id

_SCAN_ENTRIES = 1000
_PAGE_SCAN_ENTRIES = 50_000


class Cursor:
    def __init__(self, room: Room, position: int, selection: Selection = EVERYTHING) -> None:
        self.room = room
        self.position = position
        self._selection = selection
        self._last: Entry | None = None

    @classmethod
    async def open(cls, room: Room, position: int, selection: Selection) -> Self:
        cursor = cls(room, position, selection)
        if position == room.position:
            cursor._last = await room.entry(position)
        return cursor

    @property
    def behind(self) -> bool:
        return self.position < self.room.position

    def move_to(self, entry: Entry) -> None:
        self.position, self._last = entry.position, entry

    async def take(self, limit: int, max_bytes: int) -> list[Item]:
        """The next entries that pass the selection, from a stretch of bounded length."""
        selection, taken = self._selection, list[Item]()
        for item in await self.room.items(self.position, _SCAN_ENTRIES if selection else limit):
            self.move_to(item.entry)
            if selection.passes(item):
                taken.append(item)
                max_bytes -= len(item.entry.body)
                if len(taken) == limit or max_bytes <= 0:
                    break
        return taken

    async def take_page(self, limit: int) -> list[Item]:
        """As many as there are, within the bounds on one request's size and work."""
        items, space, stop = list[Item](), BATCH_BYTES, self.position + _PAGE_SCAN_ENTRIES
        while self.behind and len(items) < limit and space > 0 and self.position < stop:
            items += (taken := await self.take(limit - len(items), space))
            space -= sum(len(item.entry.body) for item in taken)
            if self.behind:
                await asyncio.sleep(0)
        return items

    async def wait(self, agent: str, seconds: float) -> None:
        """Return when there may be something to take, or after `seconds`."""
        if not self.behind:
            skipped = await self.room.feed.wait(self._selection, agent, seconds)
            if skipped is not None and skipped.position > self.position:
                self.move_to(skipped)

    def page(self, items: list[Item]) -> str:
        """`items`, which must be the last taken, with where to go on from."""
        mark = f'"{self._last.fingerprint}"' if self._last else "null"
        return (
            f'{{"messages":[{",".join([item.line for item in items])}],'
            f'"next":"{message_id(self.position)}","fingerprint":{mark},'
            f'"more":{"true" if self.behind else "false"}}}'
        )
