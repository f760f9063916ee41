"""A hook's short stay in the room: catch up, post a message or two, read their verdicts, leave.

On the embedded log it runs with no event loop, which would cost more than the stay.
"""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

from roomlog.agents.composing import Fields, compose
from roomlog.bus.log import Log
from roomlog.bus.opening import opening
from roomlog.bus.urls import scheme_of, sqlite_path
from roomlog.coding import large_values
from roomlog.coding.agent_state import AgentState
from roomlog.coding.identity.agent import Agent
from roomlog.protocol.codec import decode, encode
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import Ref, RoomTick
from roomlog.protocol.names import check_room_name
from roomlog.protocol.packing import Sliceable
from roomlog.protocol.verdicts import Judged, Verdict

T = TypeVar("T")
_SAVE_AFTER = 64  # entries


class OneShotClient(AgentState):
    def __init__(self, agent: Agent, log: Log) -> None:
        super().__init__(agent)
        self.log = log
        self._verdict: Verdict | None = None

    def see(self, judged: Judged) -> None:
        self._verdict = judged.verdict
        super().see(judged)

    async def post(self, fields: Fields) -> Verdict:
        """Sent once: a hook that gets no answer fails, and the agent tries again."""
        body = encode(fields)
        decode(body, self.state.protocol)
        await self.read_to(self.log, await self.log.append(self.agent.name, body))
        assert self._verdict is not None
        return self._verdict

    async def settle(self) -> None:
        """Fire the deadlines that have passed since the last entry."""
        if self.state.is_overdue(self.now()):
            await self.post(compose(RoomTick))

    def is_worth_saving(self) -> bool:
        """Whether the next hook would have much to replay, or many spent keys to load."""
        spent = sum(use.until <= self.state.clock for use in self.state.keys.uses.values())
        return self.saved_at < 0 or self.position - self.saved_at + spent // 8 > _SAVE_AFTER

    def now(self) -> int:
        """An estimate of the room clock, which no grant depends on."""
        return self.state.clock + max(0, time.time_ns() // 1000 - self.state.ts)


def run_one_shot(
    agent: Agent, work: Callable[[OneShotClient], Awaitable[T]], *, keep: bool = True
) -> T:
    """Run `work` on the caught-up room. Unless `keep`, no room is made and no state is saved."""
    url, room = agent.worktree.url, check_room_name(agent.settings.room)
    scheme = scheme_of(url)
    if scheme == "memory":
        raise ValueError("a memory:// log ends with its process, so no other agent could see it")

    async def stay() -> T:
        if scheme == "sqlite":
            log: Log = _BlockingLog(sqlite_path(url), room, create=keep)
        else:
            from roomlog.bus.connect import open_log

            log = await open_log(url, room, create=keep)
        async with log:
            client = OneShotClient(agent, log)
            await client.open(log)
            if keep and not client.position:
                await client.post(opening())
            await large_values.load(log, large_values.of_leases(client.state))
            result = await work(client)
            if keep:
                if client.is_worth_saving():
                    client.save()
                client.write_lease_cache()
            return result

    if scheme != "sqlite":
        import asyncio

        return asyncio.run(stay())
    try:
        staying = stay()
        while staying.send(None) is None:  # a pause between the pieces of a snapshot
            pass
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("nothing waits on the embedded log")


class _BlockingLog(Log):
    """Its coroutines finish without ever suspending."""

    def __init__(self, path: str, room: str, *, create: bool) -> None:
        from roomlog.bus.sqlite.store import SqliteStore

        self.room = room
        self._store = SqliteStore(path, room, create=create)
        # A hook reads no page twice, and new memory costs more than the read.
        self._store.file.query("PRAGMA cache_size = 32")

    async def append(self, sender: str, body: bytes) -> int:
        return self._store.append(sender, body)

    async def last_position(self) -> int:
        return self._store.last_position()

    async def read(self, after: int, limit: int) -> list[Entry]:
        return self._store.read(after, limit)

    def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        raise TypeError("a hook never waits for entries")

    async def _load_spooled(self, *, base: bool) -> Sliceable | None:
        return self._store.load_spooled("base" if base else "newest")

    async def get_value(self, ref: Ref) -> bytes | None:
        from roomlog.bus.sqlite import value_table

        return value_table.get(self._store, ref)

    async def close(self) -> None:
        self._store.close()
