import asyncio
from asyncio import create_task, sleep

import pytest
from pydantic import BaseModel

from roomlog.agents import GiveUp, TaskFailed
from roomlog.protocol.rules import space
from support.world import forever, virtual


async def double(task):
    await sleep(0.1)
    return task.payload * 2


async def hang(task):
    await forever()


async def results(handles):
    return [await handle.result() for handle in handles]


@virtual
async def test_a_late_joiner_works_through_a_backlog_within_its_concurrency(world):
    producer = await world.join("p")
    handles = [await producer.announce(n) for n in range(100)]
    running, most = set(), 0

    async def handler(task):
        nonlocal most
        running.add(task.id)
        most = max(most, len(running))
        await sleep(1)
        running.remove(task.id)
        return task.payload * 2

    assert await (await world.join("w")).work(handler, concurrency=8, idle_seconds=1) == 100
    assert await results(handles) == list(range(0, 200, 2))
    assert most == 8
    claims = world.said("task.claim")
    assert len(claims) == 100
    assert sum("task_id" not in fields for fields, _ in claims) >= 98


@virtual
async def test_forty_idle_workers_make_one_claim_a_task_and_share_the_work(world):
    producer = await world.join("p")
    for number in range(40):
        world.spawn(f"w{number}", lambda room: room.work(double, concurrency=4))
    await sleep(1)
    for number in range(100):
        assert await (await producer.announce(number)).result() == number * 2
    claims = world.said("task.claim")
    assert len(claims) == 100
    assert len({verdict.holder for _, verdict in claims}) > 30


@virtual
async def test_no_work_starts_before_the_ack_and_a_restarted_producer_gives_it(world):
    async with world.joined("p") as producer:
        await producer.announce(1, task_id="t", ack="producer")
    started = []

    async def handler(task):
        started.append(world.now)

    world.spawn("w", lambda room: room.work(handler))
    await sleep(100)
    assert not started
    await (await world.join("p")).task("t").result()
    await sleep(1)
    assert len(started) == 1
    assert world.state.tasks["t"].attempts == 1
    assert len(world.said("task.closed", "p")) == 1


@virtual
async def test_tasks_whose_producer_is_gone_do_not_starve_the_rest(world):
    async with world.joined("gone") as producer:
        for _ in range(2):
            await producer.announce(0, ack="producer")
    world.spawn("w", lambda room: room.work(double))
    room = await world.join("p")
    async with asyncio.timeout(60):
        assert await (await room.announce(4)).result() == 8


@virtual
async def test_the_coordinator_acks_for_a_producer_that_is_gone(world):
    async with world.joined("gone") as producer:
        await producer.announce(2, task_id="t", ack="producer")
    world.spawn("w", lambda room: room.work(double))
    async with (await world.join("boss")).lead() as leader, asyncio.timeout(5):
        assert await leader.task("t").result() == 4


@virtual
async def test_a_producer_whose_keys_are_full_still_acks(world, monkeypatch):
    monkeypatch.setattr(space, "LEAST_KEY_ALLOWANCE", 1)
    opening = b'{"type":"room.open","protocol":2,"max_bytes":8192}'
    await world.server.connect().append("z", opening)
    room = await world.join("p")
    handle = await room.announce(2, ack="producer")
    for _ in range(32):
        await room.send("note")
    world.spawn("w", lambda room: room.work(double))
    async with asyncio.timeout(5):
        assert await handle.result() == 4
    assert [verdict.code for _, verdict in world.said("task.ack")] == ["limit_exceeded", "applied"]


@virtual
async def test_capabilities_dependencies_and_resources_are_respected(world):
    room, order = await world.join("p"), []

    async def handler(task):
        order.append(f"+{task.id}")
        await sleep(1)
        order.append(f"-{task.id}")

    gpu = await room.announce(task_id="gpu", capabilities="gpu")
    first = await room.announce(task_id="a", resources="src")
    await room.announce(task_id="b", resources=["src/x"])
    await room.announce(task_id="c", depends_on=[first, "b"])
    await room.work(handler, concurrency=9, idle_seconds=5)
    assert order == ["+a", "-a", "+b", "-b", "+c", "-c"]
    world.spawn("w", lambda room: room.work(handler), capabilities=["gpu"])
    await gpu.result()


@pytest.mark.parametrize("how", ["crash", "leave"])
@virtual
async def test_a_clean_leave_and_a_crash_free_the_same_but_only_a_crash_is_charged(world, how):
    async def main(room):
        await room.lease("x")
        async with room.lead():
            await room.work(hang)

    room, process = await world.join("p"), world.spawn("w", main)
    await room.announce(task_id="t")
    await sleep(5)
    process.crash() if how == "crash" else process.task.cancel()
    await sleep(60)
    status = await room.status()
    task = status["tasks"]["t"]
    assert (task["state"], task["attempts"], status["leases"]) == ("open", int(how == "crash"), [])
    assert (status["coordinator"]["holder"], status["members"]["w"]["live"]) == (None, False)


@virtual
async def test_failures_back_off_then_kill_the_task_and_its_dependants(world):
    room, tries = await world.join("p"), []

    async def handler(task):
        tries.append(round(world.now))
        raise KeyError("no such page")

    first = await room.announce(task_id="a")
    second = await room.announce(task_id="b", depends_on=first)
    world.loop.create_task(room.work(handler))
    with pytest.raises(TaskFailed, match="task b is dead: it depends on a, which is dead"):
        await second.result()
    with pytest.raises(TaskFailed, match="KeyError: 'no such page'"):
        await first.result()
    assert tries == [0, 1, 3]


@pytest.mark.parametrize(
    ("outcome", "attempts", "error"),
    [
        (GiveUp("hopeless"), 1, "hopeless"),
        (asyncio.CancelledError(), 3, "CancelledError"),
        (ValueError("\ud800" + "x" * 9000), 3, r"ValueError: \\ud800x"),
        (object(), 1, "result cannot be sent.*neither JSON"),
        ("x" * 600_000, 1, "result cannot be sent.*the limit is"),
        ("done, trust me", 3, "required steps have not succeeded: test"),
    ],
    ids=["give up", "stray cancel", "odd text", "not JSON", "too big", "no evidence"],
)
@pytest.mark.usefixtures("low_value_limit")
@virtual
async def test_whatever_a_handler_does_the_task_says_so(world, outcome, attempts, error, caplog):
    caplog.set_level("ERROR", "roomlog")  # pytest's workers cannot pass on a lone surrogate

    async def handler(task):
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    room = await world.join("p")
    worker = create_task(room.work(handler))
    handle = await room.announce(required_steps=["test"])
    with pytest.raises(TaskFailed, match=error):
        await handle.result()
    assert (await handle.status())["attempts"] == attempts
    assert not worker.done()


@virtual
async def test_a_hung_handler_meets_its_time_limit(world):
    room = await world.join("p")
    world.loop.create_task(room.work(hang, time_limit_seconds=100))
    with pytest.raises(TaskFailed, match="time limit of 100 s"):
        await (await room.announce(max_attempts=1)).result()
    assert 100 < world.now < 101


@virtual
async def test_cancel_interrupts_the_worker_and_retry_runs_it_again(world):
    room, seen = await world.join("p"), []

    async def handler(task):
        try:
            return "again" if seen else await forever()
        finally:
            seen.append(task.token)

    world.spawn("w", lambda room: room.work(handler))
    handle = await room.announce()
    await sleep(1)
    await handle.cancel("wrong branch")
    with pytest.raises(TaskFailed, match="cancelled by p: wrong branch"):
        await handle.result()
    await handle.retry()
    assert await handle.result() == "again"
    assert len(seen) == 2


@virtual
async def test_a_task_that_nobody_starts_expires(world):
    room = await world.join("p")
    with pytest.raises(TaskFailed, match="expired"):
        await (await room.announce(start_within_seconds=20)).result()
    assert 20 <= world.now < 21


class Page(BaseModel):
    url: str
    size: int = 0


@virtual
async def test_payloads_and_results_may_be_models(world):
    async def fetch(url) -> Page:
        return Page(url=url, size=7)

    async def handler(task):
        page = await task.step("fetch", fetch, task.payload.url)
        return page.model_copy(update={"size": page.size + 1})

    room = await world.join("p")
    world.loop.create_task(room.work(handler, payload_model=Page))
    assert await (await room.announce(Page(url="u"))).result(Page) == Page(url="u", size=8)
    bad = await room.announce({"uri": "u"})
    with pytest.raises(TaskFailed, match="url"):
        await bad.result()
    assert (await bad.status())["attempts"] == 1


@virtual
async def test_changing_a_payload_or_result_changes_nothing_in_the_room(world):
    async def handler(task):
        task.payload["list"].append(2)
        return task.payload

    room = await world.join("p")
    world.loop.create_task(room.work(handler))
    handle = await room.announce({"list": [1]}, task_id="t")
    (await handle.result()).clear()
    again = await room.announce({"list": [1]}, task_id="t")
    assert await again.result() == {"list": [1, 2]}


@virtual
async def test_outages_kill_no_healthy_task_and_the_reclaim_is_spread_out(world):
    room, started = await world.join("p"), []

    async def handler(task):
        started.append(world.now)
        await sleep(100)

    for number in range(4):
        world.spawn(f"w{number}", lambda room: room.work(handler, concurrency=25))
    handles = [await room.announce(max_attempts=1) for _ in range(100)]
    waiting = asyncio.gather(*(handle.result() for handle in handles))
    for seconds in (60, 29, 1800):
        await sleep(50)
        started.clear()
        await world.outage(seconds)
    await waiting
    assert len(started) == 100
    assert max(sum(at <= t < at + 0.5 for t in started) for at in started) <= 25


@virtual
async def test_a_task_that_kills_its_workers_dies_and_the_rest_go_on(world):
    async def handler(task):
        if task.payload == "poison":
            world.loop.process.crash()
        return await double(task)

    room = await world.join("p")
    poison, *others = [await room.announce(payload) for payload in ("poison", 1, 2, 3)]
    for number in range(4):
        world.spawn(f"w{number}", lambda room: room.work(handler, lease_seconds=5))
    assert await results(others) == [2, 4, 6]
    with pytest.raises(TaskFailed, match="attempt 3 of 3"):
        await poison.result()
    assert [past["outcome"] for past in (await poison.status())["history"]] == ["lapsed"] * 3
