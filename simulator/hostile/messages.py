"""Messages for hostile logs. The author reads the room, so that most of them nearly make sense."""

from collections.abc import Callable, Iterable
from random import Random
from typing import Any, TypeVar

from roomlog.protocol.entry import message_id
from roomlog.protocol.model import Lease
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND, format_time
from roomlog.protocol.verdicts import Judged

Fields = dict[str, Any]
_Sent = tuple[str, Fields]
T = TypeVar("T")

AGENTS = ("a", "b", "c", "d")
_PATHS = ("db", "src", "src/auth", "src/auth/x.py", "src/auth2", "docs", "/src//auth/../ui/", "é")
_STEPS = ("fetch", "write")
_SKILLS = ("gpu", "web")
_VALUES: tuple[Any, ...] = (
    None,
    1,
    1.0,
    "x",
    False,
    [],
    {},
    {"n": [0.5, None]},
    "é\u2028\n",
    "long " * 120,
)


class MessageGenerator:
    def __init__(self, random: Random, room: RoomState) -> None:
        self.random = random
        self.room = room
        self.ts = 0
        self.ended: list[tuple[str, int, bool]] = []  # holder, token, and whether it had a task
        self.chat = ["msg_1"]
        self.choose_themes()

    def choose_themes(self) -> None:
        random = self.random
        families: list[dict[Callable[[], _Sent], int]] = [
            {
                self.announce: 5,
                self.claim: 7,
                self.ack: 3,
                self.attempt: 7,
                self.operate: 2,
                self.keep_or_end: 3,
            },
            {self.acquire: 12, self.keep_or_end: 8},
            {self.presence: 3, self.coordinate: 7, self.keep_or_end: 1},
            {self.decide: 10},
            {self.meet: 8},
            {self.put: 2, self.talk: 4, self.presence: 1},
        ]
        self.moves: list[Callable[[], _Sent]] = [self.tick]
        for family in families[:1] * (random.random() < 0.4) + random.sample(
            families, random.randint(1, len(families))
        ):
            self.moves += [move for move, weight in family.items() for _ in range(weight)]
        self.paths = random.sample(_PATHS, random.randint(2, len(_PATHS)))
        self.task_ids = [f"t{number}" for number in range(random.choice((3, 8, 40)))]

    def write(self) -> _Sent:
        sender, fields = self.random.choice(self.moves)()
        return sender, {key: value for key, value in fields.items() if value is not None}

    def learn(self, judged: Judged) -> None:
        if judged.verdict.hops is not None:
            self.chat.append(judged.entry.id)
        for event in judged.verdict.events:
            if event.token and event.holder and event.type != "lease.granted":
                self.ended.append((event.holder, event.token, event.task_id is not None))

    def stray_envelope(self) -> Fields:
        choices: tuple[Fields, ...] = (
            {"token": self._token()[1]},
            {"epoch": self.room.seat.epoch + self._one(0, 1)},
            {"expires_at": self._in(-1, 0, 0.000001, 2)},
            {"in_reply_to": self._any_id()},
            {"task_id": self._task()},
            {"max_hops": self._one(0, 1, 64)},
        )
        return self._one(*choices)

    def tick(self) -> _Sent:
        choices: tuple[Fields, ...] = (
            {"type": "room.tick"},
            {"type": "room.open", "protocol": self._one(1, 2)},
            {"type": "task.closed", "task_id": self._task()},
        )
        return self._agent(), self._one(choices[0], *choices)

    def presence(self) -> _Sent:
        return self._agent(), {
            "type": "member." + self._one("join", "join", "heartbeat", "heartbeat", "leave"),
            "candidate": self._one(True, True, True, False, None),
            "capabilities": self._maybe(0.5, self._some(_SKILLS, 0, 2)),
        }

    def announce(self) -> _Sent:
        return self._agent(), {
            "type": "task.announce",
            "task_id": self._one(*self.task_ids),
            "payload": self._maybe(0.3, self._one(*_VALUES)),
            "ack": self._one("auto", "auto", "producer", None),
            "capabilities": self._maybe(0.25, self._some(_SKILLS, 1, 2)),
            "required_steps": self._maybe(0.3, self._some(_STEPS, 1, 2)),
            "depends_on": self._maybe(0.35, [self._task() for _ in range(self._one(1, 1, 2))]),
            "resources": self._maybe(0.35, self._resources()),
            "max_attempts": self._one(1, 2, None),
            "expires_at": self._maybe(0.2, self._in(1, 5)),
            "in_reply_to": self._maybe(0.05, self.chat[-1]),
        }

    def claim(self) -> _Sent:
        return self._agent(), {
            "type": "task.claim",
            "task_id": self._maybe(0.6, self._task("open")),
            "lease_seconds": self._length(),
            "capabilities": self._maybe(0.5, self._some(_SKILLS, 0, 2)),
            "session": self._session(),
        }

    def ack(self) -> _Sent:
        task = self.room.tasks.get(self._task("claimed"))
        seat = self.room.coordinator
        producer = task.producer if task else self._agent()
        return self._one(producer, producer, seat.holder if seat else self._agent()), {
            "type": "task.ack",
            "in_reply_to": message_id(task.request) if task and task.request else self._any_id(),
            "task_id": self._maybe(0.3, task.id if task else "nobody"),
            "lease_seconds": self._maybe(0.3, self._length()),
        }

    def attempt(self) -> _Sent:
        sender, token = self._token(of_task=True)
        step = {
            "type": "task.step",
            "step": self._one(*_STEPS),
            "status": self._one("started", "succeeded", "succeeded", "failed"),
            "result": self._one(*_VALUES),
        }
        fail = {
            "type": "task.fail",
            "error": self._maybe(0.5, "broke"),
            "retry": self._maybe(0.2, False),
            "park": self._maybe(0.25, True),
        }
        complete = {"type": "task.complete", "result": self._one(*_VALUES)}
        return sender, {**self._one(step, step, step, fail, fail, complete), "token": token}

    def operate(self) -> _Sent:
        if self.random.random() < 0.35:
            reason = self._maybe(0.5, "enough")
            return self._agent(), {"type": "task.cancel", "task_id": self._task(), "reason": reason}
        return self._agent(), {
            "type": "task.retry",
            "task_id": self._task("dead", "cancelled", "expired", "parked", "backoff"),
            "succeeded": self._maybe(0.3, self._some(_STEPS, 1, 2)),
        }

    def acquire(self) -> _Sent:
        sender, token = self._token() if self.random.random() < 0.3 else (self._agent(), None)
        return sender, {
            "type": "lease.acquire",
            "resources": self._resources(),
            "mode": self._one("shared", "exclusive", None),
            "lease_seconds": self._length(),
            "wait_seconds": self._one(None, 0.0000004, 2, 10, 60, 60),
            "note": self._maybe(0.2, "editing"),
            "session": self._session(),
            "token": token,
        }

    def keep_or_end(self) -> _Sent:
        sender, token = self._token()
        named: Fields = {"token": token}
        lease = self._pick(self.room.leases.values())
        if lease and self.random.random() < 0.4:
            sender = lease.holder
            named = {"in_reply_to": self._maybe(0.85, message_id(lease.request)) or self._any_id()}
        roll = self.random.random()
        if roll < 0.2:
            return sender, {"type": "lease.renew", **named}
        if roll < 0.35:
            return sender, {"type": "lease.renew", "tokens": [token, self._token()[1], token]}
        if roll < 0.85:
            return sender, {"type": "lease.release", "refund": self._maybe(0.5, True), **named}
        targets: tuple[Fields, ...] = (
            {"task_id": self._task("running", "claimed")},
            {"resources": self._resources()},
            {"in_reply_to": message_id(lease.request) if lease else self._any_id()},
        )
        return self._agent(), {"type": "lease.revoke", **self._one(*targets)}

    def coordinate(self) -> _Sent:
        seat, epoch = self.room.coordinator, self.room.seat.epoch
        if seat is None or self.random.random() < 0.3:
            sender, epoch = self._agent(), max(0, epoch + self._one(1, 1, 1, 1, 0, -1, 2))
            kind = self._one("heartbeat", "heartbeat", "heartbeat", "directive")
        else:
            sender = seat.holder
            kind = self._one("heartbeat", "heartbeat", "directive", "directive", "resign")
        return sender, {
            "type": f"coordinator.{kind}",
            "epoch": epoch,
            "session": self._session() if kind == "heartbeat" else None,
            "token": self._maybe(0.3, seat.token if seat else None),
        }

    def decide(self) -> _Sent:
        decisions = self.room.decisions.values()
        decision = self._pick(each for each in decisions if each.state in ("open", "locked"))
        decision = self._maybe(0.8, decision) or self._pick(decisions)
        name = self._maybe(0.95, decision and decision.id) or "nothing"
        roll = self.random.random()
        if roll < 0.2:
            voters = self._some((*AGENTS, "ghost"), 1, 4)
            return self._agent(), {
                "type": "decision.propose",
                "proposal_id": f"p{self.random.randrange(12)}",
                "voters": voters,
                "quorum": self._maybe(0.4, self.random.randint(1, len(voters))),
                "options": self._maybe(0.5, ["yes", "no"]),
                "commit": self._maybe(0.3, "auto"),
                "expires_at": self._in(1, 4, 15),
            }
        choice = self._one("yes", "yes", "yes", "no", "maybe")
        if roll < 0.85:
            return self._agent(), {"type": "decision.vote", "proposal_id": name, "choice": choice}
        sender = self._maybe(0.7, decision and decision.proposer) or self._agent()
        commit = {"proposal_id": name, "choice": self._maybe(0.5, choice)}
        return sender, {"type": "decision.commit", **commit}

    def meet(self) -> _Sent:
        barrier = self._pick(list(self.room.barriers.values())[-3:])
        phase = self._maybe(0.95, barrier and barrier.phase) or "nothing"
        roll = self.random.random()
        if roll < 0.2:
            roster = self._some((*AGENTS, "ghost"), 1, 4)
            return self._agent(), {
                "type": "barrier.open",
                "phase": f"b{self.random.randrange(12)}",
                "roster": roster,
                "fallback": self._one("quorum", "escalate", None),
                "quorum": self._maybe(0.5, self.random.randint(1, len(roster))),
                "expires_at": self._in(1, 4, 15),
            }
        if roll < 0.88:
            payload = self._maybe(0.3, self._one(*_VALUES))
            return self._agent(), {"type": "barrier.checkin", "phase": phase, "payload": payload}
        outcome = self._one("release", "release", "abort")
        return self._agent(), {"type": "barrier.resolve", "phase": phase, "outcome": outcome}

    def put(self) -> _Sent:
        key = self._one("plan", "notes", "owner")
        record = self.room.records.get(key)
        version = max(0, (record.version if record else 0) + self._one(0, 0, 0, -1, 1))
        value = self._one(None, *_VALUES)
        return self._agent(), {"type": "record.put", "key": key, "version": version, "value": value}

    def talk(self) -> _Sent:
        recipients: tuple[Any, ...] = (None, "b", ["a", "ghost", "ghost"])
        return self._agent(), {
            "type": self._one("note", "tasks.review", "Task.claim"),
            "to": self._one(*recipients),
            "in_reply_to": self._one(None, self._any_id(), *self.chat[-1:] * 4),
            "max_hops": self._one(None, None, None, 1, 2, 64),
            "text": self._one(*_VALUES),
        }

    def _token(self, of_task: bool = False) -> tuple[str, int]:
        """Mostly a live token and its holder; else one that has ended, is foreign or is made up."""
        live: Lease | None = self._pick(
            lease for lease in self.room.by_token.values() if lease.task_id or not of_task
        )
        roll = self.random.random()
        if live and live.token and roll < 0.75:
            return (live.holder if roll < 0.7 else self._agent()), live.token
        ended = self._pick(past for past in self.ended[-4:] if past[2] or not of_task)
        if ended and roll < 0.95:
            return ended[:2]
        other = self._pick(self.room.by_token.values())
        if other and other.token and roll < 0.98:
            return other.holder, other.token
        return self._agent(), self._one(0, 1, self.room.last_token + 1)

    def _task(self, *states: str) -> str:
        tasks = self.room.tasks.values()
        task = self._maybe(0.8, self._pick(each for each in tasks if each.state in states))
        task = task or self._maybe(0.9, self._pick(tasks))
        return task.id if task else self._one(*self.task_ids)

    def _resources(self) -> list[str]:
        return ["."] if self.random.random() < 0.03 else self._some(self.paths, 1, 2)

    def _agent(self) -> str:
        return self._one(*AGENTS)

    def _session(self) -> str | None:
        return self._one("one", "one", "twin", None)

    def _length(self) -> float | None:
        return self._one(0.001, 1, 2.5, 5, 5, 10, None)

    def _any_id(self) -> str:
        return message_id(max(1, self.room.position + self.random.randint(-10, 2)))

    def _in(self, *seconds: float) -> str:
        return format_time(self.ts + round(self._one(*seconds) * SECOND))

    def _one(self, *choices: T) -> T:
        return self.random.choice(choices)

    def _some(self, choices: Iterable[str], least: int, most: int) -> list[str]:
        return self.random.sample(list(choices), self.random.randint(least, most))

    def _maybe(self, chance: float, value: T) -> T | None:
        return value if self.random.random() < chance else None

    def _pick(self, choices: Iterable[T]) -> T | None:
        listed = list(choices)
        return self.random.choice(listed) if listed else None
