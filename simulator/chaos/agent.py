"""One agent process. It produces, works, leases, leads and obeys, all at once, until it is ended.

It writes notes to standard output, and takes commands for the faults that only it can cause.
"""

import asyncio
import os
import resource
import signal
import sys
import threading
import time
from contextlib import aclosing, suppress
from itertools import count
from pathlib import Path
from random import Random
from zlib import crc32

import msgspec

from roomlog.agents.errors import LeaseLost, Refused, TaskFailed
from roomlog.agents.fences.base import StaleToken
from roomlog.agents.fences.file import FencedFile
from roomlog.agents.held import LeaseHandle
from roomlog.agents.internal import reader_of
from roomlog.agents.joining import join_log
from roomlog.agents.room import Room
from roomlog.agents.tasks.attempt import Task
from roomlog.bus.connect import open_log
from roomlog.bus.errors import LogUnreachable, RoomlogError
from roomlog.bus.log import Log
from roomlog.bus.reader import Listener
from roomlog.bus.sqlite.log import SqliteLog
from roomlog.bus.sqlite.store import SqliteStore
from roomlog.protocol.verdicts import Judged
from roomlog.simulator.chaos import agent_reports
from roomlog.simulator.chaos.agent_reports import (
    LEASE_SECONDS,
    AboutToWrite,
    AgentReport,
    CommandDone,
    Finished,
    Stored,
    Traced,
)
from roomlog.simulator.engine.trace import Recorder, TraceEvent

_STEPS = ("fetch", "publish")
_BEFORE_WRITE_SECONDS = 0.15
_FULL_DISK_BYTES = 1000  # room for an outside file, but not for one page of the log


def tell(note: AgentReport) -> None:
    """One short write, so that processes can share a pipe and be killed at any time."""
    os.write(1, msgspec.json.encode(note) + b"\n")


class Agent(Listener):
    """Plays every role in one room at once, and reports what it did for the checks."""

    def __init__(self, room: Room, record: Recorder, outside: Path, rng: Random) -> None:
        self._room, self._record, self._outside, self._rng = room, record, outside, rng
        self.winding_down = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._room.work(self._do, concurrency=2, lease_seconds=LEASE_SECONDS))
            for role in (self._produce, self._lease, self._lead, self._obey, self._show_state):
                group.create_task(role())

    def on_entry(self, judged: Judged) -> None:
        if (entry := judged.entry).sender == self._room.agent:
            tell(Stored(entry.position, entry.sender, entry.ts, crc32(entry.body)))

    def _finished(self, work: str, began: float) -> None:
        tell(Finished(self._room.agent, work, began, time.monotonic()))

    async def _rest(self) -> None:
        await asyncio.sleep(self._rng.uniform(0.2, 0.6))

    async def _produce(self) -> None:
        for number in count():
            if self.winding_down:
                tell(CommandDone(self._room.agent))
                return
            began, name = time.monotonic(), f"{self._record.process}-{number}"
            # Whether a task stays dead is judged from the log.
            with suppress(LogUnreachable, TaskFailed):
                task = await self._room.announce(task_id=name, required_steps=_STEPS)
                self._record.note("result", name, value=await task.result())
                self._finished("task", began)
            await self._rest()

    async def _do(self, task: Task) -> str:
        async def effect(step: str) -> str:
            self._record.note("effect", task.id, token=task.token, step=step)
            await self._toil(task, self._rng.uniform(0.05, 0.3))
            return self._record.process

        for step in _STEPS:
            await task.step(step, effect, step)
        return self._record.process

    async def _lease(self) -> None:
        while True:
            began = time.monotonic()
            request = self._room.lease("leased", lease_seconds=LEASE_SECONDS, wait_seconds=30)
            try:
                with suppress(LeaseLost, LogUnreachable):
                    async with request as lease:
                        await self._write("leased", lease)
                        self._finished("lease", began)
            except Refused as refusal:
                if refusal.code != "held":
                    raise
            await self._rest()

    async def _lead(self) -> None:
        while True:
            with suppress(LeaseLost, LogUnreachable):
                async with self._room.lead() as leader:
                    while True:
                        began = time.monotonic()
                        await self._write("led", leader)
                        # It goes on working while the order is on its way, so only the loss of
                        # its seat stops it during an outage.
                        order = asyncio.create_task(leader.directive({"began": began}))
                        try:
                            while not order.done():
                                await self._toil(leader, 0.1)
                        finally:
                            if not order.cancel():
                                order.exception()
                        order.result()
                        self._finished("order", began)
                        await self._toil(leader, 0.3)
            await self._rest()

    async def _obey(self) -> None:
        async with aclosing(self._room.messages("coordinator.directive")) as orders:
            async for order in orders:
                self._record.note("obey", order.id)
                self._finished("obeyed", order["payload"]["began"])

    async def _show_state(self) -> None:
        while True:
            self._record.state()
            await asyncio.sleep(self._rng.uniform(5, 15))

    async def _toil(self, held: LeaseHandle, seconds: float) -> None:
        self._record.work(held)
        await asyncio.sleep(seconds)
        self._record.work(held)

    async def _write(self, name: str, held: LeaseHandle) -> None:
        self._record.work(held)
        # A thread with a bare token runs on when its lease has gone: only the fence can stop it.
        await asyncio.to_thread(self._increment, name, held.token)
        self._record.work(held)

    def _increment(self, name: str, token: int) -> None:
        """The file holds the event that wrote it, since a writer may not live to report its own."""
        record = self._record
        try:
            file, value = FencedFile(self._outside / name, token), 1
            with suppress(FileNotFoundError):
                before = msgspec.json.decode(file.read_bytes(), type=TraceEvent)
                tell(Traced(before))
                value = before.value + 1
            event = TraceEvent(
                time.monotonic(), record.process, record.agent, "write", subject=name
            )
            event.token, event.accepted, event.value = token, True, value
            tell(AboutToWrite(record.agent, name))
            time.sleep(_BEFORE_WRITE_SECONDS)
            file.write_bytes(msgspec.json.encode(event))
            tell(Traced(event))
        except StaleToken:
            record.note("write", name, token=token, accepted=False)
            raise


class Commands:
    """Reads the runner's commands, one a line."""

    def __init__(self, name: str, log: Log, rng: Random) -> None:
        self._name, self._rng = name, rng
        self._at_commit: signal.Signals | None = None
        self._file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._committing = threading.Event()
        self._no_fork_due = threading.Event()
        self._no_fork_due.set()
        self._searching = False
        if isinstance(log, SqliteLog):
            self._path = Path(log._writer.file.path)
            log._writer.file.db.set_trace_callback(self._on_statement)

    def serve(self, agent: Agent) -> None:
        for line in open(0, closefd=False):  # noqa: SIM115
            match line.strip():
                case "wind down":
                    agent.winding_down = True
                case "die in a commit":
                    self._at_commit = signal.SIGKILL
                case "freeze in a commit":
                    self._at_commit = signal.SIGSTOP
                case "fill the disk":
                    self._limit_files((_FULL_DISK_BYTES, self._file_limit[1]))
                case "free the disk":
                    self._limit_files(self._file_limit)
                case "fork in a commit":
                    self._no_fork_due.clear()
                    self._committing.clear()
                    self._committing.wait()
                    if not os.fork():
                        self._be_the_child()
                    self._no_fork_due.set()
                case "read the files":
                    self._searching = True
                    threading.Thread(target=self._search, daemon=True).start()
                    tell(CommandDone(self._name))
                case "leave the files":
                    self._searching = False
                    tell(CommandDone(self._name))

    def _be_the_child(self) -> None:
        def append() -> None:
            body = b'{"type":"chaos.probe"}'
            tell(
                Stored(store.append(agent_reports.CHILD, body), agent_reports.CHILD, 0, crc32(body))
            )

        try:
            parent, store = (
                os.getppid(),
                SqliteStore(str(self._path), agent_reports.ROOM, create=False),
            )
            append()
            tell(CommandDone(self._name))
            while os.getppid() == parent:
                time.sleep(0.01)
            append()
        except RoomlogError as error:
            tell(
                Traced(
                    TraceEvent(
                        time.monotonic(), agent_reports.CHILD, self._name, "error", value=str(error)
                    )
                )
            )
        finally:
            os._exit(0)

    def _search(self) -> None:
        while self._searching:
            for suffix in ("", "-wal", "-shm"):
                with open(f"{self._path}{suffix}", "rb") as file:
                    file.read(4096)
            time.sleep(0.001)

    def _limit_files(self, limit: tuple[int, int]) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        tell(CommandDone(self._name))

    def _on_statement(self, statement: str) -> None:
        if statement != "COMMIT":
            return
        self._committing.set()
        self._no_fork_due.wait(0.5)  # not for ever, as a sound fork waits for this commit
        if self._searching:  # long enough for a read, and for a writer whom that might let in
            time.sleep(0.02)
        if self._at_commit is None:
            return
        number, self._at_commit = self._at_commit, None
        tell(CommandDone(self._name))
        if number == signal.SIGKILL:  # somewhere among the commit's writes and its sync
            threading.Timer(self._rng.uniform(0, 0.0005), signal.raise_signal, [number]).start()
        else:
            signal.raise_signal(number)


async def _live(url: str, record: Recorder, outside: Path, rng: Random) -> None:
    name = record.agent
    while record.room is None:  # the log may be away as it starts
        try:
            async with await open_log(url, agent_reports.ROOM, create=False) as log:
                commands = Commands(name, log, rng)
                async with join_log(log, name, rng=rng, snapshot_every=2000) as room:
                    record.room, agent = room, Agent(room, record, outside, rng)
                    reader_of(room).listen(agent)
                    threading.Thread(target=commands.serve, args=[agent], daemon=True).start()
                    await agent.run()
        except LogUnreachable:
            if record.room is not None:
                raise
            await asyncio.sleep(0.5)


def main(url: str, name: str, process: str, outside: str, seed: str) -> None:
    record = Recorder(process, name, lambda event: tell(Traced(event)))
    try:
        asyncio.run(_live(url, record, Path(outside), Random(f"{seed} {process}")))
    except* Exception as group:
        error = group.exceptions[0]
        record.note("error", value=f"it stopped with {type(error).__name__}: {error}"[:1000])
        if not isinstance(error, RoomlogError):
            raise
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
