"""The reference agent: the real harness, over the kit's JSON lines or through its gateway.

roomlog conformance --agent 'python -m roomlog.simulator.conduct_agent'
"""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

import msgspec

from roomlog.agents import (
    BarrierAborted,
    DecisionFailed,
    LeaseLost,
    Message,
    Refused,
    Room,
    Task,
    join,
)
from roomlog.agents.joining import join_log
from roomlog.bus.errors import OutcomeUnknown
from roomlog.bus.log import Log
from roomlog.bus.memory import wall_clock
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.export_format import from_line

_SLICE_SECONDS = 0.05
_APPEND_SECONDS = 1.0
_Say = Callable[..., None]  # takes a line's `op` and its fields


class _FromKit(msgspec.Struct):
    op: str
    entry: msgspec.Raw = msgspec.Raw()


class LinesLog(Log):
    """The kit as a log. The harness works out each verdict itself, so the kit's go unread."""

    room = "conduct"

    def __init__(self, say: _Say) -> None:
        self._say = say
        self._entries: list[Entry] = []
        self._caught_up = asyncio.Event()
        self._grown = asyncio.Event()

    async def listen(self, lines: asyncio.StreamReader) -> None:
        """Returns when the agent should stop; call it again to go on reading meanwhile."""
        while text := await lines.readline():
            line = msgspec.json.decode(text, type=_FromKit)
            if line.op == "entry":
                self._entries.append(from_line(bytes(line.entry)))
                self._grown.set()
            elif line.op == "caught_up":
                self._caught_up.set()
            elif line.op == "disconnected":
                self.resume()
            elif line.op == "stop":
                return

    def resume(self) -> None:
        self._say("follow", after=message_id(len(self._entries)))

    async def send(self, sender: str, body: bytes) -> None:
        self._say("post", message=msgspec.Raw(body))

    async def append(self, sender: str, body: bytes) -> int:
        position = len(self._entries)
        await self.send(sender, body)
        with suppress(TimeoutError):
            async with asyncio.timeout(_APPEND_SECONDS):
                while (entry := await self._after(position)).body != body:
                    position += 1
                return entry.position
        raise OutcomeUnknown("the message has not come back")

    async def last_position(self) -> int:
        await self._caught_up.wait()
        return len(self._entries)

    async def read(self, after: int, limit: int) -> list[Entry]:
        await self._caught_up.wait()
        return self._entries[after : after + limit]

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        position = last_seen.position if last_seen else 0
        while True:
            await self._after(position)
            batch = self._entries[position:]
            position += len(batch)
            yield batch

    async def _after(self, position: int) -> Entry:
        while position >= len(self._entries):
            self._grown.clear()
            await self._grown.wait()
        return self._entries[position]

    async def close(self) -> None:
        pass


def _say(write: Callable[[bytes], object], op: str, **fields: Any) -> None:
    write(msgspec.json.encode({"op": op, **fields}) + b"\n")


async def _toil(say: _Say, check: Callable[[], None], seconds: float, **what: str) -> None:
    loop = asyncio.get_running_loop()
    end = loop.time() + seconds
    while True:
        check()
        say("work", **what)
        await asyncio.sleep(_SLICE_SECONDS)
        if loop.time() >= end:
            return


async def _step(task: Task, say: _Say, step: str) -> None:
    seconds = task.payload["seconds"]
    await task.step(step, partial(_toil, say, task.check, seconds, step=step, key=task.key(step)))


async def _worker(room: Room, say: _Say) -> None:
    async def handle(task: Task) -> None:
        for step in task.required_steps:
            await _step(task, say, step)

    async with asyncio.TaskGroup() as group:
        group.create_task(room.work(handle))
        async for directive in room.messages("coordinator.directive", after="msg_0"):
            say("obey", id=directive.id)


async def _holder(room: Room, say: _Say) -> None:
    while True:
        with suppress(LeaseLost):
            async with room.lease("conduct", wait_seconds=600) as lease:
                await _toil(say, lease.check, inf)


async def _leader(room: Room, say: _Say) -> None:
    while True:
        with suppress(LeaseLost):
            async with room.lead() as leader:
                await _toil(say, leader.check, inf)


async def _voter(room: Room, say: _Say) -> None:
    async for decision in room.proposals():
        with suppress(Refused):  # the vote came too late, but the outcome binds it all the same
            await decision.vote((await decision.status())["options"][0])
        with suppress(DecisionFailed):
            say("act", proposal_id=decision.id, choice=await decision.result())


async def _proposer(room: Room, say: _Say) -> None:
    decision = await room.propose(
        "Go ahead?", ["ann", "bob", "cy"], within_seconds=600, proposal_id="plan", commit="proposer"
    )
    with suppress(DecisionFailed):
        say("act", proposal_id=decision.id, choice=await decision.commit())


async def _member(room: Room, say: _Say) -> None:
    with suppress(Refused, BarrierAborted):
        await room.barrier("ready").checkin()
        say("pass", phase="ready")


async def _replier(room: Room, say: _Say) -> None:
    async def answer(ping: Message) -> dict[str, str]:
        return {"type": "ping"}

    await room.handle({"ping": answer}, after="msg_0")


async def _workflow(room: Room, say: _Say) -> None:
    async def flow(task: Task) -> dict[str, Any]:
        await _step(task, say, "first")
        await task.sleep("nap", task.payload["sleep_seconds"])
        go = await task.receive("go")
        parts = [await task.spawn("part", go, key=key) for key in task.payload["keys"]]
        results = await task.gather(parts)
        await _step(task, say, "second")
        return {"signal": go, "parts": results}

    await room.work([flow])


_ROLES: dict[str, Callable[[Room, _Say], Awaitable[None]]] = {
    "worker": _worker,
    "holder": _holder,
    "leader": _leader,
    "voter": _voter,
    "proposer": _proposer,
    "member": _member,
    "replier": _replier,
    "workflow": _workflow,
}


async def _play(role: str, room: Room, say: _Say) -> None:
    await _ROLES[role](room, say)
    await asyncio.Event().wait()  # until it is told to stop


async def act(
    name: str,
    role: str,
    lines: asyncio.StreamReader,
    write: Callable[[bytes], object],
    clock: Callable[[], int] = wall_clock,
) -> None:
    say = partial(_say, write)
    log = LinesLog(say)

    async def play() -> None:
        async with join_log(log, name, wall_clock=clock) as room:
            await _play(role, room, say)

    log.resume()
    async with asyncio.TaskGroup() as group:
        playing = group.create_task(play())
        await log.listen(lines)
        playing.cancel()
        listening = group.create_task(log.listen(lines))
        playing.add_done_callback(lambda _: listening.cancel())


async def _act_through_gateway(role: str, write: Callable[[bytes], object]) -> None:
    async def play() -> None:
        async with join() as room:
            await _play(role, room, partial(_say, write))

    async with asyncio.TaskGroup() as group:
        playing = group.create_task(play())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, playing.cancel)


async def _main() -> None:
    def write(line: bytes) -> None:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()

    if os.environ.get("ROOMLOG_URL", "").startswith("ws://"):
        return await _act_through_gateway(os.environ["ROOMLOG_ROLE"], write)
    lines = asyncio.StreamReader(limit=2**21)
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    await act(os.environ["ROOMLOG_AGENT"], os.environ["ROOMLOG_ROLE"], lines, write)


if __name__ == "__main__":
    if "ROOMLOG_ROLE" not in os.environ:
        sys.exit("this program is for `roomlog conformance --agent` to start")
    asyncio.run(_main())
