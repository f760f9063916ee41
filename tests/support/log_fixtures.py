"""Fixtures that open this test's room on each back end in turn."""

from contextlib import AsyncExitStack

import pytest

from roomlog.bus import open_log


@pytest.fixture(params=["memory", "sqlite", "nats"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def opened(room_name):
    """`await opened(url)` gives this test's room, and closes it afterwards."""
    async with AsyncExitStack() as stack:

        async def opened(url, room=room_name, **options):
            return await stack.enter_async_context(await open_log(url, room, **options))

        yield opened


@pytest.fixture
async def log(url, opened):
    return await opened(url)
