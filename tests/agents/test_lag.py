"""What counts as a reader's lag, and what a worker does about it."""

import asyncio
from random import Random

import pytest

from roomlog.agents.joining import join_log
from support.world import virtual

HOUR = 3600


async def nothing(task):
    pass


def keep_busy(world):
    """Another sender posts ten entries a second, until the test ends."""

    async def post():
        while True:
            world.server.store("other", b'{"type":"note"}')
            await asyncio.sleep(0.1)

    world.stack.callback(asyncio.create_task(post()).cancel)


def skewed(world, seconds):
    return lambda: world.loop.wall_clock() + seconds * 10**6


@pytest.mark.parametrize("skew", [-HOUR, 0, HOUR])
@virtual
async def test_a_first_message_that_is_lost_is_sent_again_whatever_the_local_clock(world, skew):
    await world.join("first")
    keep_busy(world)
    room = await world.join("a", present=False, wall_clock=skewed(world, skew))
    log = world.logs["a"]
    log.lose_sends = 1
    world.loop.call_later(0.5, setattr, log, "lose_sends", 0)
    async with asyncio.timeout(2):
        await room.announce()


@pytest.mark.parametrize("step", [-HOUR, 0, HOUR])
@pytest.mark.parametrize("skew", [-HOUR, HOUR])
@virtual
async def test_clocks_that_are_wrong_hold_up_no_claim(world, skew, step):
    room = await world.join("a", wall_clock=skewed(world, skew), heartbeat_seconds=600)
    working = asyncio.create_task(room.work(nothing, max_tasks=1, lease_seconds=10))
    await asyncio.sleep(60)  # the room clock loses this silence if the log's clock steps back
    world.server.step_clock(step)
    keep_busy(world)
    world.server.store("other", b'{"type":"task.announce","task_id":"t","ack":"auto"}')
    async with asyncio.timeout(1):
        assert await working == 1


@virtual
async def test_a_worker_far_from_the_log_is_not_taken_to_be_behind(world):
    await world.join("first")
    keep_busy(world)
    log = world.server.connect()
    log.lag_seconds = 0.3
    async with join_log(log, "a", wall_clock=world.loop.wall_clock, rng=Random(0)) as room:
        await asyncio.gather(*(room.announce() for _ in range(10)))
        began = world.now
        await room.work(nothing, max_tasks=10, lease_seconds=2.5)
    assert world.now - began < 20  # three round trips a task


async def behind(world, **options):
    """A worker that has run one task, and puts off its claim of the task `t`."""
    producer, worker, *_ = [await world.join(name) for name in ("producer", "worker", *"abcd")]
    worker._session.rng.random = lambda: 0.9  # so each pause outlasts the gap between batches
    keep_busy(world)
    await producer.announce(task_id="first")
    working = asyncio.create_task(worker.work(lease_seconds=10, **options))
    await asyncio.sleep(0.5)
    world.logs["worker"].lag_seconds = 1.5
    await asyncio.sleep(3)
    await producer.announce(task_id="t")
    await asyncio.sleep(4)
    assert world.state.tasks["t"].state == "open"
    return producer, working


@virtual
async def test_a_worker_that_is_told_to_stop_while_it_puts_off_a_claim_does_not_claim(world):
    async def slow(task):
        await asyncio.sleep(20)

    stop = asyncio.Event()
    _, working = await behind(world, handler=slow, concurrency=2, stop=stop)
    stop.set()
    world.logs["worker"].lag_seconds = 0
    assert await working == 1
    assert len(world.said("task.claim")) == 1


@virtual
async def test_a_task_that_went_meanwhile_is_not_claimed_and_the_wait_was_not_idle_time(world):
    producer, working = await behind(world, handler=nothing, idle_seconds=7)
    await producer.work(nothing, max_tasks=1)
    world.logs["worker"].lag_seconds = 0
    went_at = world.now
    assert await working == 1
    assert len(world.said("task.claim", "worker")) == 1
    assert world.now - went_at >= 7


@pytest.mark.parametrize("step", [-HOUR, 0, HOUR])
@virtual
async def test_a_reader_that_is_behind_still_fires_a_deadline_once_the_room_is_quiet(world, step):
    await world.join("a", heartbeat_seconds=600)
    world.logs["a"].lag_seconds = 2
    world.server.store("gone", b'{"type":"lease.acquire","resources":["x"],"lease_seconds":5}')
    world.server.step_clock(step)
    await asyncio.sleep(20)
    assert "lease.lapsed" in world.events()
