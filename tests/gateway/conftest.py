from contextlib import AsyncExitStack

import httpx
import pytest

from roomlog.bus import open_log
from roomlog.gateway import Gateway, Settings
from support.gateway import Client


@pytest.fixture
async def http():
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(timeout=90, trust_env=False, verify=False, limits=limits) as http:
        yield http


@pytest.fixture
async def start(memory_url):
    """`await start(log_url, **settings)` gives a gateway in this process."""
    async with AsyncExitStack() as stack:

        async def start(log_url=memory_url, **settings):
            return await stack.enter_async_context(Gateway(log_url, Settings(port=0, **settings)))

        yield start


@pytest.fixture
async def gateway(start):
    return await start()


@pytest.fixture
def client_of(http):
    async def client_of(gateway, agent="a", room="main", **scope):
        return Client(http, gateway.url, room, await gateway.issue(agent, **scope))

    return client_of


@pytest.fixture
async def a(gateway, client_of):
    return await client_of(gateway, "a")


@pytest.fixture
async def b(gateway, client_of):
    return await client_of(gateway, "b")


@pytest.fixture
async def direct(memory_url):
    """The room `main`, without the gateway."""
    async with await open_log(memory_url, "main") as log:
        yield log


@pytest.fixture
def clients():
    """How many requests and WebSockets a gateway has in progress."""
    return lambda gateway: len(gateway._service.clients.current)
