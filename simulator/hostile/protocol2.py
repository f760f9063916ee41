"""What protocol 2 adds to hostile logs: new messages, and new fields on the old ones."""

from collections.abc import Callable
from typing import Any

from roomlog.protocol.model import FAILED_STATES, FINISHED_STATES, Task
from roomlog.simulator.hostile.messages import (
    _SKILLS,
    _STEPS,
    _VALUES,
    Fields,
    MessageGenerator,
    _Sent,
)

_NAMES = ("build", "test")
_SIGNALS = ("go", "stop")
_LIMITS = ("api", "gpu", "mail")
_REFS = tuple({"sha256": digit * 64, "size": size} for digit in "ab" for size in (0, 7))
# Each is valid alone, and most break a rule of E4, E8 or E9 beside a message's own fields.
_STRAYS: tuple[Fields, ...] = (
    {"payload": 1, "payload_ref": _REFS[0]},
    {"result_ref": _REFS[0]},
    {"value_ref": {**_REFS[0], "url": None}},
    {"payload_ref": {"sha256": "A" * 64, "size": 1}},
    {"priority": 1000},
    {"priority": -1001},
    {"limit": "api"},
    {"resources": []},
    {"quorum": 2},
    {"seconds": 0},
    {"starts": 1},
    {"parent": "t0"},
    {"redo": ["fetch"]},
    {"names": []},
    {"usage": {f"u{number}": 1 for number in range(17)}},
)


class Protocol2Generator(MessageGenerator):
    """While the room is on protocol 1, it seldom writes what that refuses."""

    def choose_themes(self) -> None:
        super().choose_themes()
        random = self.random
        self.moves += [self.announce, self.claim, self.attempt, self.spawn, self.get_to_work] * 3
        self.moves += [self.repeat_with_meta]
        themes: list[dict[Callable[[], _Sent], int]] = [
            {self.spawn: 8, self.get_to_work: 7, self.operate: 3, self.wait: 2, self.attempt: 3},
            {self.wait: 5, self.signal: 7, self.get_to_work: 6, self.announce: 2},
            {self.wait: 3, self.decide: 4, self.meet: 4, self.claim: 3},
            {self.set_limit: 2, self.enter_limit: 14, self.keep_or_end: 4, self.get_to_work: 2},
            {self.announce: 5, self.claim: 7, self.presence: 5, self.acquire: 1, self.ack: 1},
            {self.announce: 5, self.operate: 7, self.attempt: 4, self.claim: 4},
            {self.put: 4, self.report: 3, self.acquire: 1, self.talk: 1},
            {self.refund: 3, self.claim: 3},
        ]
        for theme in random.sample(themes, random.randint(2, 5)):
            self.moves += [move for move, weight in theme.items() for _ in range(weight)]
        self.task_ids = [f"t{number}" for number in range(random.choice((5, 12, 30, 60)))]
        # How much this log dwells on each thing that keeps a task from running.
        self.linked, self.named, self.crowded, self.unacked = (
            random.choice((0.05, 0.2, 0.7)) for _ in range(4)
        )

    def write(self) -> _Sent:
        sender, fields = super().write()
        needs_attempt = "token" in fields and fields["type"].startswith("task.")
        if needs_attempt and not self._running() and self.random.random() < 0.8:
            sender, fields = self.get_to_work()
            fields = {key: value for key, value in fields.items() if value is not None}
        if self._is_new() and self.random.random() < 0.3:
            fields["meta"] = self._one(*_VALUES)
        for name in ("payload", "result", "value"):
            if name in fields and self._is_new() and self.random.random() < 0.15:
                del fields[name]
                fields[f"{name}_ref"] = self._one(*_REFS)
        return sender, fields

    def stray_envelope(self) -> Fields:
        return self._one(super().stray_envelope(), self._one(*_STRAYS))

    def tick(self) -> _Sent:
        if self.random.random() < 0.2:
            return self._agent(), {"type": "room.upgrade", "protocol": self._one(1, 2)}
        return super().tick()

    def repeat_with_meta(self) -> _Sent:
        """One message again and again, so that its key is met on both sides of an upgrade."""
        meta = self._one(None, 1, "x")
        return self._agent(), {"type": "note", "idempotency_key": "again", "meta": meta}

    def presence(self) -> _Sent:
        return self._add(super().presence(), names=self._maybe(0.5, self._some(_NAMES, 0, 2)))

    def announce(self) -> _Sent:
        sender, fields = super().announce()
        unused = self._pick(name for name in self.task_ids if name not in self.room.tasks)
        fields |= {
            "task_id": self._maybe(0.7, unused) or fields["task_id"],
            "ack": "producer" if self.random.random() < self.unacked else "auto",
            "depends_on": self._maybe(self.linked, self._tasks()),
            "resources": self._maybe(self.crowded, self._resources()),
        }
        return self._add(
            (sender, fields),
            name=self._maybe(self.named, self._one(*_NAMES)),
            priority=self._maybe(0.4, self._one(-1, 0, 1, 5)),
            start_at=self._maybe(0.15, self._in(-1, 0, 1, 3, 5)),
            after=self._maybe(self.linked, self._tasks()),
        )

    def spawn(self) -> _Sent:
        sender, token, task = self._attempt()
        parent = self._maybe(0.95, task and task.id) or self._task()
        fields = self.announce()[1]
        name = self._maybe(0.8, f"c{self.random.randrange(60)}") or fields["task_id"]
        return self._add((sender, fields), task_id=name, parent=parent, token=token)

    def claim(self) -> _Sent:
        sender, fields = super().claim()
        fields["lease_seconds"] = self._one(fields["lease_seconds"], 3, 10)
        fields["capabilities"] = self._one(fields["capabilities"], list(_SKILLS))
        return self._add((sender, fields), names=self._maybe(self.named, self._some(_NAMES, 0, 2)))

    def get_to_work(self) -> _Sent:
        """A step towards a running task, which most of the new rules need."""
        ready = [each for each in self.room.tasks.values() if each.state == "open"]
        task = self._pick(each for each in ready if each.parent) or self._pick(ready)
        if task is None:
            return self._one(self.announce, self.operate)()
        if self.random.random() < 0.5 and any(
            each.state == "claimed" for each in self.room.tasks.values()
        ):
            return self.ack()
        return self._agent(), {
            "type": "task.claim",
            "task_id": self._maybe(0.7, task.id),
            "lease_seconds": self._one(3, 10, 30),
            "capabilities": list(_SKILLS),
            "names": [task.name] if task.name else None,
        }

    def attempt(self) -> _Sent:
        sent = super().attempt()
        usage = self._one(None, None, {}, {"tokens": 0}, {"tokens": 2**53 - 1, "calls": 1})
        return self._add(sent, usage=usage) if sent[1]["type"] == "task.step" else sent

    def operate(self) -> _Sent:
        sender, fields = super().operate()
        if fields["type"] == "task.cancel":
            parents = [task.parent for task in self.room.tasks.values() if task.parent]
            fields["task_id"] = self._maybe(0.5, self._pick(parents)) or fields["task_id"]
            return sender, fields
        task = self.room.tasks.get(fields["task_id"])
        steps = [*task.steps] if task and task.steps else self._maybe(0.1, [*_STEPS]) or []
        tokens = [0, *(each.token for each in task.history)] if task else [0]
        some = self._some(steps, 0, len(steps))
        cut = self.random.randint(0, len(some))
        return self._add(
            (sender, fields),
            results=self._maybe(0.6, {step: self._one(*_VALUES) for step in some[:cut]}),
            redo=self._maybe(0.6, some[cut:]),
            last_token=self._maybe(0.3, self._one(tokens[-1], tokens[-1], *tokens[-2:])),
        )

    def wait(self) -> _Sent:
        if not self._is_new():
            return self.attempt()
        sender, token, task = self._attempt()
        tasks = self._maybe(0.7, task and list(task.children)) or self._tasks()
        conditions: list[Fields] = [
            {"tasks": tasks, "quorum": self._one(None, 1, len(set(tasks)))},
            {"tasks": tasks},
            {"signals": self._some(_SIGNALS, 1, 2)},
            {"decisions": [self._pick(list(self.room.decisions)[-3:]) or "nothing"]},
            {"barriers": [self._pick(list(self.room.barriers)[-3:]) or "nothing"]},
            self._one({"until": self._in(-1, 0, 1, 3, 5)}, {"seconds": self._one(0, 1, 3, 30)}),
        ]
        fields = self._one(*conditions) | self._one({}, self._one(*conditions))
        return sender, {"type": "task.wait", "token": token, **fields}

    def signal(self) -> _Sent:
        sender, token, task = self._attempt()
        if self.random.random() < (0.8 if task and task.signals else 0.1):
            name = self._maybe(0.8, task and self._pick(task.signals)) or self._one(*_SIGNALS)
            step = self._one(*_STEPS, "hear")
            return sender, {"type": "task.receive", "token": token, "signal": name, "step": step}
        return self._agent(), {
            "type": "task.signal",
            "task_id": self._task("waiting", "running"),
            "signal": self._one(*_SIGNALS),
            "payload": self._one(*_VALUES),
        }

    def report(self) -> _Sent:
        if self.random.random() < 0.25:
            return self._agent(), {"type": "task.dismiss", "task_id": self._task(*FAILED_STATES)}
        sender, token = self._token(of_task=True)
        sequence, payload = self._one(None, 1, 2, 3), self._one(*_VALUES)
        fields = {"token": token, "sequence": sequence, "payload": payload}
        return sender, {"type": "task.update", **fields}

    def refund(self) -> _Sent:
        task = self.room.tasks.get(self._task("backoff", "dead"))
        attempt = self._pick(task.history[-2:] if task else ())
        sender, token = (attempt.holder, attempt.token) if attempt else self._token()
        return sender, {"type": "lease.release", "token": token, "refund": True}

    def set_limit(self) -> _Sent:
        rate = {"starts": self._one(1, 2, 3), "per_seconds": self._one(0.5, 3, 10)}
        bounds: Fields = {"at_once": self._one(None, 0, 1, 1, 2), **self._one(rate, {})}
        return self._agent(), {"type": "lease.limit", "limit": self._one(*_LIMITS), **bounds}

    def enter_limit(self) -> _Sent:
        priority = self._one(None, None, -1, 0, 1)
        limit = self._maybe(0.9, self._pick(self.room.limits)) or self._one(*_LIMITS)
        sender, fields = self.acquire()
        if self._running() and self.random.random() < 0.5:
            sender, fields["token"] = self._token(of_task=True)
        return self._add((sender, fields), resources=None, limit=limit, priority=priority)

    def decide(self) -> _Sent:
        sent = super().decide()
        payload = self._maybe(0.3, self._one(*_VALUES))
        return self._add(sent, payload=payload) if sent[1]["type"] == "decision.propose" else sent

    def put(self) -> _Sent:
        sender, fields = super().put()
        if self.random.random() < 0.3:
            sender, fields["token"] = self._token()
        return sender, fields | {"value": self._maybe(0.7, fields["value"])}

    def _running(self) -> bool:
        return any(lease.task_id for lease in self.room.by_token.values())

    def _is_new(self) -> bool:
        return self.room.protocol > 1 or self.random.random() < 0.03

    def _add(self, sent: _Sent, **fields: Any) -> _Sent:
        return (sent[0], sent[1] | fields) if self._is_new() else sent

    def _attempt(self) -> tuple[str, int, Task | None]:
        sender, token = self._token(of_task=True)
        return sender, token, self.room.task_of_token.get(token)

    def _tasks(self) -> list[str]:
        """Mostly recent and unfinished ones, so that chains and diamonds form."""
        recent = [task.id for task in self.room.tasks.values() if task.state not in FINISHED_STATES]
        picks = (self._maybe(0.8, self._pick(recent[-4:])) for _ in range(self._one(1, 1, 2, 3)))
        return [name or self._task() for name in picks]
