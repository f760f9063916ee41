"""Work and memory do not grow with history or with unrelated things. Nothing here is timed."""

import gc
import sys
from types import ModuleType

import pytest

from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import hops, judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.simulator.hostile import hostile_log
from support.transcript import Transcript


def operations(run):
    """Lines of Python run, and calls made, by `run()`."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(before)
    return count


class Picky(str):
    """A capability whose every look-up is counted, even one made from C."""

    __slots__ = ()

    def __hash__(self):
        return super().__hash__()


def one_of_everything(room, n):
    def post(sender, type, **fields):
        verdict = room.post(sender, type, idempotency_key=f"{n}-{room.room.position}", **fields)
        assert verdict.ok, verdict
        return verdict

    post("a", "member.join", candidate=True)
    epoch = post("a", "coordinator.heartbeat", epoch=room.room.seat.epoch + 1).epoch
    post("a", "task.announce", task_id=f"{n}", capabilities=["py"], resources=["src/mine"])
    post("a", "task.announce", task_id=f"{n}+", depends_on=[f"{n}"], ack="auto")
    claim = post("b", "task.claim", capabilities=["py", "web"])
    token = post("a", "task.ack", in_reply_to=claim.id).token
    waiter = post("c", "lease.acquire", resources=["src/mine/x"], wait_seconds=9, lease_seconds=1)
    post("b", "lease.acquire", resources=["src/mine2"], token=token, lease_seconds=1)
    post("b", "task.step", token=token, step="s", status="succeeded")
    post("b", "lease.renew", tokens=[token])
    post("b", "task.complete", token=token)
    post("c", "lease.renew", in_reply_to=waiter.id)
    post("b", "task.fail", token=post("b", "task.claim").token, retry=False)
    post("a", "record.put", key=f"{n}", version=0)
    expires_at = room.later(1)
    post("a", "decision.propose", proposal_id=f"{n}", voters=["b"], expires_at=expires_at)
    post("b", "decision.vote", proposal_id=f"{n}", choice="yes")
    post("a", "decision.commit", proposal_id=f"{n}")
    post("a", "barrier.open", phase=f"{n}", roster=["b", "c"], quorum=1, expires_at=expires_at)
    post("b", "barrier.checkin", phase=f"{n}")
    post("b", "answer", in_reply_to=post(f"visitor-{n}", "question").id)
    post("a", "coordinator.resign", epoch=epoch)
    room.wait(2)
    post("a", "room.tick")


def history(room, n):
    if n % 10 == 0:
        one_of_everything(room, f"old{n}")


def leases_and_waiters(room, n):
    for sender in "xy":
        fields = {"resources": [f"src/other/{n}"], "lease_seconds": 9999, "wait_seconds": 9999}
        room.post(sender, "lease.acquire", **fields)


def running_and_blocked_tasks(room, n):
    room.post("x", "task.announce", task_id=f"r{n}", ack="auto", resources=[f"src/other/{n}"])
    room.post("x", "task.claim", lease_seconds=9999)
    room.post("x", "task.announce", task_id=f"b{n}", depends_on=[f"r{n}"])


def tasks_for_other_workers(room, n):
    room.post("x", "task.announce", task_id=f"o{n}", capabilities=[f"skill{n}"])


def tasks_that_share_a_capability(room, n):
    room.post("x", "task.announce", task_id=f"o{n}", capabilities=["py", f"repo{n}"])


def tasks_whose_resources_are_held(room, n):
    room.post("x", "lease.acquire", resources=[f"busy/{n}"], lease_seconds=9999)
    room.post("x", "task.announce", task_id=f"h{n}", resources=[f"busy/{n}"])


def members_and_gatherings(room, n):
    room.post(f"member{n}", "member.join")
    room.post("x", "record.put", key=f"k{n}", version=0, value=1)
    room.post("x", "barrier.open", phase=f"p{n}", roster=["x"], expires_at=room.later(9999))
    room.post(
        "x", "decision.propose", proposal_id=f"p{n}", voters=["x"], expires_at=room.later(9999)
    )


def run_task(room, task_id, **fields):
    room.post("x", "task.announce", task_id=task_id, ack="auto", **fields)
    return room.post("x", "task.claim", task_id=task_id, lease_seconds=9999).token


def waiting_tasks(room, n):
    room.post("x", "task.announce", task_id=f"s{n}", start_at=room.later(9999))
    token = run_task(room, f"w{n}")
    assert room.post("x", "task.wait", token=token, tasks=[f"s{n}"], signals=["go"]).ok


def named_tasks(room, n):
    room.post("x", "task.announce", task_id=f"n{n}", name=f"handler{n}", priority=n)


@pytest.mark.parametrize(
    "clutter",
    [
        history,
        leases_and_waiters,
        running_and_blocked_tasks,
        tasks_for_other_workers,
        tasks_that_share_a_capability,
        tasks_whose_resources_are_held,
        members_and_gatherings,
        waiting_tasks,
        named_tasks,
    ],
)
def test_judging_costs_the_same_in_a_crowded_room(clutter):
    def cost(size):
        room = Transcript(2)
        for n in range(size):
            clutter(room, n)
        for task in room.room.tasks.values():
            if task.state == "open" and task.capabilities:
                room.room.ready.remove(task)
                task.capabilities = tuple(map(Picky, task.capabilities))
                room.room.ready.add(task)
        one_of_everything(room, "warm")
        return operations(lambda: one_of_everything(room, "measured"))

    assert cost(1000) <= 1.1 * cost(10)


# Each of these fills a room with `size` of something, and returns one turn of work among them.


def among_children(room, size):
    token = run_task(room, "parent")
    children = [f"c{n}" for n in range(size)]
    for child in children:
        room.post("x", "task.announce", task_id=child, parent="parent", token=token, ack="auto")
    assert room.post("x", "task.wait", token=token, tasks=children).state == "waiting"
    return lambda: finish_next(room)


def among_limit_waiters(room, size):
    room.post("x", "lease.limit", limit="api", at_once=1, starts=100_000, per_seconds=60)
    fields = {"limit": "api", "wait_seconds": 99}
    for n in range(size):
        room.post("x", "lease.acquire", priority=n % 7, **fields)
    return lambda: pass_on(room, **fields)


def among_waiters_for_one_path(room, size):
    fields = {"resources": ["db"], "wait_seconds": 99}
    for _ in range(size):
        room.post("x", "lease.acquire", **fields)
    return lambda: pass_on(room, **fields)


def among_shared_holders_and_exclusive_waiters(room, size):
    fields = {"resources": ["db"], "wait_seconds": 99}
    holders = [room.post("x", "lease.acquire", mode="shared", **fields) for _ in range(size)]
    for _ in range(size):
        room.post("x", "lease.acquire", **fields)

    def turn():
        for end in (0, -1):
            assert room.post("x", "lease.release", token=holders.pop(end).token).ok
        assert room.post("x", "lease.acquire", **fields).code == "queued"

    return turn


def among_tasks_that_share_a_path_and_have_their_own(room, size):
    for n in range(size):
        room.post("x", "task.announce", task_id=f"t{n}", resources=[f"own/{n}", "db"], ack="auto")

    def turn():
        token = room.post("x", "task.claim").token
        assert room.post("y", "task.claim").code == "no_task"
        assert room.post("x", "task.complete", token=token).ok

    return turn


def among_tasks_under_a_held_folder(room, size):
    for n in range(size):
        room.post("x", "task.announce", task_id=f"t{n}", resources=[f"src/{n}"], ack="auto")

    def turn():
        token = room.post("x", "lease.acquire", resources=["src"]).token
        assert room.post("y", "task.claim").code == "no_task"
        room.post("x", "lease.release", token=token)
        finish_next(room)

    return turn


def among_tasks_behind_a_right_of_way(room, size):
    room.post("x", "task.announce", task_id="all", resources=["src"], ack="auto")
    run_task(room, "one", resources=["src/one"])
    for n in range(size):
        room.post("x", "task.announce", task_id=f"t{n}", resources=[f"src/{n}"], ack="auto")

    def turn():
        assert room.post("y", "task.claim").code == "no_task"

    return turn


def among_capability_sets(room, size):
    skills = [f"skill{bit}" for bit in range(10)]
    for n in range(size):
        needs = [skill for bit, skill in enumerate(skills) if n >> bit & 1]
        room.post("x", "task.announce", task_id=f"t{n}", capabilities=needs, ack="auto")
    return lambda: finish_next(room, capabilities=skills)


def finish_next(room, **fields):
    assert room.post("x", "task.complete", token=room.post("x", "task.claim", **fields).token).ok


def pass_on(room, **fields):
    assert room.post("x", "lease.acquire", **fields).code == "queued"
    events = room.post("x", "lease.release", token=room.room.last_token).events
    assert [event.type for event in events] == ["lease.released", "lease.granted"]


@pytest.mark.parametrize(
    "crowd",
    [
        among_children,
        among_limit_waiters,
        among_waiters_for_one_path,
        among_shared_holders_and_exclusive_waiters,
        among_tasks_that_share_a_path_and_have_their_own,
        among_tasks_under_a_held_folder,
        among_tasks_behind_a_right_of_way,
        among_capability_sets,
    ],
)
def test_a_turn_costs_the_same_however_many_wait(crowd):
    def cost(size):
        turn = crowd(Transcript(2), size)
        turn()
        return operations(lambda: [turn() for _ in range(10)])

    assert cost(1000) <= 1.2 * cost(50)


def objects_in(room):
    seen, pending, slots = set(), [room], 0
    while pending:
        thing = pending.pop()
        if id(thing) not in seen and not isinstance(thing, type | ModuleType):
            seen.add(id(thing))
            slots += len(thing) if isinstance(thing, list | dict | set | tuple) else 1
            fields = getattr(thing, "__struct_fields__", ())
            pending += gc.get_referents(thing) + [getattr(thing, name) for name in fields]
    return slots


def one_of_everything_in_2(room, n):
    def post(type, **fields):
        verdict = room.post("a", type, **fields)
        assert verdict.ok, verdict
        return verdict

    root, child, name = f"root{n}", f"child{n}", f"name{n}"
    token = run_task(room, root)
    fields = {"name": name, "capabilities": [name], "resources": [f"own/{n}"], "ack": "auto"}
    assert room.post("x", "task.announce", task_id=child, parent=root, token=token, **fields).ok
    assert room.post("x", "task.wait", token=token, tasks=[child], seconds=9999).ok
    post("task.signal", task_id=child, signal=name)
    token = post("task.claim", names=[name], capabilities=[name]).token
    post("task.update", token=token, payload=n)
    post("lease.limit", limit="api", starts=5, per_seconds=1)
    post("lease.acquire", limit="api", lease_seconds=1)
    post("task.complete", token=token)
    post("task.cancel", task_id=root)


@pytest.mark.parametrize("protocol", [1, 2])
def test_state_is_flat_under_steady_work(protocol, monkeypatch):
    monkeypatch.setattr(hops, "WINDOW", 50)
    room, sizes = Transcript(protocol, remember_seconds=20), []
    for n in range(600):
        if protocol > 1:
            one_of_everything_in_2(room, n)
        one_of_everything(room, n)
        if n % 20 == 19:
            sizes.append(objects_in(room.room))
    assert max(sizes[15:]) <= 1.05 * max(sizes[:5])
    room.wait(9999)
    room.post("a", "room.tick")
    room.wait(20)
    room.post("a", "room.tick")
    assert (room.room.size, room.room.tasks) == (0, {})


def root_of(room, name):
    while room.tasks[name].parent is not None:
        name = room.tasks[name].parent
    return name


def test_after_any_log_silence_leaves_only_what_is_unfinished(hostile_logs):
    for log in [*hostile_logs, *(hostile_log(seed, 400, protocol=2) for seed in range(20))]:
        room = RoomState()
        for entry in log:
            judge(room, entry)
        for _ in range(3):
            ts = room.ts + 2 * 86_400 * SECOND
            judge(room, Entry(room.position + 1, "z", ts, b'{"type":"room.tick"}'))
        assert not (room.leases or room.by_token or room.held.size or room.queue.size)
        assert not (room.candidates or room.deadlines)
        assert list(room.members) == ["z"]
        assert all(each.value is not None or each.value_ref for each in room.records.values())
        states = ("open", "blocked", "parked", "waiting")
        unfinished = {name for name, task in room.tasks.items() if task.state in states}
        waits = [room.tasks[name].wait for name in unfinished]
        kept = {subject for wait in waits if wait for subject in wait.subjects}
        assert all(("decision", name) in kept for name in room.decisions)
        for name, barrier in room.barriers.items():
            assert barrier.state == "escalated" or ("barrier", name) in kept
        needed = {
            root_of(room, name)
            for name, task in room.tasks.items()
            if name in unfinished or unfinished & set(task.dependants) or ("task", name) in kept
        }
        assert {root_of(room, name) for name in room.tasks} == needed
        assert all(room.tasks[task.id] is task for task in room.task_of_token.values())
