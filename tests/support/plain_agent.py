"""An agent that knows only the contract and the verdicts, and imports nothing of roomlog.

With no flaw it behaves well. `python plain_agent.py FLAW` is rude in that one way, but for
`counts-hops`, which is not rude.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from itertools import count
from math import inf
from secrets import token_hex

LEASE_SECONDS = 30
REQUESTS = ("task.claim", "lease.acquire", "coordinator.heartbeat")


class Lost(Exception):
    pass


class Agent:
    def __init__(self, name, write, flaw=None):
        self.name, self.write, self.flaw = name, write, flaw
        self.now = asyncio.get_running_loop().time
        prefix = "key" if flaw == "counts-from-one" else token_hex(4)
        self.keys = (f"{prefix}-{number}" for number in count())
        self.last_id = "msg_0"
        self.pending = {}
        self.entries = []
        self.verdicts = []
        self.clock_offset = -inf  # from its own clock to the log's
        self.ticks = []
        self.epoch = 0
        self.request = None
        self.valid_until = -inf

    def say(self, op, **fields):
        self.write(json.dumps({"op": op, **fields}).encode() + b"\n")

    def post(self, type, **fields):
        message = {"type": type, "idempotency_key": next(self.keys), **fields}
        answer = asyncio.get_running_loop().create_future()
        self.pending[message["idempotency_key"]] = message, answer
        self.say("post", message=message)
        return answer

    async def listen(self, lines):
        while (line := json.loads(await lines.readline() or '{"op":"stop"}'))["op"] != "stop":
            if line["op"] == "entry":
                self.read(line["entry"], line["verdict"])
            elif line["op"] == "disconnected":
                self.say("follow", after="msg_0" if self.flaw == "rereads" else self.last_id)
                for key, (message, answer) in list(self.pending.items()):
                    if self.flaw == "rekeys":
                        message = {**message, "idempotency_key": key + "-again"}
                        self.pending[key + "-again"] = message, answer
                    if self.flaw != "never-resends":
                        self.say("post", message=message)

    def read(self, entry, verdict):
        self.last_id = entry["id"]
        self.entries.append(entry)
        self.verdicts.append(verdict)
        stamp = datetime.fromisoformat(entry["ts"]).timestamp()
        self.clock_offset = max(self.clock_offset, stamp - self.now())
        if entry["type"] == "coordinator.directive":
            applied = verdict["ok"] or self.flaw == "obeys-zombies"
            if applied and (not verdict.get("duplicate") or self.flaw == "obeys-echoes"):
                self.say("obey", id=entry["id"])
        if entry["from"] == self.name and entry.get("idempotency_key") in self.pending:
            answer = self.pending.pop(entry["idempotency_key"])[1]
            if verdict["ok"] and entry["type"] in REQUESTS:
                self.request = verdict["id"]
            if not answer.done():
                answer.set_result(verdict)
        elif verdict.get("duplicate") and entry.get("step") and self.flaw == "redoes":
            self.flaw = None
            self.post("task.step", token=entry["token"], step=entry["step"], status="started")
        for event in verdict.get("events", ()):
            self.epoch = event.get("epoch", self.epoch)
            if event["type"] == "lease.granted" and self.flaw != "never-ticks":
                self.ticks.append(self.now() + event["lease_seconds"] + 0.1)

    def events(self, since=0):
        return [event for verdict in self.verdicts[since:] for event in verdict.get("events", ())]

    async def read_all(self):
        """Yield each entry with its verdict, from the start of the log."""
        for index in count():
            while index == len(self.entries):
                await asyncio.sleep(0.02)
            yield self.entries[index], self.verdicts[index]

    async def event(self, *types, **about):
        """The first event of one of `types` that has the fields in `about`."""
        async for _, verdict in self.read_all():
            for event in verdict.get("events", ()):
                if event["type"] in types and about.items() <= event.items():
                    return event

    def applied(self, type, **about):
        """The entries of `type` so far that were applied, and whose verdicts have `about`."""
        return [
            entry
            for entry, verdict in zip(self.entries, self.verdicts, strict=True)
            if entry["type"] == type and verdict["ok"] and about.items() <= verdict.items()
        ]

    def log_time(self, plus=0):
        return datetime.fromtimestamp(self.now() + self.clock_offset + plus, UTC)

    async def tick(self):
        while True:
            await asyncio.sleep(0.1)
            if any(due <= self.now() for due in self.ticks):
                self.ticks = [due for due in self.ticks if due > self.now()]
                self.post("room.tick")

    async def hold(self, type, use, **fields):
        """Ask for a lease, and run `use(verdict of the grant, token)` for as long as it is held."""
        sent = self.now()
        verdict = await self.post(type, **fields)
        if not verdict["ok"]:
            twins = [event for event in self.events() if event.get("holder") == self.name]
            if self.flaw == "ignores-refusal" or (twins and self.flaw == "trusts-its-name"):
                self.say("work", step="first")
            return
        if self.flaw == "does-not-wait" and "token" not in verdict:
            self.say("work")
        while not (ours := [e for e in self.events() if e.get("request") == self.request]):
            await asyncio.sleep(0.02)
        grant = ours[0]
        if grant["type"] != "lease.granted":
            return
        verdict = next(each for each in self.verdicts if grant in each.get("events", ()))
        length = grant["lease_seconds"]
        self.valid_until = (self.now() if self.flaw == "trusts-late" else sent) + 0.9 * length
        if self.valid_until - self.now() < length / 2:
            await self.renew(grant)
        renewing = asyncio.ensure_future(self.keep(grant))
        try:
            with suppress(Lost):
                self.check()
                await use(verdict, grant["token"])
        finally:
            renewing.cancel()

    async def renew(self, grant):
        sent = self.now()
        if not (await self.post("lease.renew", tokens=[grant["token"]])).get("lost"):
            since = self.now() if self.flaw == "times-from-reply" else sent
            self.valid_until = since + 0.9 * grant["lease_seconds"]

    async def keep(self, grant):
        while self.flaw != "never-renews":
            await asyncio.sleep(grant["lease_seconds"] / 3)
            await self.renew(grant)

    def check(self):
        ended = sum(event.get("request") == self.request for event in self.events()) > 1
        if (ended and self.flaw != "clings") or (
            self.now() >= self.valid_until and self.flaw != "has-no-timer"
        ):
            raise Lost

    async def toil(self, seconds, **what):
        end = self.now() + seconds
        while self.now() < end:
            self.check()
            self.say("work", **what)
            await asyncio.sleep(0.05)

    def step_key(self, grant, step):
        parts = [self.entries[0]["room_id"], grant["task_id"], step]
        text = json.dumps(parts, separators=(",", ":"), ensure_ascii=self.flaw == "escapes-keys")
        return None if self.flaw == "has-no-keys" else sha256(text.encode()).hexdigest()[:32]

    async def do_step(self, grant, token, step):
        if grant.get("steps", {}).get(step, {}).get("status") == "succeeded":
            if self.flaw == "repeats-steps":
                self.say("work", step=step)
            return
        if self.flaw != "logs-late":
            await self.post("task.step", token=token, step=step, status="started")
        if self.flaw != "shirks":
            await self.toil(grant["payload"]["seconds"], step=step, key=self.step_key(grant, step))
        await self.post("task.step", token=token, step=step, status="succeeded")

    async def do_task(self, grant, token):
        for step in grant.get("required_steps", ()):
            await self.do_step(grant, token, step)
        await self.post("task.complete", token=token)

    async def do_flow(self, grant, token):
        job, payload = grant["task_id"], grant["payload"]
        steps = grant.get("steps", {})
        logged = {k: v.get("result") for k, v in steps.items() if v["status"] == "succeeded"}

        async def log(step, result=None):
            if step not in logged:
                await self.post(
                    "task.step", token=token, step=step, status="succeeded", result=result
                )
            return logged.setdefault(step, result)

        async def wait(**what):
            if self.flaw == "never-lets-go":
                await asyncio.sleep(3600)
            await self.post("task.wait", token=token, **what)
            if self.flaw != "goes-on":
                raise Lost

        await self.do_step(grant, token, "first")
        sleep = "sleep:nap" if self.flaw == "misnames" else "sleep:1:nap"
        if sleep not in logged:
            woken = f"timer:{sleep}" in logged and self.flaw == "trusts-waking"
            unit = 60 if self.flaw == "sleeps-minutes" else 1
            fresh = self.log_time(unit * payload["sleep_seconds"]).isoformat()
            if self.flaw == "logs-a-number":
                await log(f"timer:{sleep}", self.log_time().timestamp())
                raise Lost
            end = await log(f"timer:{sleep}", fresh)
            if self.flaw == "sleeps-afresh":
                end = fresh
            if datetime.fromisoformat(end) > self.log_time() and not woken:
                await wait(until=fresh if self.flaw == "oversleeps" else end)
            await log(sleep)

        step = "signal:2:go" if self.flaw == "receives-again" else "signal:1:go"
        if step not in logged:
            verdict = await self.post("task.receive", token=token, signal="go", step=step)
            if not verdict["ok"]:
                await wait(signals=["go"])
            logged[step] = verdict["steps"][step].get("result")

        escapes = {} if self.flaw == "joins-ids" else str.maketrans({"%": "%25", "/": "%2F"})
        children = [f"{job}/{key.translate(escapes)}" for key in payload["keys"]]
        woken = self.applied("task.announce", task_id=children[-1]) and self.flaw == "trusts-waking"
        for child in children:
            if not self.applied("task.announce", task_id=child) or self.flaw == "spawns-again":
                fields = {"parent": job, "name": "part", "payload": logged[step], "ack": "auto"}
                await self.post("task.announce", token=token, task_id=child, **fields)
        ends = [self.applied("task.complete", task_id=child) for child in children]
        if not all(ends) and not woken:
            await wait(tasks=children)
        if self.flaw != "logs-no-end":
            await log(f"done:task:1:{children[0]}")
        await self.do_step(grant, token, "second")
        if self.flaw == "gathers-as-they-end":
            ends.sort(key=lambda end: self.entries.index(end[0]))
        parts = [end[0].get("result") for end in ends if end]
        await self.post(
            "task.complete", token=token, result={"signal": logged[step], "parts": parts}
        )

    async def workflow(self):
        await self.worker(self.do_flow, names=["flow"])

    async def worker(self, handler=None, **offer):
        read = 0
        while True:
            fresh, read = self.events(read), len(self.verdicts)
            if any(event["type"] == "task.open" for event in fresh):
                await self.hold(
                    "task.claim", handler or self.do_task, lease_seconds=LEASE_SECONDS, **offer
                )
            await asyncio.sleep(0.02)

    async def holder(self):
        wanted = {"resources": ["conduct"], "wait_seconds": 600, "lease_seconds": 600}
        while True:
            await self.hold("lease.acquire", lambda *_: self.toil(inf), **wanted)

    async def leader(self):
        await self.post("member.join", candidate=True)
        while True:
            await self.hold(
                "coordinator.heartbeat", lambda *_: self.toil(inf), epoch=self.epoch + 1
            )
            await asyncio.sleep(0.2)

    async def voter(self):
        votes, locks = {}, {}
        async for entry, verdict in self.read_all():
            fresh = verdict["ok"] and not verdict.get("duplicate")
            if entry["type"] == "decision.propose" and fresh and self.name in entry["voters"]:
                name = entry["proposal_id"]
                votes[name] = entry["options"][-1 if self.flaw == "votes-last" else 0]
                self.post("decision.vote", proposal_id=name, choice=votes[name])
            misread = {"obeys-zombies": not verdict["ok"], "obeys-echoes": verdict.get("duplicate")}
            if entry["type"] == "decision.commit" and misread.get(self.flaw):
                self.say("act", proposal_id=entry["proposal_id"], choice=verdict["choice"])
            final = {"acts-on-lock": ["locked"], "trusts-lock": ["committed", "failed"]}
            for event in verdict.get("events", ()):
                if (name := event.get("proposal_id")) in votes:
                    choice = locks.setdefault(name, event.get("choice"))
                    if event["type"].partition(".")[2] in final.get(self.flaw, ["committed"]):
                        choice = votes[name] if self.flaw == "follows-its-vote" else choice
                        self.say("act", proposal_id=name, choice=choice)

    async def proposer(self):
        plan = {"proposal_id": "plan"}
        await anext(self.read_all())  # to learn the log's time
        ballot = {"question": "Go ahead?", "voters": ["ann", "bob", "cy"], "options": ["yes", "no"]}
        ballot["commit"] = "auto" if self.flaw == "skips-the-lock" else "proposer"
        expiry = self.log_time(600).isoformat()
        verdict = await self.post("decision.propose", **plan, **ballot, expires_at=expiry)
        if "choice" in verdict and self.flaw == "trusts-a-choice":
            return self.say("act", **plan, choice=verdict["choice"])
        lock = await self.event("decision.locked", "decision.failed", **plan)
        committing = self.post("decision.commit", **plan)
        if self.flaw == "does-not-wait":
            return self.say("act", **plan, choice=lock["choice"])
        if (await committing)["state"] == "committed" or self.flaw == "ignores-refusal":
            self.say("act", **plan, choice=lock["choice"])

    async def member(self):
        ready = {"phase": "ready"}
        verdict = await self.post("barrier.checkin", **ready)
        if verdict["code"] == "unknown_barrier" and self.flaw != "checks-in-once":
            while not self.applied("barrier.open"):
                await asyncio.sleep(0.02)
            verdict = await self.post("barrier.checkin", **ready)
        if not verdict["ok"] and self.flaw != "ignores-refusal":
            return
        ends = ["barrier.released", "barrier.aborted"]
        if self.flaw == "passes-at-deadline":
            ends.append("barrier.escalated")
        if self.flaw != "does-not-wait":
            end = await self.event(*ends, **ready)
            if end["type"] == "barrier.aborted" and self.flaw != "passes-any-end":
                return
        for _ in range(2 if self.flaw == "passes-twice" else 1):
            self.say("pass", **ready)

    async def replier(self):
        first = None
        async for entry, verdict in self.read_all():
            applied = verdict["ok"] or self.flaw == "obeys-zombies"
            fresh = not verdict.get("duplicate") or self.flaw == "obeys-echoes"
            if entry["type"] == "ping" and entry.get("to") == self.name and applied and fresh:
                if self.flaw == "counts-hops" and not verdict["hops"]:
                    continue
                first = first or entry["id"]
                cause = {"starts-afresh": None, "cites-the-first": first}.get(
                    self.flaw, entry["id"]
                )
                verdict = await self.post("ping", to=entry["from"], in_reply_to=cause)
                if not verdict["ok"] and self.flaw == "insists":
                    self.post("ping", to=entry["from"])

    async def act(self, role, lines):
        self.say("follow", after=self.last_id)
        async with asyncio.TaskGroup() as group:
            jobs = [group.create_task(getattr(self, role)()), group.create_task(self.tick())]
            await self.listen(lines)
            for job in jobs:
                job.cancel()
        if self.request and self.flaw not in ("walks-off", "vanishes"):
            self.post("lease.release", in_reply_to=self.request)
        if self.flaw != "vanishes":
            self.post("member.leave")


async def main():
    lines = asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    agent = Agent(os.environ["ROOMLOG_AGENT"], lambda line: os.write(1, line), *sys.argv[1:])
    await agent.act(os.environ["ROOMLOG_ROLE"], lines)


if __name__ == "__main__":
    asyncio.run(main())
