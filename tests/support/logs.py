"""Helpers for tests that work on a `Log` directly."""

import asyncio
from contextlib import aclosing, asynccontextmanager, suppress

from roomlog.bus import LogUnreachable
from support.waiting import eventually


async def fill(log, count, sender="a"):
    """Append `count` numbered entries at once; returns their positions."""
    return await asyncio.gather(*(log.append(sender, b"%d" % n) for n in range(count)))


async def read_all(log, after=0):
    entries = []
    while batch := await log.read(after + len(entries), 1000):
        entries += batch
    return entries


async def append_patiently(log, sender, body):
    """Append through an outage. The entry may land more than once."""

    async def attempt():
        with suppress(LogUnreachable):
            return await log.append(sender, body)

    return await eventually(attempt, timeout=90, interval=0.1)


class Follower:
    def __init__(self, log, last_seen):
        self.entries = []
        self.task = asyncio.create_task(self._run(log, last_seen))

    async def _run(self, log, last_seen):
        async with aclosing(log.follow(last_seen)) as batches:
            async for batch in batches:
                assert batch
                self.entries += batch

    async def reaches(self, position):
        """Wait until it has read `position`; returns all that it has read."""

        def there():
            if self.task.done():
                self.task.result()
            return self.entries and self.entries[-1].position >= position

        await eventually(there, timeout=90, interval=0.002)
        return self.entries

    async def fails(self):
        """Raise the error that ends it."""
        async with asyncio.timeout(60):
            await self.task


@asynccontextmanager
async def following(log, last_seen=None):
    follower = Follower(log, last_seen)
    try:
        yield follower
    finally:
        follower.task.cancel()
        await asyncio.gather(follower.task, return_exceptions=True)
