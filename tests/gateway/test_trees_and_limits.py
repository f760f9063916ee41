"""Protocol 2 over HTTP: roles, the listing, limits, and following one task."""

import asyncio

import pytest

from roomlog.bus.maintenance.compaction import compact
from support.waiting import eventually


@pytest.fixture
async def operator(gateway, client_of):
    operator = await client_of(gateway, "op", role="operator")
    await operator.say("room.open", protocol=2)
    return operator


async def run(client, name):
    await client.say("task.announce", task_id=name, ack="auto", payload="big")
    return (await client.say("task.claim", task_id=name, lease_seconds=600))["token"]


async def waiting(gateway, request, count):
    """Starts a long poll, and returns once it waits for the log."""
    [room] = gateway._service.rooms.open
    poll = asyncio.create_task(request)
    await eventually(lambda: len(room.feed._by_type.all()) >= count)
    return poll


async def test_any_member_signals_but_only_an_operator_dismisses_or_sets_limits(operator, a, b):
    token = await run(a, "t")
    await b.say("task.signal", task_id="t", signal="go")
    await a.say("task.fail", token=token, retry=False)
    for kind, fields in {
        "task.dismiss": {"task_id": "t"},
        "lease.limit": {"limit": "l", "at_once": 1},
    }.items():
        refusal = await a.post(kind, **fields)
        assert (refusal.status_code, refusal.json()["code"]) == (403, "forbidden")
        await operator.say(kind, **fields)


async def test_tasks_are_listed_in_pages_without_values(operator, a):
    token = await run(a, "r")
    for name in ("r/10", "r/1", "r/2"):
        await a.say("task.announce", task_id=name, parent="r", token=token, name="n", payload="big")
    first = await a.read("tasks", parent="r", state="open,dead", name="n", limit=2)
    rest = await a.read("tasks", parent="r", cursor=first["cursor"])
    assert [each["task_id"] for each in first["tasks"] + rest["tasks"]] == ["r/10", "r/1", "r/2"]
    assert (first["counts"], rest["cursor"]) == ({"open": 3}, None) and "big" not in str(first)
    found = await a.read("tasks", search="r", newest_first="true", limit=2)
    assert [each["task_id"] for each in found["tasks"]] == ["r", "r/2"]
    for bad in ({"state": "done"}, {"cursor": "7"}, {"limit": 0}, {"newest_first": "1"}):
        assert (await a.get("tasks", **bad)).json()["code"] == "bad_request"


async def test_a_client_waits_its_turn_at_a_limit(operator, a, b):
    await operator.say("lease.limit", limit="open/ai", at_once=1)
    terms = {"limit": "open/ai", "wait_seconds": 600, "lease_seconds": 600}
    held, queued = [await client.say("lease.acquire", **terms) for client in (a, b)]
    limit = await a.read("limits/open/ai")
    assert [each["holder"] for each in limit["holders"] + limit["queue"]] == ["a", "b"]
    assert [each["name"] for each in (await a.read("limits"))["limits"]] == ["open/ai"]
    assert (await a.get("limits/other")).status_code == 404
    turn = asyncio.create_task(b.read(f"leases/{queued['id']}", wait=60))
    await a.say("lease.release", token=held["token"])
    assert (await turn)["state"] == "held"


async def test_a_client_waits_until_a_task_waits(operator, a, b):
    token = await run(a, "t")
    poll = asyncio.create_task(b.read("tasks/t", until="waiting", wait=60))
    await a.say("task.wait", token=token, signals=["approval"])
    assert (await poll)["waiting_for"]["signals"] == ["approval"]


async def test_updates_come_once_each_and_a_poll_ends_with_the_task(gateway, operator, a, b):
    token, other = await run(a, "t/1"), await run(a, "other")
    for _ in range(2):
        await a.post("task.update", token=token, payload=1, idempotency_key="duplicate")
        await a.post("task.update", token=token, payload=2, sequence=1)
    page = await b.read("updates/t/1")
    assert ([each["payload"] for each in page["messages"]], page["state"]) == ([1, 2], "running")

    def after(page):
        return b.read("updates/t/1", after=page["next"], fingerprint=page["fingerprint"], wait=300)

    poll = await waiting(gateway, after(page), 1)
    await a.say("task.update", token=other, payload="another's")
    await a.say("task.update", token=token, payload=3)
    assert [each["payload"] for each in (await poll)["messages"]] == [3]
    poll = await waiting(gateway, after(await poll), 1)
    await a.say("task.complete", token=token)
    for page in (await poll, await after(await poll)):
        assert (page["messages"], page["state"], page["more"]) == ([], "completed", False)
    assert (await b.get("updates/nobody")).status_code == 404


async def test_updates_that_a_compaction_took_are_not_passed_over(
    operator, a, direct, start, client_of, tmp_path
):
    loud, _ = await run(a, "loud"), await run(a, "quiet")
    taken = await a.say("task.update", token=loud, payload="taken")
    kept = await a.say("task.update", token=loud, payload="kept")
    await compact(direct, str(tmp_path / "archive.jsonl"), keep=1)
    late = await client_of(await start(), "late")
    gone = await late.get("updates/loud")
    assert (gone.status_code, gone.json()["first"]) == (410, kept["id"])
    rest = await late.read("updates/loud", after=taken["id"])
    assert [each["payload"] for each in rest["messages"]] == ["kept"]
    assert (await late.read("updates/quiet"))["messages"] == []
