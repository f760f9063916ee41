from asyncio import create_task, gather, sleep

import pytest

from roomlog.agents import TaskFailed
from support.world import virtual


class Mail:
    """The first send takes its sender down, just before or just after the mail goes out."""

    def __init__(self, world, trouble, *, delivered=True):
        self.world, self.trouble, self.delivered = world, trouble, delivered
        self.keys, self.sent = [], []

    async def send(self, key):
        self.keys.append(key)
        first = len(self.keys) == 1
        if self.delivered or not first:
            self.sent.append(key)
        if first:
            self.victim = self.world.loop.process
            getattr(self.victim, self.trouble)()
            if self.trouble == "crash":
                await sleep(0)
        return "receipt"

    def look_up(self, key):
        return key in self.sent and "found"


def start_workers(world, handler, **options):
    for name in ("w1", "w2"):
        world.spawn(name, lambda room: room.work(handler, lease_seconds=5, **options))


@virtual
async def test_a_successor_resumes_at_the_first_unresolved_step_with_the_same_key(world):
    room, mail, drafts = await world.join("p"), Mail(world, "crash"), []

    def draft():
        drafts.append(1)
        return ("a", "tuple")

    async def handler(task):
        text = await task.step("draft", draft)
        return [text, await task.step("send", mail.send, task.key("send")), task.attempt]

    start_workers(world, handler)
    assert await (await room.announce()).result() == [["a", "tuple"], "receipt", 2]
    await (await room.announce()).result()
    assert len(drafts) == 2
    assert mail.keys[0] == mail.keys[1] != mail.keys[2]


@pytest.mark.parametrize(("delivered", "result"), [(True, "found"), (False, "receipt")])
@virtual
async def test_reconcile_settles_a_step_in_doubt(world, delivered, result):
    room, mail = await world.join("p"), Mail(world, "crash", delivered=delivered)

    async def handler(task):
        return await task.step("s", mail.send, task.key("s"), reconcile=mail.look_up, once=True)

    start_workers(world, handler)
    assert await (await room.announce()).result() == result
    assert len(mail.sent) == 1


@pytest.mark.parametrize("happened", [True, False])
@virtual
async def test_a_once_only_step_in_doubt_waits_for_a_person(world, happened):
    room, mail = await world.join("p"), Mail(world, "crash", delivered=happened)

    async def handler(task):
        await task.step("send", mail.send, task.key("send"), once=True)

    start_workers(world, handler)
    handle = await room.announce()
    waiting = create_task(handle.result())
    await sleep(3600)
    status = await handle.status()
    assert (status["state"], len(mail.keys)) == ("parked", 1)
    assert "may have happened" in status["error"]
    await handle.retry(succeeded=["send"] if happened else [])
    await waiting
    assert len(mail.sent) == 1


@virtual
async def test_a_once_only_step_that_raises_is_not_run_again(world):
    room, calls = await world.join("p"), []

    async def send():
        calls.append(1)
        raise TimeoutError

    async def handler(task):
        await task.step("send", send, once=True)

    start_workers(world, handler)
    handle = await room.announce()
    await sleep(60)
    assert ((await handle.status())["state"], calls) == ("parked", [1])


@virtual
async def test_a_step_that_finished_too_late_is_adopted(world):
    room, mail = await world.join("p"), Mail(world, "pause")

    async def send(key):
        world.logs["w"].cut += not mail.keys  # so that its report is late
        return await mail.send(key)

    async def handler(task):
        return await task.step("send", send, task.key("send"), once=True)

    world.spawn("w", lambda room: room.work(handler, lease_seconds=5, max_tasks=1))
    handle = await room.announce()
    await sleep(20)
    world.logs["w"].cut = 0
    mail.victim.resume()
    await sleep(5)
    start_workers(world, handler)
    assert await handle.result() == "receipt"
    assert len(mail.sent) == 1
    assert [verdict.kept for _, verdict in world.said("task.step")].count(True) >= 1


@pytest.mark.parametrize(("adopt", "result"), [(True, 1), (False, 2)])
@virtual
async def test_a_result_that_an_outage_made_late_can_be_adopted(world, adopt, result):
    room, runs = await world.join("p"), []

    async def handler(task):
        runs.append([late.result for late in task.late_results])
        await sleep(2)
        return len(runs)

    start_workers(world, handler, adopt=adopt)
    handle = await room.announce()
    await sleep(1)
    await world.outage(60)
    assert await handle.result() == result


@virtual
async def test_a_step_name_used_twice_is_an_error_and_not_a_silent_skip(world):
    async def handler(task):
        for address in ("x", "y"):
            await task.step("send", str, address)

    room = await world.join("p")
    start_workers(world, handler)
    with pytest.raises(TaskFailed, match="'send' is used twice"):
        await (await room.announce(max_attempts=1)).result()


@virtual
async def test_a_parked_task_names_every_step_in_doubt(world):
    room, started = await world.join("p"), []

    async def effect():
        started.append(1)
        if len(started) == 2:
            world.loop.process.crash()
        await sleep(1)

    async def handler(task):
        await gather(*(task.step(name, effect, once=True) for name in ("pay", "mail")))

    start_workers(world, handler)
    handle = await room.announce()
    await sleep(20)
    assert (await handle.status())["error"].endswith("may have happened; so may mail")


@pytest.mark.parametrize("lost", [False, True])
@virtual
async def test_a_step_cancelled_as_its_result_goes_out_is_logged_before_the_task_ends(world, lost):
    room = await world.join("a")
    log = world.logs["a"]

    async def handler(task):
        async def effect():
            task.add_usage(tokens=5)
            log.lose_sends = float(lost)
            world.loop.call_later(0.0001, step.cancel)
            return "paid"

        step = create_task(task.step("pay", effect))
        await gather(step, return_exceptions=True)
        await sleep(0.00001)
        log.lose_sends = 0
        return step.cancelled()

    handle = await room.announce(required_steps=["pay"], max_attempts=1)
    await room.work(handler, max_tasks=1)
    assert await handle.result() is True
    task = world.state.tasks[handle.id]
    assert (task.steps["pay"].result, task.usage) == ("paid", {"tokens": 5})
