"""One room as a gateway holds it: folded once, for all of its clients."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from roomlog.bus.errors import LogUnreachable, RoomlogError
from roomlog.bus.log import Log
from roomlog.bus.reader import Reader
from roomlog.gateway.coalesced import Coalesced
from roomlog.gateway.feed import Feed
from roomlog.gateway.past import Past
from roomlog.gateway.problems import Problem, outcome_unknown
from roomlog.gateway.selection import Item
from roomlog.gateway.subjects import Watches
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.verdicts import Verdict

T = TypeVar("T")
_TICK_SECONDS = 2.0


class Room:
    def __init__(self, log: Log) -> None:
        self.name = log.room
        self.log = log
        self.reader = Reader(log)
        self.feed = Feed(self.reader)
        self.past = Past(self.reader)
        self.watches = Watches(self.reader)
        self.reader.listeners += [self.feed, self.past, self.watches]
        # After it, a read shows every write that any gateway has answered.
        self.catch_up = Coalesced(self._catch_up)
        self._requests: set[asyncio.Task[Any]] = set()
        self.log_end = 0
        self.caught_up_at = asyncio.get_running_loop().time()

    @property
    def position(self) -> int:
        if self.reader.error is not None:
            raise self.reader.error
        return self.reader.state.position

    async def start(self) -> None:
        await self.reader.start()

    async def _catch_up(self) -> None:
        folded, asked_at = self.position, asyncio.get_running_loop().time()
        self.log_end = await self.log.last_position()
        if self.log_end < folded:  # the reader will find out whether history has changed
            raise LogUnreachable(f"room {self.name!r} ends before {message_id(folded)}")
        await self.reader.reach(self.log_end)
        self.caught_up_at = asked_at

    async def settle(self) -> None:
        """If a deadline is overdue, give its tick a moment, so that no read shows a dead lease."""
        due, position = self.reader.state.next_deadline, self.position
        if due is not None and due <= self.reader.now():
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self.reader.reach(position + 1)

    async def items(self, after: int, limit: int) -> list[Item]:
        limit = min(limit, self.position - after)
        if limit <= 0:
            return []
        return self.feed.after(after, limit) or await self.past.after(after, limit)

    async def entry(self, position: int) -> Entry | None:
        if not 1 <= position <= self.position:
            return None
        if kept := self.feed.after(position - 1, 1):
            return kept[0].entry
        if position == self.position:
            return self.reader.last
        return next(iter(await self.log.read(position - 1, 1)), None)

    async def check_history(self, position: int, fingerprint: str | None) -> None:
        """Refuse a client whose last-seen entry is not in this log (rule A6)."""
        entry = await self.entry(position) if fingerprint else None
        changed = position and fingerprint and (entry is None or entry.fingerprint != fingerprint)
        if changed or position > self.position:
            raise Problem(
                "history_changed",
                f"room {self.name!r} does not hold the {message_id(position)} that you read: its "
                "log was recreated or rolled back; stop what you hold and start afresh",
            )

    async def post(self, sender: str, body: bytes) -> Verdict:
        """One append, never repeated: only the sender knows whether a second copy is safe."""
        position = await self.log.append(sender, body)
        with suppress(RoomlogError):
            await self.reader.reach(position)
            for item in await self.items(position - 1, 1):
                if (item.entry.sender, item.entry.body) == (sender, body):
                    return item.verdict
        raise outcome_unknown(
            f"the log took it as {message_id(position)}, but its verdict could not be read",
            id=message_id(position),
        )

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For a client's request, which is carried out even if the client leaves at once."""
        task = asyncio.create_task(work)
        self._requests.add(task)
        task.add_done_callback(self._requests.discard)
        return task

    async def close(self) -> None:
        await self.reader.close()
        await self.log.close()
        await self.catch_up.finish()
        for task in self._requests:
            task.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
