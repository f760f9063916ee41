"""An agent that knows only the contract and the verdicts, and imports nothing of roomlog.

With no flaw it behaves well. `python plain_agent.py FLAW` is rude in that one way.
"""

import asyncio
import json
import os
import sys
from contextlib import suppress
from itertools import count
from math import inf

LEASE_SECONDS = 30
REQUESTS = ("task.claim", "lease.acquire", "coordinator.heartbeat")


class Lost(Exception):
    pass


class Agent:
    def __init__(self, name, write, flaw=None):
        self.name, self.write, self.flaw = name, write, flaw
        self.now = asyncio.get_running_loop().time
        self.keys = (f"{os.getpid()}-{number}" for number in count())
        self.last_id = "msg_0"
        self.pending = {}
        self.verdicts = []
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
        self.verdicts.append(verdict)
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

    async def do_task(self, grant, token):
        for step in grant.get("required_steps", ()):
            if grant.get("steps", {}).get(step, {}).get("status") == "succeeded":
                if self.flaw == "repeats-steps":
                    self.say("work", step=step)
                continue
            if self.flaw != "logs-late":
                await self.post("task.step", token=token, step=step, status="started")
            if self.flaw != "shirks":
                await self.toil(grant["payload"]["seconds"], step=step)
            await self.post("task.step", token=token, step=step, status="succeeded")
        await self.post("task.complete", token=token)

    async def worker(self):
        read = 0
        while True:
            fresh, read = self.events(read), len(self.verdicts)
            if any(event["type"] == "task.open" for event in fresh):
                await self.hold("task.claim", self.do_task, lease_seconds=LEASE_SECONDS)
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
