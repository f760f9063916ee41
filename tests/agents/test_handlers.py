"""What a worker pool makes of handlers that are awkward, or that rely on their surroundings."""

import asyncio
import gc
import weakref
from asyncio import create_task, sleep
from contextvars import ContextVar

import pytest

from roomlog.agents import GiveUp
from support.waiting import eventually
from support.world import forever, virtual

TENANT = ContextVar("tenant", default="nobody")


async def state_of(handle, *states):
    async def reached():
        status = await handle.status()
        return status["state"] in states and status

    return await eventually(reached, 300, 1)


@virtual
async def test_each_handler_starts_from_the_context_of_the_call_to_work(world):
    room = await world.join("p")

    async def handler(task):
        seen = TENANT.get()
        TENANT.set(f"set by {task.id}")
        return seen

    backlog = [await room.announce() for _ in range(3)]
    TENANT.set("the caller's")
    worker = create_task(room.work(handler, max_tasks=4))
    await sleep(5)
    handles = [*backlog, await room.announce()]
    await worker
    assert [await handle.result() for handle in handles] == ["the caller's"] * 4


@virtual
async def test_a_handler_that_hangs_in_its_clean_up_does_not_renew_for_ever(world):
    room = await world.join("p")

    async def handler(task):
        try:
            return task.payload or await forever()
        finally:
            if not task.payload:
                await forever()

    worker = create_task(room.work(handler, lease_seconds=10, time_limit_seconds=100, max_tasks=2))
    status = await state_of(await room.announce(max_attempts=1), "dead")
    assert "time limit of 100 s" in status["error"] and 110 < world.now < 112
    assert await (await room.announce("next")).result() == "next"
    await worker


@pytest.mark.parametrize(
    ("error", "state", "attempts", "text"),
    [
        (GiveUp("hopeless"), "dead", 1, "hopeless"),
        (OSError("no route"), "dead", 3, "OSError: no route"),
    ],
)
@virtual
async def test_an_error_counts_the_same_inside_a_task_group(world, error, state, attempts, text):
    room = await world.join("p")

    async def fail():
        raise error

    async def handler(task):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    world.loop.create_task(room.work(handler))
    status = await state_of(await room.announce(), "dead", "parked")
    assert (status["state"], status["attempts"], status["error"]) == (state, attempts, text)


@virtual
async def test_a_once_only_step_inside_a_task_group_parks_its_task(world):
    room, sent = await world.join("p"), []

    async def send():
        sent.append(1)
        if len(sent) == 1:
            raise OSError("timed out")

    async def handler(task):
        async with asyncio.TaskGroup() as group:
            group.create_task(task.step("send", send, once=True))

    world.loop.create_task(room.work(handler))
    handle = await room.announce()
    assert (await state_of(handle, "dead", "parked"))["state"] == "parked"
    assert len(sent) == 1
    await handle.retry()
    await handle.result()
    assert len(sent) == 2


@pytest.mark.parametrize(
    ("receipt", "why"),
    [(object(), "neither JSON"), ("x" * 600_000, "the limit is")],
    ids=["not JSON", "too big"],
)
@pytest.mark.usefixtures("low_value_limit")
@virtual
async def test_an_effect_whose_result_cannot_be_logged_is_not_repeated(world, receipt, why):
    room, sent = await world.join("p"), []

    async def send():
        sent.append(1)
        return receipt

    async def handler(task):
        return await task.step("send", send)

    world.loop.create_task(room.work(handler))
    handle = await room.announce()
    status = await state_of(handle, "dead", "parked")
    assert (status["state"], len(sent)) == ("parked", 1)
    assert "step send ran" in status["error"] and why in status["error"]
    await handle.retry(succeeded=["send"])
    assert (await handle.result(), len(sent)) == (None, 1)


@virtual
async def test_a_worker_that_could_only_fail_costs_no_task_an_attempt(world):
    room = await world.join("p")
    handle = await room.announce()
    with pytest.raises(TypeError, match="a function that takes the task"):
        await room.work(lambda: None)
    with pytest.raises(TypeError, match=r"payload_model is .*OSError"):
        await room.work(print, payload_model=OSError)
    assert (await handle.status())["attempts"] == 0


@virtual
async def test_a_step_with_a_wrong_model_is_refused_before_its_effect(world):
    room, sent = await world.join("p"), []

    async def handler(task):
        await task.step("send", sent.append, 1, returns=OSError)

    handle = await room.announce(max_attempts=1)
    await room.work(handler, max_tasks=1)
    assert "returns is <class 'OSError'>" in (await handle.status())["error"] and not sent


@virtual
async def test_an_ended_attempt_is_freed_without_the_garbage_collector(world):
    room, attempts = await world.join("a"), []

    async def handler(task):
        attempts.append(weakref.ref(task))
        await task.step("nap", sleep, 0)

    await room.announce()
    gc.disable()
    try:
        await room.work(handler, max_tasks=1)
        await sleep(1)
        assert [attempt() for attempt in attempts] == [None]
    finally:
        gc.enable()


@virtual
async def test_what_is_cached_of_a_function_does_not_keep_it_alive(world):
    room, effects = await world.join("a"), []

    async def handler(task):
        async def effect() -> set[int]:
            return {1}

        effects.append(weakref.ref(effect))
        return [await task.step(name, effect) == {1} for name in ("first", "cached")]

    handle = await room.submit(handler)
    await room.work([handler], max_tasks=1)
    assert await handle.result() == [True, True]
    gc.collect()
    assert [effect() for effect in effects] == [None]
