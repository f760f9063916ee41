"""Wait for a condition, never for a length of time."""

import asyncio
import inspect
import time


async def eventually(condition, timeout=30.0, interval=0.01):
    """Call `condition` (plain or async) until its result is true, and return that result."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        assert loop.time() < deadline, _never(condition, result, timeout)
        await asyncio.sleep(interval)


def eventually_sync(condition, timeout=30.0, interval=0.01):
    """`eventually`, for tests that run no event loop."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, _never(condition, result, timeout)
        time.sleep(interval)
    return result


def _never(condition, result, timeout):
    return f"{condition!r} still gave {result!r} after {timeout} s"
