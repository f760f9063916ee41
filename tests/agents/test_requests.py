"""What a caller is told when messages or their answers go astray, and when its input is bad."""

from asyncio import create_task, sleep
from math import inf, nan

import pytest

from roomlog.agents import LeaseLost, NotFound, Refused, UnknownAgentWarning
from roomlog.bus import HistoryChanged, LogUnreachable, OutcomeUnknown
from support.world import forever, virtual


@pytest.mark.parametrize("seed", range(5))
@virtual
async def test_each_write_applies_once_on_a_link_that_loses_and_repeats(world, seed):
    room = await world.join("a", timeout_seconds=None)
    log = world.logs["a"]
    log.lose_sends = log.lose_replies = log.duplicate = log.delay = 0.3
    for number in range(40):
        assert await room.put("k", number, version=number) == number + 1
        await room.send("note", {"number": number})
    await sleep(60)
    notes = world.said("note")
    assert len(notes) > 50
    assert [n["number"] for n, verdict in notes if verdict.ok and not verdict.duplicate] == [
        *range(40)
    ]


@virtual
async def test_a_lost_answer_is_unknown_and_a_message_never_sent_is_not(world):
    room = await world.join("a", timeout_seconds=5)
    world.logs["a"].deaf = 1
    with pytest.raises(OutcomeUnknown):
        await room.put("k", 1, version=0)
    assert world.state.records["k"].value == 1
    world.logs["a"].cut = 1
    with pytest.raises(LogUnreachable, match="did not reach the log") as error:
        await room.put("k", 2, version=1)
    assert not isinstance(error.value, OutcomeUnknown)


@virtual
async def test_a_refusal_is_not_reported_while_another_copy_can_still_apply(world):
    room, other = await world.join("a"), await world.join("b")
    log, held_up = world.logs["a"], []

    async def hold_up(sender, body):
        held_up.append(body)

    log.send = hold_up
    cancelling = create_task(room.task("t").cancel())
    await sleep(3)
    assert [verdict.code for _, verdict in world.said("task.cancel")] == ["unknown_task"]
    await other.announce(task_id="t")
    world.server.store("a", held_up[0])
    await cancelling
    assert world.state.tasks["t"].state == "cancelled"


@virtual
async def test_a_refusal_is_reported_once_the_lost_copy_has_expired(world):
    room = await world.join("a")
    world.logs["a"].lose_sends = 1
    cancelling = create_task(room.task("t").cancel())
    await sleep(0.5)
    world.logs["a"].lose_sends = 0
    with pytest.raises(Refused, match="unknown_task"):
        await cancelling


@virtual
async def test_a_refused_announcement_is_unknown_while_a_copy_is_astray(world):
    room = await world.join("a")
    world.logs["a"].lose_sends = 1
    announcing = create_task(room.announce(depends_on="nothing"))
    await sleep(0.5)
    world.logs["a"].lose_sends = 0
    with pytest.raises(OutcomeUnknown, match=r"depends on nothing.*may yet apply"):
        await announcing


@virtual
async def test_a_wait_for_a_barrier_that_nobody_opens_says_so(world, caplog):
    waiting = create_task((await world.join("a")).barrier("biult").checkin())
    await sleep(14)
    assert not caplog.text
    await sleep(2)
    assert "barrier 'biult' has not been opened" in caplog.text
    waiting.cancel()


@pytest.mark.parametrize("skew", [-86_400, 86_400])
@virtual
async def test_this_machines_clock_does_not_matter(world, skew):
    await world.join("first")
    room = await world.join("a", wall_clock=lambda: world.loop.wall_clock() + skew * 10**6)
    await room.propose("?", ["a"], within_seconds=10, proposal_id="p")
    assert (await room.decision("p").status())["remaining_seconds"] in (10, 11)


@pytest.mark.parametrize("step", [-3600, 3600])
@virtual
async def test_a_deadline_is_right_after_a_step_of_the_logs_clock_that_nobody_saw(world, step):
    room = await world.join("a")
    for call in (
        room.propose("?", ["a"], within_seconds=10),
        room.open_barrier("p", ["a"], within_seconds=10),
    ):
        await sleep(1)
        world.server.step_clock(step)
        assert (await (await call).status())["remaining_seconds"] in (10, 11)


@virtual
async def test_a_call_outlasts_an_outage_longer_than_its_copies_live(world):
    room = await world.join("a", timeout_seconds=None)
    outage = create_task(world.outage(3600))
    await sleep(0)
    assert await room.put("k", 1, version=0) == 1
    assert outage.done()


@virtual
async def test_a_recreated_log_stops_holders_workers_and_waiters(world):
    room = await world.join("a")
    lease = await room.lease("x")

    async def handler(task):
        await forever()

    calls = [create_task(room.work(handler)), create_task((await room.announce()).result())]
    await sleep(1)
    world.server.log.store.delete("main")
    for call in calls:
        with pytest.raises(HistoryChanged):
            await call
    with pytest.raises(LeaseLost, match="deleted"):
        lease.check()


@pytest.mark.parametrize("seconds", [0, -1, nan, inf, 1e12, True, "5"])
@virtual
async def test_a_bad_duration_is_never_read_as_the_default(world, seconds):
    room = await world.join("a")
    before = len(world.server.entries)
    calls = {
        "lease_seconds": lambda: room.lease("x", lease_seconds=seconds),
        "time_limit_seconds": lambda: room.work(print, time_limit_seconds=seconds),
        "start_within_seconds": lambda: room.announce(start_within_seconds=seconds),
        "within_seconds": lambda: room.open_barrier("p", ["a"], within_seconds=seconds),
        "heartbeat_seconds": lambda: world.join("b", heartbeat_seconds=seconds),
        "timeout_seconds": lambda: world.join("b", timeout_seconds=seconds),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            await call()
    await sleep(1)
    assert len(world.server.entries) == before


@pytest.mark.usefixtures("low_value_limit")
@virtual
async def test_other_bad_input_is_named_and_nothing_is_sent(world):
    room = await world.join("a")
    await sleep(1)
    before = len(world.server.entries)
    calls = {
        "concurrency": lambda: room.work(print, concurrency=0),
        "max_tasks": lambda: room.work(print, max_tasks=0),
        "max_attempts": lambda: room.announce(max_attempts=0),
        "task_id": lambda: room.announce(task_id=""),
        "quorum": lambda: room.propose("?", ["a"], within_seconds=1, quorum=0),
        "resources": lambda: room.lease(),
        "climbs above": lambda: room.lease("../x"),
        "the limit is": lambda: room.announce("x" * 600_000),
        "neither JSON": lambda: room.announce(object()),
        "no field 'lease_secs'": lambda: room.post({"type": "task.claim", "lease_secs": 1}),
        "cannot set `from`": lambda: room.send("note", {"from": "b"}),
        "type is a string": lambda: room.send(None),
        "family": lambda: room.send("task.note"),
        "called 'task.anounce'": lambda: room.handle({"task.anounce": print}),
        r"called \['note'\]": lambda: anext(room.messages(["note"])),
        "phase": lambda: room.barrier(1).checkin(),
        "not an agent name": lambda: world.join("a b"),
    }
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=cause):
            await call()
    await sleep(1)
    assert len(world.server.entries) == before


@virtual
async def test_a_misspelt_name_draws_a_warning(world):
    room, _ = await world.join("a"), await world.join("reviewer")
    for call in (
        room.send("note", to="reveiwer"),
        room.propose("?", ["reveiwer"], within_seconds=9),
        room.open_barrier("p", ["reveiwer"], within_seconds=9),
    ):
        with pytest.warns(UnknownAgentWarning, match="reveiwer.*did you mean reviewer") as caught:
            await call
        assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
@virtual
async def test_a_name_that_is_heard_from_before_the_call_returns_draws_no_warning(world):
    room = await world.join("a")
    store = world.server.store

    def with_a_prompt_answer(sender, body):
        position = store(sender, body)
        store("ann", b'{"type":"member.join"}')
        return position

    world.server.store = with_a_prompt_answer
    await room.send("note", to="ann")
    assert world.said("note")[0][1].unknown_agents == ("ann",)


@virtual
async def test_waiting_for_what_does_not_exist_fails_at_once(world):
    room = await world.join("a")
    for call in (room.task("t").result(), room.decision("p").result(), room.barrier("b").status()):
        with pytest.raises(NotFound):
            await call
