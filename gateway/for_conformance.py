"""The gateway that `roomlog conformance --gateway` puts in front of an agent."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from roomlog.gateway.server import Gateway
from roomlog.gateway.settings import Settings


@asynccontextmanager
async def serve(log_url: str, room: str, agent: str) -> AsyncIterator[tuple[int, str]]:
    """Gives its port on loopback, and a member's token."""
    async with Gateway(log_url, Settings(port=0, only_rooms=(room,))) as gateway:
        yield int(gateway.url.rpartition(":")[2]), await gateway.issue(agent, rooms=[room])
