"""Seeded logs that reach deep states and break every convention on the way.

The seed picks the room's settings, which families of message take part and how often each kind of
abuse happens, so one log dwells on a long queue and the next on a full room with a wild clock.
"""

import json
from collections.abc import Iterator
from itertools import islice
from random import Random
from typing import Any

from roomlog.protocol.entry import Entry
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.simulator.hostile.messages import AGENTS, Fields, MessageGenerator
from roomlog.simulator.hostile.protocol2 import Protocol2Generator

START = 1_893_456_000 * SECOND  # 2030-01-01

GARBAGE = (
    b"",
    b"null",
    b"[]",
    b"{}",
    b'{"type":',
    b'{"type":7}',
    b'{"type":""}',
    b'{"type":"task.steal"}',
    b'{"type":"lease.","resources":7}',
    b'{"type":"room.tick"} trailing',
    b'\xef\xbb\xbf{"type":"room.tick"}',
    b'{"type":"note","text":"\xff"}',
    b'{"type":"note","text":"\\ud800"}',
    b'{"type":"note","n":NaN}',
    b'{"type":"note","n":1e999}',
    b'{"type":"note","from":"a"}',
    b'{"type":"room.tick","id":null}',
    b'{"raw":"e30="}',
    b'{"type":"room.tick","type":"task.claim"}',
    b'{"type":"task.claim","lease_seconds":0,"lease_seconds":2}',
    b'{"type":"task.claim","task_id":"t1","phase":"p1"}',
    b'{"type":"lease.acquire","resources":["../db"]}',
    b'{"type":"note","deep":' + b"[" * 63 + b"]" * 63 + b"}",
    b'{"type":"note","deep":' + b"[" * 64 + b"]" * 64 + b"}",
    b'{"type":"note","n":' + b"9" * 300 + b"}",
    b'{"type":"note","n":' + b"9" * 301 + b"}",
    b' \r\n{"type":\n"room.tick"}\t\n',
)
_ODD_VALUES: tuple[Any, ...] = (
    None,
    True,
    0,
    -1,
    1.5,
    1e300,
    2**53,
    "",
    "1",
    "é\u2028",
    [],
    [None],
    {},
    {"a": 1},
)
_ODD_SENDERS = ("", "a b", "-a", "é", "a\n", "x" * 65, "A", "stranger")
_ODD_NAMES = ("__proto__", "constructor", "10", "9", "\uff5e", "\U0001f600")
_LIMITS = ("tasks", "leases", "records", "decisions", "barriers")


def hostile_log(
    seed: int, length: int, *, protocol: int = 1, upgrade_at: int | None = None
) -> list[Entry]:
    """The same arguments give the same entries, and a longer log starts with the shorter one."""
    entries = hostile_entries(Random(seed), protocol=protocol, upgrade_at=upgrade_at)
    return list(islice(entries, length))


def hostile_entries(
    random: Random, *, protocol: int = 1, upgrade_at: int | None = None, mix_every: int = 0
) -> Iterator[Entry]:
    """An endless log, whose every choice comes from `random`.

    The room opens on `protocol`. The entry at position `upgrade_at` moves it from 1 to 2. With
    `mix_every`, the themes are drawn again after that many entries, and meet what the last left.
    """
    if protocol not in (1, 2):
        raise ValueError(f"protocol must be 1 or 2, not {protocol!r}")
    if upgrade_at is not None and (protocol != 1 or upgrade_at < 2):
        raise ValueError("upgrade_at needs protocol 1, and a position of 2 or more")
    return _Corruptor(random, protocol, upgrade_at).entries(mix_every)


class _Corruptor:
    def __init__(self, random: Random, protocol: int, upgrade_at: int | None) -> None:
        self.random = random
        self.protocol = protocol
        self.upgrade_at = upgrade_at
        # A log that stays on protocol 1 makes no draw for protocol 2, so a seed keeps its log.
        self.reaches_2 = protocol == 2 or upgrade_at is not None
        self.room = RoomState()
        self.generator = (Protocol2Generator if self.reaches_2 else MessageGenerator)(
            random, self.room
        )
        self.sent: list[tuple[str, bytes]] = []
        self._choose_abuse()
        # On a coarse clock, deadlines tie exactly.
        self.grain = random.choice((1, SECOND // 2, SECOND)) if self.reaches_2 else 1

    def entries(self, mix_every: int) -> Iterator[Entry]:
        sender, body = self._opening()
        while True:
            position = self.room.position + 1
            if upgrade := position == self.upgrade_at:
                sender, body = "a", self._spell({"type": "room.upgrade", "protocol": 2})
            entry = Entry(position, sender, self.generator.ts, body, upgrade)
            self.generator.learn(judge(self.room, entry))
            self.sent.append((sender, body))
            yield entry
            if mix_every and position % mix_every == 0:
                self._mix()
            step = self._time_step()
            if self.grain > 1:
                step = (step + self.random.randrange(self.grain)) // self.grain * self.grain
            self.generator.ts = max(0, self.generator.ts + step)
            sender, body = self._next()

    def _choose_abuse(self) -> None:
        self.abuse = self.random.choice((0.01, 0.03, 0.08))
        self.pace = self.random.choice((SECOND // 20, SECOND // 4, SECOND))
        self.restless = self.random.choice((0.0, 0.03, 0.1))

    def _mix(self) -> None:
        self._choose_abuse()
        self.generator.choose_themes()
        self.generator.task_ids.append(self.random.choice(_ODD_NAMES))
        self.generator.paths.append(self.random.choice(_ODD_NAMES))

    def _opening(self) -> tuple[str, bytes]:
        random = self.random
        self.generator.ts = START + random.randrange(SECOND)
        if self.protocol == 1 and random.random() < 0.1:
            return "a", random.choice(GARBAGE)
        fields: Fields = {
            "type": "room.open",
            "protocol": self.protocol,
            "room_id": f"{random.getrandbits(64):016x}",
            "heartbeat_seconds": random.choice((0.5, 1, 1, 5)),
            "remember_seconds": random.choice((4, 15, 15, 60, 86_400)),
        }
        if random.random() < 0.25:
            fields["limits"] = {name: random.randint(1, 5) for name in random.sample(_LIMITS, 3)}
        if self.protocol == 2 and random.random() < 0.3:
            fields["max_bytes"] = random.choice((300, 1500, 4000))
        return "a", self._spell(fields)

    def _time_step(self) -> int:
        random, deadline = self.random, self.room.next_deadline
        if random.random() < self.restless:
            return random.choice((-1, 1)) * random.choice((1, SECOND, 20 * SECOND, 200 * SECOND))
        if deadline is not None and random.random() < 0.04:
            return deadline - self.room.clock + random.choice((-1, 0, 0, 1))
        return random.choice((0, 0, self.pace, random.randrange(self.pace)))

    def _next(self) -> tuple[str, bytes]:
        random = self.random
        if random.random() < self.abuse:
            return random.choice(AGENTS), random.choice(GARBAGE)
        if random.random() < 2 * self.abuse:
            return self._repeat()
        sender, fields = self.generator.write()
        if random.random() < 0.25:
            fields["idempotency_key"] = f"k{random.randrange(self.room.position + 1)}"
        if random.random() < self.abuse:
            fields.update(self.generator.stray_envelope())
        if random.random() < self.abuse:
            sender = random.choice(AGENTS if random.random() < 0.8 else _ODD_SENDERS)
        if random.random() < self.abuse:
            fields[random.choice([*fields, "extra"])] = random.choice(_ODD_VALUES)
        body = self._spell(fields)
        # A cut could turn an upgrade's 2.0 into 20, which stops every reader.
        if random.random() < self.abuse / 2 and b"room.upgrade" not in body:
            cut = random.randrange(len(body))
            body = body[:cut] + random.choice((b"", body[cut + 1 :], b"\0" + body[cut:]))
        return sender, body

    def _repeat(self) -> tuple[str, bytes]:
        """A retry of unknown outcome: soon or long after, in the same bytes or in other words."""
        random = self.random
        sender, body = random.choice(self.sent[-random.choice((1, 5, 50)) :])
        if b"idempotency_key" in body and random.random() < 0.5:
            try:
                fields = json.loads(body)
            except ValueError:
                return sender, body
            if random.random() < 0.3:
                fields["max_hops"] = 7
            if self.reaches_2 and random.random() < 0.5:
                fields["meta"] = random.choice((None, 1, "x"))
            body = self._spell(fields, oddly=True)
        return sender, body

    def _spell(self, fields: Fields, oddly: bool = False) -> bytes:
        if not oddly and self.random.random() > 0.1:
            return json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
        items = [(key, _as_float(value)) for key, value in {"phase": None, **fields}.items()]
        self.random.shuffle(items)
        return json.dumps(dict(items), indent=self.random.choice((None, 1))).encode()


def _as_float(value: Any) -> Any:
    return float(value) if type(value) is int else value
