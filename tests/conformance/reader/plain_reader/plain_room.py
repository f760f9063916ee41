"""Sections 3 to 5 and 11 of the spec."""

import re
import sys
from contextlib import suppress
from types import SimpleNamespace

from plain_agreement import Agreement
from plain_encoding import NAME, TYPES, UnknownType, decode, micros, need, once, parse_object, same
from plain_leases import Leases, Refusal, refuse_if
from plain_tasks import Tasks
from plain_waits import Waits

# J1: the order of kinds of deadline.
KINDS = ("request", "expiry", "backoff", "decision", "barrier", "wait", "way")
NEW_WORK = ("task.announce", "task.signal", "decision.propose", "barrier.open")
FINISHING = {"lease.renew", "lease.release", "task.wait", "task.complete", "task.fail"}
FINISHING |= {"coordinator.heartbeat", "coordinator.resign"}
IN_HAND = [
    "task.step",
    "task.update",
    "task.wait",
    "task.complete",
    "task.retry",
    "lease.acquire",
    "barrier.checkin",
]


class Room(Leases, Tasks, Waits, Agreement):
    def __init__(self):
        self.position = self.ts = self.now = self.last_token = self.epoch = self.dropped = 0
        self.vacant_since, self.protocol, self.floor, self.bounds, self.space = None, 1, 0, {}, {}
        self.requests, self.tasks, self.records, self.decisions, self.barriers = {}, {}, {}, {}, {}
        self.members, self.keys, self.hops, self.deadlines, self.forgetting = {}, {}, {}, {}, {}
        self.configure({})

    def configure(self, message):
        self.n = micros(message.get("heartbeat_seconds", 5))
        self.remember = micros(message.get("remember_seconds", 86_400))
        self.limits = {"tasks": 1_000_000} | message.get("limits", {})
        self.max_bytes = message.get("max_bytes", 2**30)

    def event(self, kind, **fields):
        self.events.append({"type": kind, **fields})

    def at(self, deadline, key, action):
        self.deadlines[key] = (deadline, self.position, KINDS.index(key[0]), action)

    def forget_later(self, key, action):
        self.forgetting[key] = (self.now + self.remember, self.position, 0, action)

    def expiry(self, message, field="expires_at"):
        return self.now + message[field] - self.ts

    def count(self, key):
        if self.protocol > 1:
            self.space[key] = self.space.get(key, 0) + self.size

    def is_over(self, times):
        return self.protocol > 1 and sum(self.space.values()) + self.size > times * self.max_bytes

    def is_live(self, member):
        return self.now < member.heard + 3 * self.n and not member.left

    def remaining(self, deadline):
        return {"remaining_seconds": -((self.now - deadline) // 10**6)}

    def need_room(self, kind, table):
        refuse_if(len(table) >= self.limits.get(kind, 100_000), "limit_exceeded")

    def strangers(self, names):
        return {"unknown_agents": [name for name in once(names) if name not in self.members]}

    def judge(self, sender, ts, body, marked):
        before, first, self.size = self.protocol, {}, len(body)
        if marked or not self.position:
            with suppress(ValueError):
                first = parse_object(body)
        kind, version = first.get("type"), first.get("protocol")
        if marked:
            if (kind, version) != ("room.upgrade", 2):
                sys.exit("a marked entry that is no upgrade to 2")
            if before == 1:
                self.protocol, self.floor = 2, self.position
        elif kind == "room.open" and type(version) is float:
            if version not in (1, 2):
                sys.exit(f"protocol {version}")
            self.protocol = int(version)
        self.marked = marked and before == 1
        verdict = self.judge_entry(sender, ts, body)
        if self.protocol != before and (not verdict["ok"] or "duplicate" in verdict):
            sys.exit("the entry that starts protocol 2 was not applied")
        return verdict

    def judge_entry(self, sender, ts, body):
        self.now += max(0, ts - self.ts)
        self.position, self.sender, self.ts, self.events = self.position + 1, sender, ts, []
        for table in self.deadlines, self.forgetting:
            while due := [key for key in table if table[key][0] <= self.now]:
                # Remaining ties go the other way from ours, since the spec says that none shows.
                table.pop(min(reversed(due), key=lambda key: table[key][:3]))[3]()
        self.members = {
            name: each
            for name, each in self.members.items()
            if self.now < each.heard + self.remember
        }
        self.serve_queues()
        verdict = {"id": f"msg_{self.position:x}"} | self.judge_body(body)
        self.serve_queues()
        return verdict | {"events": self.events}

    def judge_body(self, body):
        try:
            need(re.fullmatch(NAME, self.sender))
            fields, message = decode(body, self.protocol)
        except ValueError:
            return {"ok": False, "code": "malformed"}
        except UnknownType:
            return {"ok": False, "code": "unknown_type"}
        counted = message["type"] not in TYPES or message["type"] == "task.announce"
        try:
            verdict = self.judge_message(fields, message, counted)
        except Refusal as refusal:
            verdict = refusal.fields
        if counted:
            spent = "duplicate" in verdict and self.protocol == 1
            self.hops[self.position] = 0 if spent else verdict.get("hops", 0)
            if len(self.hops) > 10_000:
                self.dropped = next(iter(self.hops))
                del self.hops[self.dropped]
        return verdict

    def judge_message(self, fields, message, counted):
        key = self.sender, message.get("idempotency_key")
        kept = self.keys.get(key)
        kept = kept if kept and self.now < kept.until else None
        if self.protocol > 1 and not (kept and "meta" in kept.fields):
            fields.pop("meta", None)
        if kept:
            refuse_if(not same(fields, kept.fields), "idempotency_conflict")
            return kept.verdict | {"duplicate": True}
        refuse_if("expires_at" in message and self.ts >= message["expires_at"], "expired")
        newcomer = SimpleNamespace(capabilities=[], names=[], candidate=False)
        member = self.members.setdefault(self.sender, newcomer)
        member.heard, member.left = self.now, False
        if "token" in message and not self.lease_of(message["token"], self.sender):
            raise Refusal("stale_token", kept=self.keep_late(message))
        if "epoch" in message:
            self.fence_epoch(message)
        if message["type"] in NEW_WORK or message.keys() & {"value", "value_ref"}:
            refuse_if(self.is_over(1), "limit_exceeded")
        refuse_if(message["type"] in IN_HAND and self.is_over(2), "limit_exceeded")
        shows_task = message["type"] in ("task.claim", "task.ack")
        if key[1] and self.protocol > 1:
            own = [each for name, each in self.keys.items() if name[0] == self.sender]
            weight = sum(each.weight for each in own if self.now < each.until)
            allowance = max(self.max_bytes, 2**26) * (1 if shows_task else 2)
            succeeded = message["type"] == "task.step" and message["status"] == "succeeded"
            if weight >= allowance:
                refuse_if(not succeeded and message["type"] not in FINISHING, "limit_exceeded")
                key = (self.sender, None)
        verdict = {"id": f"msg_{self.position:x}", "ok": True, "code": "applied"}
        if counted:
            verdict["hops"] = self.hops_of(message)
        if message["type"] in TYPES:
            verdict |= getattr(self, message["type"].replace(".", "_"))(message) or {}
        else:
            verdict |= self.strangers(message.get("to", ()))
        if key[1]:
            until = self.now + self.remember
            if "expires_at" in message:
                until = min(until, self.expiry(message) + 60 * 10**6)
            self.keys[key] = SimpleNamespace(until=until, fields=fields, verdict=verdict)
            lists = ("lost", "missing", "resources", "unknown_agents")
            weight = 256 * (1 + sum(len(verdict.get(name) or ()) for name in lists))
            weight += len("".join([verdict.get("note") or "", *(verdict.get("resources") or ())]))
            weight += self.space.get(("task", verdict["task_id"]), 0) if shows_task else 0
            self.keys[key].weight = weight if self.protocol > 1 else 0
        return verdict

    def fence_epoch(self, message):
        heartbeat = message["type"] == "coordinator.heartbeat"
        if heartbeat and message["epoch"] == self.epoch + 1:
            return
        current = (self.coordinator(), self.epoch) == (self.sender, message["epoch"])
        if current and heartbeat and "session" in message:
            current = message["session"] == self.seat().session
        refuse_if(not current, "stale_epoch", epoch=self.epoch, holder=self.coordinator())

    def hops_of(self, message):
        parent = message.get("in_reply_to")
        if parent in self.hops:
            refuse_if(self.hops[parent] == 0, "hops_exhausted")
            return min(self.hops[parent] - 1, message.get("max_hops", 64))
        if parent and not self.dropped < parent < self.position:
            return 0
        return message.get("max_hops", 8)

    def room_open(self, message):
        refuse_if(self.position != 1, "already_exists")
        self.configure(message)

    def room_upgrade(self, message):
        if message["protocol"] > 2:
            sys.exit(f"protocol {message['protocol']}")
        refuse_if(not self.marked, "already_exists")

    def room_tick(self, message):
        pass

    def member_join(self, message):
        member = self.members[self.sender]
        member.capabilities = message.get("capabilities", member.capabilities)
        member.names = message.get("names", member.names)
        member.candidate = message.get("candidate", member.candidate)
        if member.candidate and self.vacant_since is None:
            self.vacant_since = self.now

    member_heartbeat = member_join

    def member_leave(self, message):
        member = self.members[self.sender]
        member.candidate, member.left = False, True
