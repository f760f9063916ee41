"""Vectors for the large limits, too long to keep as files. Their verdicts follow the spec."""

from base64 import b64encode
from typing import Any

import msgspec

from roomlog.conformance.reader.vectors import Json, Vector, VectorStep

_NOW = "2030-01-01T00:00:00.000000Z"
_FIRST_TOKEN = 1_893_456_000_000_000
_STALE: Json = {"ok": False, "code": "stale_token"}
_FULL: Json = {"ok": False, "code": "limit_exceeded"}
_MALFORMED: Json = {"ok": False, "code": "malformed"}


def long_vectors(protocol: int) -> list[Vector]:
    vectors = [_size(), _tokens(), _window(), _steps(1, 1000), _late_results(), _attempts()]
    if protocol > 1:
        vectors += [_steps(2, 10_000), _signals(), _limits(), _results(), _keys()]
    return vectors


class _Script:
    """A log with at most one task, on which time passes only if `now` is changed."""

    def __init__(self, name: str, *rules: str, protocol: int = 1, **settings: int) -> None:
        self.vector = Vector(name, list(rules), [])
        self.grants, self.now = 0, _NOW
        if protocol > 1:
            self.add({"type": "room.open", "protocol": protocol, **settings}, _applied())

    @property
    def next_id(self) -> str:
        return f"msg_{len(self.vector.steps) + 1:x}"

    def add(self, body: Json, verdict: Json) -> None:
        entry = {"id": self.next_id, "from": "a", "ts": self.now, **body}
        self.vector.steps.append(VectorStep(entry, {"id": self.next_id, **verdict}))

    def announce(self) -> None:
        body = {"type": "task.announce", "task_id": "t", "ack": "auto"}
        self.add(body, _applied(task_id="t", state="open", hops=8, events=[_task("open")]))

    def claim(self) -> Json:
        token = _FIRST_TOKEN + self.grants
        self.grants += 1
        grant = {"task_id": "t", "holder": "a", "token": token}
        lease = {**grant, "request": self.next_id}
        events = [{"type": "lease.granted", "lease_seconds": 30, **lease}, _task("running")]
        verdict = _applied(**grant, lease_seconds=30, state="running", attempt=1, events=events)
        self.add({"type": "task.claim"}, verdict)
        return lease

    def revoke(self, lease: Json) -> None:
        events = [{"type": "lease.revoked", **lease}, _task("open")]
        self.add({"type": "lease.revoke", "task_id": "t"}, _applied(events=events))

    def step(self, lease: Json, name: str, status: str, verdict: Json) -> None:
        body = {"type": "task.step", "token": lease["token"], "step": name, "status": status}
        self.add(body, verdict)


def _applied(**fields: Any) -> Json:
    return {"ok": True, "code": "applied", **fields}


def _task(state: str) -> Json:
    return {"type": f"task.{state}", "task_id": "t"}


def _size() -> Vector:
    script = _Script("a body has at most 524,288 bytes", "E1", "X2")
    for extra, verdict in ("", _applied(hops=8)), ("x", _MALFORMED):
        # Two bytes a character, so that counting characters is caught.
        body = {"type": "note", "x": "é" * ((524_288 - len('{"type":"note","x":""}')) // 2) + extra}
        script.add(body, verdict)
        script.add({"raw": b64encode(msgspec.json.encode(body)).decode()}, verdict)
    return script.vector


def _tokens() -> Vector:
    script = _Script("a renewal has at most 10,000 tokens", "E8", "L4")
    script.add({"type": "lease.renew", "tokens": [7] * 10_000}, _applied(lost=[7]))
    script.add({"type": "lease.renew", "tokens": [7] * 10_001}, _MALFORMED)
    return script.vector


def _window() -> Vector:
    script = _Script("the last 10,000 counted entries are remembered", "H3")
    script.add({"type": "room.tick"}, _applied())
    for _ in range(10_000):
        script.add({"type": "note"}, _applied(hops=8))
    script.add({"type": "room.tick"}, _applied())
    # Each reply is counted too, and pushes the oldest note out.
    for parent, hops in ("msg_2", 7), ("msg_2", 0), ("msg_4", 7), ("msg_1", 0), ("msg_2712", 8):
        script.add({"type": "note", "in_reply_to": parent}, _applied(hops=hops))
    return script.vector


def _steps(protocol: int, most: int) -> Vector:
    script = _Script(f"a task has at most {most:,} steps", "T5", protocol=protocol)
    script.announce()
    lease = script.claim()
    running = _applied(task_id="t", state="running")
    for number in range(most):
        script.step(lease, f"s{number}", "started", running)
    script.step(lease, "one more", "started", _FULL)
    script.step(lease, "s0", "succeeded", running)
    return script.vector


def _late_results() -> Vector:
    script = _Script("a task keeps at most 1,000 late results", "T15")
    script.announce()
    lease = script.claim()
    script.revoke(lease)
    for number in range(1000):
        script.step(lease, f"s{number}", "succeeded", {**_STALE, "kept": True})
    script.step(lease, "one more", "succeeded", _STALE)
    return script.vector


def _attempts() -> Vector:
    script = _Script("a task remembers its last 100 attempts", "T15")
    script.announce()
    leases = []
    for _ in range(102):
        leases.append(script.claim())
        script.revoke(leases[-1])
    script.step(leases[1], "s", "succeeded", _STALE)
    script.step(leases[2], "s", "succeeded", {**_STALE, "kept": True})
    return script.vector


def _signals() -> Vector:
    script = _Script("a task keeps at most 1,000 signals of one name", "W3", protocol=2)
    script.announce()
    signal, kept = {"type": "task.signal", "task_id": "t"}, _applied(task_id="t", state="open")
    for _ in range(1000):
        script.add({**signal, "signal": "s"}, kept)
    script.add({**signal, "signal": "s"}, _FULL)
    script.add({**signal, "signal": "another"}, kept)
    return script.vector


def _limits() -> Vector:
    script = _Script("a room has at most 1,000 limits", "Q1", protocol=2)
    for number in (*range(1001), 0):
        body = {"type": "lease.limit", "limit": f"l{number}", "at_once": 1}
        script.add(body, _applied() if number < 1000 else _FULL)
    return script.vector


def _results() -> Vector:
    script = _Script("a retry gives at most 1,000 results", "E8", protocol=2)
    for count, verdict in (1000, {"ok": False, "code": "unknown_task"}), (1001, _MALFORMED):
        results = {f"s{number}": 1 for number in range(count)}
        script.add({"type": "task.retry", "task_id": "t", "results": results}, verdict)
    return script.vector


def _keys() -> Vector:
    name = "a sender's keys stop its claims at the allowance, and new work at twice that"
    script = _Script(name, "O6", "J7", protocol=2, max_bytes=5000, remember_seconds=10)
    claim, tick = {"type": "task.claim"}, {"type": "room.tick"}

    def keyed(body: Json, verdict: Json) -> None:
        script.add({**body, "idempotency_key": script.next_id}, verdict)

    def weigh(units: int) -> None:
        for start in range(0, units, 10_000):
            lost = list(range(min(10_000, units - start) - 1))
            keyed({"type": "lease.renew", "tokens": lost}, _applied(lost=lost))

    # In units of 256 bytes the allowance is 262,144. The first keys weigh 3, 3, 1, 3, 4 and 3.
    keyed({"type": "note", "to": ["x", "y"]}, _applied(hops=8, unknown_agents=["x", "y"]))
    task: Json = {"type": "task.announce", "task_id": "t", "meta": ""}
    task["meta"] = "x" * (512 - len(msgspec.json.encode(task)))
    script.add(task, _applied(task_id="t", state="open", hops=8, events=[_task("open")]))
    keyed(claim, _applied(task_id="t", state="claimed", events=[_task("claimed")]))
    keyed(tick, _applied())
    paths, note = ["é" * 256], "\U0001f600" * 256
    lease = {"token": _FIRST_TOKEN, "lease_seconds": 30, "resources": paths}
    granted = {"type": "lease.granted", "request": script.next_id, "holder": "a", **lease}
    acquire = {"type": "lease.acquire", "resources": paths}
    keyed({**acquire, "note": note}, _applied(**lease, events=[granted]))
    blocker = {"holder": "a", "remaining_seconds": 30, "resources": paths, "note": note}
    keyed({**acquire, "wait_seconds": 60}, {"ok": True, "code": "queued", **blocker})
    barrier = {"phase": "p", "roster": ["x"], "expires_at": "2030-01-02T00:00:00Z"}
    opened = _applied(state="open", missing=["x"], unknown_agents=["x"])
    keyed({"type": "barrier.open", **barrier}, opened)
    script.now = "2030-01-01T00:00:00.500000Z"
    weigh(262_143 - 17)
    keyed(claim, {"ok": False, "code": "no_task"})
    keyed(tick, _applied())
    keyed(claim, _FULL)
    keyed({"type": "task.ack", "in_reply_to": "msg_4"}, _FULL)
    script.add(claim, {"ok": False, "code": "no_task"})
    weigh(262_143)
    keyed(tick, _applied())
    keyed(tick, _FULL)
    keyed({**tick, "from": "b"}, _applied())
    script.add({**tick, "idempotency_key": "msg_5"}, _applied(id="msg_5", duplicate=True))
    script.now = "2030-01-01T00:00:09.999999Z"
    keyed(tick, _FULL)
    # These pass, to be refused by their own rules: the token is live, but is no task's.
    held = {"token": _FIRST_TOKEN}
    step = {"type": "task.step", "step": "s", **held}
    keyed({**step, "status": "started"}, _FULL)
    keyed({**step, "status": "succeeded"}, _STALE)
    keyed({"type": "task.wait", "seconds": 1, **held}, _STALE)
    keyed({"type": "task.complete", **held}, _STALE)
    keyed({"type": "task.fail", "error": "e", **held}, _STALE)
    keyed({"type": "lease.release", "in_reply_to": "msg_1"}, {"ok": False, "code": "no_lease"})
    for _ in range(2):  # its key is not kept
        script.add({"type": "lease.renew", "idempotency_key": "again", **held}, _applied())
    script.add({"type": "member.join", "candidate": True}, _applied())
    seat = {"token": _FIRST_TOKEN + 9_999_999, "lease_seconds": 15}
    request = {"request": script.next_id, "holder": "a", "epoch": 1, "token": seat["token"]}
    elected = _applied(epoch=1, elected=True, **seat)
    events = [{"type": "lease.granted", **request, **seat}]
    keyed({"type": "coordinator.heartbeat", "epoch": 1}, {**elected, "events": events})
    events = [{"type": "lease.released", **request}]
    keyed({"type": "coordinator.resign", "epoch": 1}, _applied(epoch=1, events=events))
    keyed(tick, _FULL)
    script.now = "2030-01-01T00:00:10.000000Z"
    for _ in range(17):
        keyed(tick, _applied())
    keyed(tick, _FULL)
    script.now = "2030-01-01T00:00:11.000000Z"
    keyed(claim, {"ok": False, "code": "no_task"})
    return script.vector
