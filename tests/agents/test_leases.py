import asyncio
from asyncio import create_task, sleep
from contextlib import AsyncExitStack

import pytest

from roomlog.agents import LeaseLost, Refused
from roomlog.bus import LogUnreachable
from support.world import forever, virtual


async def hold(room, *resources, seconds=None, **options):
    async with room.lease(*resources, **options) as lease:
        await (forever() if seconds is None else sleep(seconds))
        return lease.token


@virtual
async def test_a_lease_outlives_its_length_and_names_its_holder(world):
    a, b = await world.join("a"), await world.join("b")
    async with a.lease("src/auth", lease_seconds=3, note="token refresh") as lease:
        await sleep(100)
        lease.check()
        with pytest.raises(Refused, match=r'src/auth is held by a for \d s more \("token refresh'):
            await b.lease("src/auth/x.py")
    async with b.lease("src/auth") as second:
        assert second.token > lease.token
    assert "lease.lapsed" not in world.events()
    with pytest.raises(LeaseLost, match="given back"):
        lease.check()


@virtual
async def test_one_renewal_covers_every_lease(world):
    room = await world.join("a")
    leases = [await room.lease(f"r{n}", lease_seconds=9) for n in range(50)]
    await sleep(10)
    renewals = [fields["tokens"] for fields, _ in world.said("lease.renew")]
    assert renewals == [[lease.token for lease in leases]] * 3


@virtual
async def test_waiters_are_served_in_order_however_long_they_wait(world):
    holders = []
    for name in "abcd":
        room = await world.join(name)
        holders.append(create_task(hold(room, "x", seconds=50, lease_seconds=3, wait_seconds=500)))
        await sleep(1)
    tokens = await asyncio.gather(*holders)
    assert tokens == sorted(set(tokens))
    assert len(world.said("lease.acquire")) == 4


@virtual
async def test_a_wait_that_runs_out_names_the_holder(world):
    a, b = await world.join("a"), await world.join("b")
    await a.lease("x")
    began = world.now
    with pytest.raises(Refused, match="held by a") as refusal:
        await b.lease("x", wait_seconds=7)
    assert refusal.value.code == "held"
    assert 7 <= world.now - began < 7.5


@virtual
async def test_a_revoked_holder_is_interrupted_and_told_why(world):
    a, operator = await world.join("a"), await world.join("op")
    holder = create_task(hold(a, "x"))
    await sleep(1)
    await operator.post({"type": "lease.revoke", "resources": ["x"], "reason": "stuck"})
    with pytest.raises(LeaseLost, match=r"lease on x: revoked by op at msg_\w+ \(stuck\)"):
        await holder
    assert holder.cancelling() == 0


@virtual
async def test_a_block_that_swallows_the_interrupt_still_fails(world):
    room = await world.join("a")
    with pytest.raises(LeaseLost, match="revoked"):
        async with room.lease("x"):
            with pytest.raises(asyncio.CancelledError):
                await room.post({"type": "lease.revoke", "resources": ["x"]})
                await forever()
    await sleep(1)  # no cancellation is left over


@pytest.mark.parametrize("fault", ["cut", "deaf", "lose_sends"])
@virtual
async def test_a_holder_whose_renewals_hang_stops_before_its_successor_starts(world, fault):
    a, b = await world.join("a"), await world.join("b")
    stopped = []

    async def holder():
        async with a.lease("x", lease_seconds=10):
            try:
                await forever()
            finally:
                stopped.append(world.now)

    holding = create_task(holder())
    await sleep(21)
    setattr(world.logs["a"], fault, 1)
    async with b.lease("x", wait_seconds=100):
        assert stopped[0] <= world.now - 1
    with pytest.raises(LeaseLost, match="confirmed no renewal within its 10 s"):
        await holding


@virtual
async def test_a_holder_that_could_not_run_is_told_so(world):
    process = world.spawn("a", lambda room: hold(room, "x", lease_seconds=3))
    await sleep(5)
    process.pause()
    await sleep(10)
    process.resume()
    with pytest.raises(LeaseLost, match="event loop was blocked, or the process was suspended"):
        await process.task


@pytest.mark.parametrize("freed_at", [0.5, 8])
@virtual
async def test_a_waiter_that_slept_through_its_turn_is_not_told_that_it_holds(world, freed_at):
    """Its place lapses, or is granted and then lapses, while it is frozen."""
    a, c = await world.join("a"), await world.join("c")
    first = await a.lease("x")
    waiter = world.spawn("b", lambda b: hold(b, "x", seconds=0, lease_seconds=3, wait_seconds=99))
    await sleep(1)
    waiter.pause()
    await sleep(freed_at)
    await first.release()
    async with c.lease("x", wait_seconds=20) as lease:
        waiter.resume()
        await sleep(20)
        assert not waiter.task.done()
    assert await waiter.task > lease.token


@virtual
async def test_a_grant_that_is_read_late_is_renewed_before_it_is_used(world):
    room = await world.join("a")
    world.logs["a"].deaf = 1
    asking = create_task(hold(room, "x", seconds=5, lease_seconds=10))
    await sleep(8.5)
    world.logs["a"].deaf = 0
    await asking
    assert "lease.lapsed" not in world.events()


@pytest.mark.parametrize("contended", [False, True])
@pytest.mark.parametrize("call", ["lease", "work", "lead"])
@virtual
async def test_cancelling_at_any_moment_leaves_nothing_held(world, call, contended):
    room, other = await world.join("a"), await world.join("b")

    async def lead():
        async with room.lead():
            await sleep(0.002)

    async def handler(task):
        await sleep(0.002)

    calls = {
        "lease": lambda: hold(room, "x", seconds=0.002, wait_seconds=60),
        "work": lambda: room.work(handler, max_tasks=1),
        "lead": lead,
    }
    outcomes = set()
    for moment in range(70):
        for steps in range(3):
            if call == "work":
                await other.announce(ack="producer" if contended else "auto")
            rival = create_task(hold(other, "x", seconds=0.004)) if contended else None
            await sleep(0.003)
            task = create_task(calls[call]())
            await sleep(moment * 0.0005)
            for _ in range(steps):
                await sleep(0)
            outcomes.add(task.cancel())
            if steps == 1:  # and again, in the midst of its clean-up
                await sleep(0)
                task.cancel()
            await asyncio.gather(task, *filter(None, [rival]), return_exceptions=True)
            await sleep(2)
            assert not other._session.state.leases
    assert outcomes == {True, False}, "the moments must span the whole call"
    assert "lease.lapsed" not in world.events()
    renewals = len(world.said("lease.renew"))
    await sleep(100)
    assert len(world.said("lease.renew")) == renewals


@virtual
async def test_a_grant_for_a_call_that_gave_up_is_released(world):
    room = await world.join("a", timeout_seconds=2)
    world.logs["a"].deaf = 1
    with pytest.raises(LogUnreachable, match=r"unknown whether lease\.acquire was applied"):
        await room.lease("x", lease_seconds=1000)
    assert world.state.leases
    world.logs["a"].deaf = 0
    await sleep(1)
    assert not world.state.leases


@pytest.mark.parametrize("error", [TimeoutError, LogUnreachable], ids=["cancelled", "timed out"])
@virtual
async def test_a_grant_that_is_still_unread_is_released_before_leaving(world, error):
    async with world.joined("a", timeout_seconds=1) as room:
        world.logs["a"].deaf = 1
        with pytest.raises(error):
            async with asyncio.timeout(0.5 if error is TimeoutError else None):
                await room.lease("x", lease_seconds=1000)
        world.loop.call_later(0.1, setattr, world.logs["a"], "deaf", 0)
    types = [judged.message.__struct_config__.tag for judged in world.replay()[1]]
    assert types.index("room.tick") < types.index("lease.release") < types.index("member.leave")
    assert not world.state.leases


@virtual
async def test_an_unread_grant_delays_leaving_by_3_seconds_at_most(world):
    async with world.joined("a", timeout_seconds=1) as room:
        world.logs["a"].deaf = 1
        with pytest.raises(LogUnreachable):
            await room.lease("x", lease_seconds=1000)
        began = world.loop.time()
    assert world.loop.time() - began == pytest.approx(3, abs=0.1)


@virtual
async def test_two_coroutines_and_a_twin_share_nothing(world):
    room, twin = await world.join("a"), await world.join("a")
    first = await room.lease("x")
    for other in (room, twin):
        with pytest.raises(Refused, match="held by a"):
            await other.lease("x")
    waiting = asyncio.ensure_future(room.lease("x", wait_seconds=9))
    await first.release()
    second = await waiting
    await first.release()
    async with world.joined("a"):
        pass
    await sleep(100)
    second.check()
    assert list(world.state.by_token) == [second.token]


@virtual
async def test_a_nested_lease_passes_the_waiter_that_its_outer_lease_blocks(world):
    a, b = await world.join("a"), await world.join("b")
    async with a.lease("x"):
        waiter = create_task(hold(b, "x", "y", seconds=0, wait_seconds=60))
        await sleep(1)
        async with a.lease("y") as inner:
            pass
    assert await waiter > inner.token


@virtual
async def test_shared_leases_and_unicode_forms(world):
    a, b = await world.join("a"), await world.join("b")
    async with a.lease("caf\u00e9", mode="shared"), b.lease("cafe\u0301", mode="shared"):
        with pytest.raises(Refused):
            await b.lease("cafe\u0301")


@virtual
async def test_a_dead_holder_is_succeeded_within_its_lease_and_a_second(world):
    b = await world.join("b")
    process = world.spawn("a", lambda room: hold(room, "x", lease_seconds=6))
    await sleep(8.02)  # just after a renewal
    process.crash()
    died = world.now
    await b.lease("x", wait_seconds=60)
    assert 5 < world.now - died < 7


@virtual
async def test_leaving_interrupts_a_holder_and_releases(world):
    async with world.joined("a") as room:
        holder = create_task(hold(room, "x"))
        await sleep(1)
    with pytest.raises(LeaseLost, match="left the room"):
        await holder
    assert not world.state.leases
    assert world.state.members["a"].left
    with pytest.raises(LogUnreachable, match="has been left"):
        await room.lease("x")


@pytest.mark.parametrize("present", [True, False], ids=["a member", "a command"])
@pytest.mark.parametrize("cancelled", [True, False])
@virtual
async def test_leaving_at_any_moment_of_a_request_leaves_nothing_held(world, present, cancelled):
    await world.join("b")
    for moment in range(12):
        async with world.joined("a", present=present) as room:
            asking = create_task(hold(room, "x"))
            await sleep(moment * 0.0005)
            if cancelled:
                asking.cancel()
                await sleep(0)
        (outcome,) = await asyncio.gather(asking, return_exceptions=True)
        assert isinstance(outcome, asyncio.CancelledError | LeaseLost | LogUnreachable)
        await sleep(0.1)
        assert not world.state.leases, moment
    assert "lease.granted" in world.events()


@virtual
async def test_a_nested_lease_passes_the_waiter_that_any_lease_around_it_blocks(world):
    room, other = await world.join("a"), await world.join("b")
    async with room.lease("outer"), room.lease("middle"):
        waiter = create_task(hold(other, "middle", "inner", seconds=0, wait_seconds=60))
        await sleep(1)
        await hold(room, "inner", seconds=0)
    await waiter


@pytest.mark.parametrize("inside", ["a lease", "a term", "a room"])
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
@virtual
async def test_a_generator_that_is_left_early_gives_back_what_it_holds(world, inside, closed):
    room = await world.join("a")

    async def stream():
        async with AsyncExitStack() as stack:
            if inside == "a room":
                await (await stack.enter_async_context(world.joined("b"))).lease("x")
            else:
                await stack.enter_async_context(
                    room.lead() if "term" in inside else room.lease("x")
                )
            yield

    items = stream()
    await anext(items)
    assert world.state.leases
    if closed:
        await items.aclose()
    del items
    await sleep(1)
    assert not world.state.leases and not world.state.candidates


@virtual
async def test_a_lease_makes_only_the_moves_in_the_table(world):
    room = await world.join("a")
    lease = await room.lease("x")
    state, manager = lease._holding, room._session.leases
    assert state.phase == "held"
    await lease.release()
    assert (state.phase, state.error, manager.holdings) == ("released", None, {})
    with pytest.raises(AssertionError, match="released to held"):
        manager._move(state, "held")
