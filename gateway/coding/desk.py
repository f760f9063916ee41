"""The server's place in the room for one agent: it follows the log and keeps the leases alive.

The leases are not given to the harness's keeper, which times them for one process and gives them
back when that process stalls. These belong to the agent's hooks as well, and nothing here acts on
them: each edit is checked against the log.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from roomlog.agents.joining import join_log
from roomlog.agents.keeper import RENEW_AFTER
from roomlog.agents.link import FAREWELL_SECONDS
from roomlog.agents.room import Room
from roomlog.bus.connect import open_log
from roomlog.bus.errors import RoomlogError
from roomlog.bus.reader import Listener
from roomlog.bus.snapshots import interval
from roomlog.gateway.coding import holdings
from roomlog.gateway.coding.agent import Agent
from roomlog.gateway.coding.holdings import Fields
from roomlog.gateway.coding.news import headlines
from roomlog.gateway.coding.trail import Trail
from roomlog.protocol.entry import message_id
from roomlog.protocol.model import Lease
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Event, Judged, Verdict

_TIMEOUT_SECONDS = 15.0
_SAVE_EVERY = 128
_MOST_HEADLINES = 30


class Desk(Listener):
    def __init__(self, room: Room, agent: Agent) -> None:
        self.room = room
        self.link = room._link
        self.agent = agent
        self.name = agent.name
        self.trail = Trail(agent)
        self.headlines: list[str] = []
        self.calls = 0  # under way: an agent that waits in one is not idle
        self._receipt_due = True

    @property
    def state(self) -> RoomState:
        return self.link.state

    def now(self) -> int:
        return self.link.reader.now()

    async def ask(self, fields: Fields) -> Verdict:
        return await self.link.outbox.ask(fields, self.link.timeout)

    async def settle(self) -> None:
        """Catch up, and fire what is overdue: this process may just have woken."""
        await self.link.reader.catch_up()
        if (due := self.state.next_deadline) is not None and due <= self.now():
            await self.ask({"type": "room.tick"})

    async def wait(self, done: Callable[[], object], seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.link.watcher.until(done)
        return bool(done())

    async def give_up(self, leases: list[Lease]) -> None:
        await asyncio.gather(*(self.ask(holdings.release(lease)) for lease in leases))

    async def _follow(self) -> None:
        reader, trail = self.link.reader, self.trail
        await trail.open(reader.log)
        while trail.position != self.state.position:
            await reader.reach(trail.position)
            await trail.read_to(reader.log, self.state.position)
        trail.state = self.state
        reader.listen(self)
        self.on_batch()

    def on_entry(self, judged: Judged) -> None:
        self.trail.see(judged)
        self.headlines += headlines(self.trail, judged, self.now())
        del self.headlines[:-_MOST_HEADLINES]
        self._receipt_due = self._receipt_due or _concerns(judged, self.name)

    def on_batch(self) -> None:
        trail = self.trail
        with suppress(OSError):  # both only spare a hook some work
            behind = trail.position - trail.saved_at
            if trail.saved_at < 0 or behind > interval(self.state, _SAVE_EVERY):
                trail.save()
            if self._receipt_due:
                self._receipt_due = False
                trail.leave_receipt()

    def on_skip(self) -> None:
        trail, before = self.trail, holdings.held_by(self.trail.state, self.name)
        trail.state, trail.last = self.state, self.link.reader.last
        trail.skip()
        for lease in before:
            if lease.request not in self.state.leases:
                trail.lose(_event_of(lease), "it ended while this agent was away")

    async def _keep(self) -> None:
        settings, loop = self.agent.settings, self.link.loop
        renewed_at = -float("inf")
        while True:
            mine = [lease for lease in self.state.leases.values() if lease.holder == self.name]
            held = holdings.held_by(self.state, self.name)
            lengths = [settings.lease_seconds, *(lease.length / SECOND for lease in held)]
            period = min(lengths) * RENEW_AFTER
            if held and not self.calls and self.agent.idle_seconds() >= settings.idle_seconds:
                for lease in held:
                    self.link.outbox.tell(holdings.release(lease), period, self._idled(lease))
            elif mine and loop.time() >= renewed_at + period:
                renewed_at = loop.time()
                # Not awaited, so that one that hangs holds up none after it.
                if held:
                    self.link.outbox.tell(holdings.renewal(held), min(lengths))
                for place in (lease for lease in mine if lease.wait_until is not None):
                    renewal = {"type": "lease.renew", "in_reply_to": message_id(place.request)}
                    self.link.outbox.tell(renewal, min(lengths))
            await asyncio.sleep(min(period / 4, 1))

    def _idled(self, lease: Lease) -> Callable[[Verdict, float], None]:
        def record(verdict: Verdict, sent_at: float) -> None:
            if verdict.ok:
                why = f"you were idle for {self.agent.settings.idle_seconds:g} s"
                self.trail.lose(_event_of(lease), why)

        return record


def _event_of(lease: Lease) -> Event:
    return Event("lease.released", lease.task_id, resources=lease.resources)


def _concerns(judged: Judged, name: str) -> bool:
    return judged.entry.sender == name or any(e.holder == name for e in judged.verdict.events)


@asynccontextmanager
async def open_desk(agent: Agent) -> AsyncIterator[Desk]:
    """Leaving releases all that the agent holds."""
    async with (
        await open_log(agent.worktree.url, agent.settings.room) as log,
        join_log(log, agent.name, timeout_seconds=_TIMEOUT_SECONDS) as room,
    ):
        desk = Desk(room, agent)
        await desk._follow()
        with agent.serving():
            desk.link.background.spawn(desk._keep())
            try:
                yield desk
            finally:
                with suppress(TimeoutError, RoomlogError):  # then they lapse
                    async with asyncio.timeout(FAREWELL_SECONDS):
                        leases = desk.state.leases.values()
                        await desk.give_up([x for x in leases if x.holder == agent.name])
