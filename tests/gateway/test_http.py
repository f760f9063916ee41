import asyncio
import json
import time
from urllib.parse import quote

import pytest

from roomlog.bus.maintenance import admin
from roomlog.protocol.times import format_time
from support.waiting import eventually


def in_seconds(seconds):
    return format_time(int((time.time() + seconds) * 1e6))


def ids(page):
    return [message["id"] for message in page["messages"]]


async def test_the_state_can_leave_its_large_tables_empty(a):
    await a.say("task.announce", task_id="t")
    await a.say("record.put", key="k", version=0, value=1)
    whole = await a.read("state", at="msg_3")
    assert whole["tasks"] and whole["records"]
    assert await a.read("state", at="msg_3", omit="tasks,barriers") == whole | {"tasks": {}}


async def test_a_thin_client_takes_over_a_task_with_no_join_and_no_rules(a, b):
    await a.say("task.announce", task_id="t/1", payload={"n": 1}, ack="auto")
    first = await a.say("task.claim", task_id="t/1")
    await a.say("task.step", token=first["token"], step="fetch", status="succeeded", result=7)
    refused = await b.post("task.claim", task_id="t/1")
    assert (refused.status_code, refused.json()["code"]) == (409, "taken")
    await a.say("lease.release", token=first["token"])

    grant = await b.say("task.claim", task_id="t/1", idempotency_key="k")
    assert grant["token"] > first["token"]
    assert grant["payload"] == {"n": 1}
    assert grant["steps"] == {"fetch": {"status": "succeeded", "by": "a", "result": 7}}
    again = await b.post("task.claim", task_id="t/1", idempotency_key="k")
    assert again.status_code == 200
    assert [again.json()[key] for key in ("id", "token", "duplicate")] == [
        *(grant["id"], grant["token"], True)
    ]
    assert (await a.read("tasks/t/1"))["holder"] == "b"


async def test_pages_join_up_and_carry_verdicts(a):
    verdicts = [await a.say("note", n=n) for n in range(11)]
    page = await a.read("messages", after="msg_8", limit=3)
    assert (ids(page), page["next"], page["more"]) == (["msg_9", "msg_a", "msg_b"], "msg_b", True)
    assert [message["verdict"] for message in page["messages"]] == verdicts[7:10]
    assert {message["from"] for message in page["messages"]} == {"a"}
    page = await a.read("messages", after=page["next"], fingerprint=page["fingerprint"])
    assert (ids(page), page["more"]) == (["msg_c"], False)
    for after in ("msg_c", "msg_2a"):
        page = await a.read("messages", after=after)
        assert (page["messages"], page["next"]) == ([], after)


async def test_a_page_is_bounded_by_the_size_of_its_verdicts_too(a):
    await a.say("task.announce", task_id="t", payload="x" * 400_000, ack="auto")
    for _ in range(20):
        await a.post("task.claim", idempotency_key="k")
    page = await a.read("messages")
    assert (len(page["messages"]), page["more"]) == (12, True)


async def test_an_old_verdict_is_as_it_was_given(a):
    await a.say("task.announce", task_id="t", ack="auto")
    for step in ("one", "two"):
        grant = await a.say("task.claim")
        await a.say("task.step", token=grant["token"], step=step, status="succeeded")
        await a.say("lease.release", token=grant["token"])
    assert (await a.read("messages", type="task.claim"))["messages"][1]["verdict"] == grant


async def test_any_id_can_be_asked_for(a):
    names = ["t", "t\n", "a/b/", "é ?#%2F"]
    for name in names:
        await a.say("task.announce", task_id=name)
    for name in names:
        assert (await a.read(f"tasks/{quote(name, safe='')}"))["task_id"] == name


async def test_reading_a_missing_room_does_not_create_it(a, memory_url):
    assert (await a.read("messages"))["messages"] == []
    assert (await a.get("state")).json()["code"] == "no_such_room"
    assert await admin.list_rooms(memory_url) == []


async def test_filters(a):
    await a.say("chat", to="b")
    await a.say("chat", to=["c", "b"])
    await a.say("order", to="b")
    await a.say("chat")
    await a.say("task.announce", task_id="t", ack="auto")
    await a.say("task.claim")
    await a.say("decision.propose", proposal_id="p", voters=["c"], expires_at=in_seconds(600))
    for query, expected in [
        ({"type": "chat"}, "235"),
        ({"to": "b"}, "234"),
        ({"to": "b", "type": "chat"}, "23"),
        ({"type": "order,task.*"}, "467"),
        ({"type": ["order", "task.open"]}, "46"),
        ({"to": "a"}, "7"),
        ({"to": "c"}, "38"),
        ({"type": "nothing"}, ""),
    ]:
        page = await a.read("messages", **query)
        assert (ids(page), page["next"]) == ([f"msg_{n}" for n in expected], "msg_8"), query
    page = await a.read("messages", type="chat", limit=2)
    assert (ids(page), page["next"], page["more"]) == (["msg_2", "msg_3"], "msg_3", True)


@pytest.fixture
def waiting(gateway, clients):
    """Starts a long poll, and returns once the gateway has it."""

    async def waiting(client, path, **query):
        before = clients(gateway)
        poll = asyncio.create_task(client.get(path, wait=120, **query))
        await eventually(lambda: clients(gateway) > before or poll.done())
        assert not poll.done()
        return poll

    return waiting


async def test_long_polls_of_the_log_and_the_state(a, waiting):
    first = await waiting(a, "messages")  # the room does not exist yet
    await a.say("room.open", protocol=2)
    assert ids((await first).json()) == ["msg_1"]
    filtered = await waiting(a, "messages", after="msg_1", type="wanted")
    beyond = await waiting(a, "messages", after="msg_2")
    state = await waiting(a, "state", after="msg_1")
    await a.say("note")
    assert (await state).json()["last_id"] == "msg_2"
    await a.say("wanted")
    assert ids((await filtered).json()) == ids((await beyond).json()) == ["msg_3"]
    assert ids(await a.read("messages", after="msg_3", wait=0.01)) == []


async def test_long_poll_of_a_task_sees_a_state_however_brief(a, direct, waiting):
    await a.say("note")
    running = await waiting(a, "tasks/t", until="running")
    finished = await waiting(a, "tasks/t")
    await a.read("state")
    for body in [  # with no pause, so that the gateway folds them as one batch
        {"type": "task.announce", "task_id": "t", "ack": "auto"},
        {"type": "task.claim"},
        {"type": "task.cancel", "task_id": "t"},
    ]:
        await direct.append("x", json.dumps(body).encode())
    assert (await running).json()["state"] == "running"
    assert (await finished).json()["state"] == "cancelled"


async def test_long_polls_of_a_decision_and_a_barrier(a, b, waiting):
    await a.say("note")
    opened = await waiting(b, "barriers/built", until="open")
    decided, released = await waiting(b, "decisions/p"), await waiting(b, "barriers/built")
    later = in_seconds(600)
    await a.say("decision.propose", proposal_id="p", voters=["a"], expires_at=later, commit="auto")
    await a.say("barrier.open", phase="built", roster=["a"], expires_at=later)
    assert (await opened).json()["missing"] == ["a"]
    assert (await b.read("decisions/p", wait=0.01))["state"] == "open"
    await a.say("decision.vote", proposal_id="p", choice="yes")
    await a.say("barrier.checkin", phase="built", payload=3)
    assert (await decided).json()["choice"] == "yes"
    assert (await released).json()["arrived"] == {"a": 3}


async def test_the_gateway_posts_the_tick_that_hands_a_lease_on(a, b):
    await a.say("lease.acquire", resources=["db"], lease_seconds=0.3)
    place = await b.say("lease.acquire", resources=["db/x"], wait_seconds=100, lease_seconds=100)
    lease = await b.read(f"leases/{place['id']}", wait=60)
    assert (lease["state"], lease["holder"]) == ("held", "b")
    await b.say("lease.acquire", resources=["other"], lease_seconds=0.05)
    ticks = await b.read("messages", type="room.tick", wait=60)
    assert ticks["messages"][0]["from"] == "gateway"


async def test_a_claim_that_waits_for_its_ack_gets_the_task_with_the_token(a, b, waiting):
    await a.say("task.announce", task_id="t", payload="work")
    claim = await b.say("task.claim")
    granted = await waiting(b, f"leases/{claim['id']}")
    ended = await waiting(b, f"leases/{claim['id']}", until="ended")
    ack = await a.say("task.ack", in_reply_to=claim["id"])
    lease = (await granted).json()
    assert (lease["token"], lease["task"]["payload"]) == (ack["token"], "work")
    await b.say("task.complete", token=lease["token"])
    assert (await ended).status_code == 404
    assert (await b.get(f"leases/{claim['id']}", wait=300)).status_code == 404


async def test_leases_by_resource_and_records(a, b):
    await a.say("lease.acquire", resources=["src/auth"])
    await a.say("lease.acquire", resources=["docs"])
    await b.say("lease.acquire", resources=["src"], wait_seconds=60)
    found = await a.read("leases", resource="src/auth/x.py")
    assert [[lease["request"] for lease in found[key]] for key in found] == [["msg_2"], ["msg_4"]]
    assert len((await a.read("leases"))["leases"]) == 2
    assert await a.read("records/plan") == {"value": None, "version": 0, "by": None}
    await a.say("record.put", key="plan", version=0, value=[1])
    assert await b.read("records/plan") == {"value": [1], "version": 1, "by": "a"}


async def test_a_client_that_hangs_up_frees_its_place(a, gateway, waiting, clients):
    (await waiting(a, "messages")).cancel()
    await eventually(lambda: clients(gateway) == 0)


@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b"", "malformed", "not valid JSON"),
        (b"[1]", "malformed", "not a JSON object"),
        (b'{"type":"x","a":"\xff"}', "malformed", "not valid JSON"),
        (b'{"type":"task.clame"}', "unknown_type", "task.claim"),
        (b'{"type":"task.claim","lease":3}', "malformed", "lease_seconds"),
        (b'{"type":"room.open","protocol":3}', "malformed", "protocol"),
    ],
)
async def test_what_is_not_a_message_is_not_stored(a, direct, body, code, words):
    response = await a.post_bytes(body)
    assert (response.status_code, response.json()["code"]) == (400, code)
    assert words in response.json()["detail"]
    assert await direct.last_position() == 0


async def test_bad_queries_are_named(a):
    await a.say("note")
    for path, query, words in [
        ("messages", {"after": "42"}, "msg_2a"),
        ("messages", {"afer": "msg_1"}, "'afer'"),
        ("messages", {"limit": 0}, "`limit`"),
        ("messages", {"limit": [1, 2]}, "once"),
        ("messages", {"wait": "nan"}, "`wait`"),
        ("messages", {"wait": 301}, "300"),
        ("messages", {"type": "*"}, "`type`"),
        ("messages", {"to": "a b"}, "`to`"),
        ("tasks/t", {"until": "done"}, "completed"),
        ("leases/7", {}, "msg_2a"),
        ("leases", {"resource": "../x"}, "root"),
        ("state", {"omit": "members"}, "some of tasks, records, decisions, barriers"),
        ("state", {"at": "msg_1", "after": "msg_1"}, "not both"),
    ]:
        response = await a.get(path, **query)
        assert response.status_code == 400 and words in response.json()["detail"], response.text
    assert (await a.get("nothing")).json()["code"] == "not_found"
    wrong = await a.http.delete(f"{a.url}/messages", headers=a.headers)
    assert wrong.status_code == 405 and "POST" in wrong.headers["allow"]


async def test_a_recreated_room_is_served_afresh_and_old_readers_are_told(a, memory_url, waiting):
    await a.say("room.open", protocol=2, room_id="old")
    page = await a.read("messages")
    poll = await waiting(a, "messages", after="msg_1")
    await a.read("state")
    await admin.delete_room(memory_url, "main")
    assert (await poll).json()["code"] == "history_changed"
    assert (await a.say("room.open", protocol=2, room_id="new"))["id"] == "msg_1"
    stale = await a.get("messages", after="msg_1", fingerprint=page["fingerprint"])
    assert (stale.status_code, stale.json()["code"]) == (409, "history_changed")
