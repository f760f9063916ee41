"""No second effect without a crash: parallel steps, caught errors, and replays."""

import asyncio
import sys
from asyncio import create_task, gather, sleep

import pytest

from roomlog.agents import TaskFailed, join_sync
from support.world import forever, virtual


class Declined(Exception):
    def __init__(self, code, response=None):
        super().__init__(f"declined with {code}")
        self.code = code
        if response is not None:
            self.response = response


class Shop:
    """Notes each effect. The card raises `error` the first time."""

    def __init__(self, error=None):
        self.error, self.done = error, []

    async def card(self):
        self.done.append("card")
        if self.done.count("card") == 1:
            await forever() if self.error is None else await sleep(1)
            raise self.error

    async def do(self, name, seconds=0):
        await sleep(seconds)
        self.done.append(name)


async def outcome(world, handler, *, announce=None, **options):
    room = await world.join("p")
    world.spawn("w", lambda room: room.work(handler, lease_seconds=5, **options))
    handle = await room.announce(**announce or {})
    await sleep(200)
    return handle, await handle.status()


def fail_once(task):
    if task.attempt == 1:
        raise KeyError("something later")


@virtual
async def test_a_failed_attempt_lets_its_running_step_finish_and_starts_no_other(world):
    shop, attempts = Shop(OSError()), []

    async def chain(task):
        await task.step("mail", shop.do, "mail", 20)
        await task.step("next", lambda: attempts.append(task.attempt))

    async def handler(task):
        await gather(chain(task), task.step("card", shop.card))

    _, status = await outcome(world, handler)
    assert (status["state"], shop.done, attempts) == ("completed", ["card", "mail", "card"], [2])


@virtual
async def test_a_sibling_that_hangs_is_cancelled_at_the_time_limit_and_the_error_stands(world):
    shop = Shop(OSError("503"))

    async def handler(task):
        await gather(task.step("hang", forever), task.step("card", shop.card))

    _, status = await outcome(world, handler, announce={"max_attempts": 1}, time_limit_seconds=50)
    assert (status["state"], status["error"]) == ("dead", "OSError: 503")


@pytest.mark.parametrize("ending", ["failure", "crash"])
@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize(
    "error", [FileNotFoundError(2, "gone", "a.txt"), KeyError("k"), Declined(402)], ids=repr
)
@virtual
async def test_a_caught_error_is_raised_again_without_its_effect(world, error, once, ending):
    shop, seen = Shop(error), []

    async def handler(task):
        try:
            await task.step("card", shop.card, once=once)
        except type(error) as caught:
            seen.append((type(caught), str(caught), caught.args, vars(caught)))
            await task.step("invoice", shop.do, "invoice")
        if ending == "crash" and task.attempt == 1:
            world.spawn("w2", lambda room: room.work(handler))
            world.loop.process.crash()
            await sleep(0)
        fail_once(task)

    _, status = await outcome(world, handler)
    assert (status["state"], shop.done) == ("completed", ["card", "invoice"])
    assert len(seen) == 2 and seen[0] == seen[1]


@pytest.mark.parametrize("otherwise", ["raises", "takes another step"])
@virtual
async def test_an_error_that_cannot_be_made_again_parks_rather_than_change_branch(world, otherwise):
    shop = Shop(Declined(402, response=object()))

    async def handler(task):
        try:
            await task.step("card", shop.card)
        except Declined as error:
            known = error.response if otherwise == "raises" else hasattr(error, "response")
            name = "invoice" if known else "cash"
            await task.step(name, shop.do, name)
            raise KeyError("something later") from None

    handle, status = await outcome(world, handler)
    assert (status["state"], shop.done) == ("parked", ["card", "invoice"])
    assert "went on to step invoice after step card raised Declined" in status["error"]
    await handle.retry()
    await handle.result()
    assert shop.done == ["card", "invoice", "card"]


@pytest.mark.parametrize("own", [{}, {"kind": 7, "args": [[]]}, {"attributes": {"cause": {}}}])
@virtual
async def test_an_error_that_another_language_caught_keeps_the_handler_on_its_branch(world, own):
    room, shop = await world.join("other"), Shop(OSError())
    handle = await room.announce()
    token = (await room.post({"type": "task.claim", "lease_seconds": 1})).token
    # That worker logs its mark, and dies before the step that it names has started.
    mark = {"error": "Error: declined", "went_on_to": "invoice", **own}
    step = {"step": "card", "status": "failed", "result": mark}
    assert (await room.post({"type": "task.step", "token": token, **step})).ok

    async def handler(task):
        try:
            await task.step("card", shop.card)
        except Exception as error:
            await task.step("invoice", shop.do, "invoice")
            return str(error)

    await (await world.join("w")).work(handler, max_tasks=1)
    assert (world.state.tasks[handle.id].state, shop.done) == ("completed", ["invoice"])
    assert await handle.result() == "Error: declined"


@pytest.mark.parametrize(("second_limit", "state"), [(3, "completed"), (None, "parked")])
@virtual
async def test_a_step_that_the_handler_timed_out_is_not_run_again(world, second_limit, state):
    shop = Shop()

    async def handler(task):
        try:
            async with asyncio.timeout(3 if task.attempt == 1 else second_limit):
                await task.step("card", shop.card)
        except TimeoutError:
            await task.step("invoice", shop.do, "invoice")
        fail_once(task)

    _, status = await outcome(world, handler)
    assert (status["state"], shop.done) == (state, ["card", "invoice"])


@pytest.mark.parametrize("how", ["raise", "raise from", "group", "loop"])
@virtual
async def test_an_error_that_ends_the_attempt_is_retried_though_a_step_followed(world, how):
    shop = Shop(OSError("503"))

    async def handler(task):
        try:
            async with asyncio.TaskGroup() as group:
                if how == "group":
                    group.create_task(task.step("slow", shop.do, "slow", 5))
                await task.step("card", shop.card)
        except ExceptionGroup as error:
            await task.step("alert", shop.do, "alert")
            if how == "raise from":
                raise RuntimeError("no payment") from error
            if how != "loop":
                raise
            await task.step("card", shop.card)

    _, status = await outcome(world, handler)
    assert (status["state"], status["attempts"]) == ("completed", 1 if how == "loop" else 2)
    assert shop.done == ["card", "alert", "card", *["slow"] * (how == "group")]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("protocol", [1, 2])
@virtual
async def test_a_replay_for_other_arguments_is_noticed(world, caplog, strict, reordered, protocol):
    await world.join("opener", protocol=protocol)

    async def fetch(url, client):
        return url

    async def handler(task):
        urls = "ba" if reordered and task.attempt == 2 else "ab"
        for number, url in enumerate(urls):
            await task.step(f"fetch-{number}", fetch, url, client=object())
        fail_once(task)

    _, status = await outcome(world, handler, strict_steps=strict)
    text = "step 'fetch-0' ran with other arguments"
    assert status["state"] == ("parked" if strict and reordered else "completed")
    assert (text in (status["error"] or caplog.text)) == reordered
    assert "not known" not in caplog.text


@virtual
async def test_arguments_are_found_behind_a_long_wait_in_the_queue(world, monkeypatch):
    monkeypatch.setattr("roomlog.agents.tasks.arguments._PAGE", 4)
    monkeypatch.setattr("roomlog.agents.tasks.arguments._MAX_ENTRIES_READ", 20)

    async def handler(task):
        await task.step("s", sleep, task.attempt)
        fail_once(task)

    room = await world.join("p", protocol=1)
    handle = await room.announce()
    for _ in range(60):
        await room.send("noise")
    await room.work(handler, max_tasks=2, strict_steps=True)
    assert "other arguments" in (await handle.status())["error"]


@pytest.mark.parametrize("raised_again", [False, True])
def test_a_blocking_handler_keeps_its_branch_too(memory_url, raised_again):
    done = []

    def card():
        done.append("card")
        if done == ["card"]:
            raise TimeoutError("no answer")

    def handler(task):
        try:
            task.step("card", card)
        except TimeoutError:
            task.step("invoice", done.append, "invoice")
            if raised_again:
                raise
        fail_once(task)

    with join_sync("r", "a", memory_url) as room:
        task = room.announce()
        room.work(handler, max_tasks=2)
        assert task.status()["state"] == "completed"
    assert done == ["card", "invoice", *["card"] * raised_again]


class Unprintable(Exception):
    def __str__(self):
        raise AttributeError


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("exit", "SystemExit: 3"),
        ("exit in a parallel step", r"SystemExit\(3\)"),
        ("unprintable", "Unprintable"),
        ("cancel itself", "CancelledError"),
    ],
)
@virtual
async def test_one_task_cannot_stop_its_pool(world, how, text):
    async def leave():
        sys.exit(3)

    async def handler(task):
        if not task.payload:
            return await sleep(5, "fine")
        if how == "unprintable":
            raise Unprintable
        if how == "cancel itself":
            asyncio.current_task().cancel()
            await sleep(1)
        await (leave() if how == "exit" else gather(task.step("s", leave)))

    room = await world.join("p")
    neighbour, bad = [await room.announce(each, max_attempts=1) for each in (False, True)]
    worker = create_task(room.work(handler, concurrency=2))
    with pytest.raises(TaskFailed, match=text):
        await bad.result()
    assert await neighbour.result() == "fine" and not worker.done()
