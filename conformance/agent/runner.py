"""Judges a live agent's conduct (rules A1 to A12): `roomlog conformance --agent CMD`."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from secrets import token_hex
from typing import Any

from roomlog.bus.memory import wall_clock
from roomlog.conformance.agent.check import Check
from roomlog.conformance.agent.gateway_room import GatewayRoom, Serve
from roomlog.conformance.agent.monitor import TIME_TO_STOP, RuleViolation
from roomlog.conformance.agent.room import RENEWED_SOON, SUBJECT, Broken, Scene, TestRoom
from roomlog.conformance.report import Result
from roomlog.protocol.messages import MAX_MESSAGE_BYTES
from roomlog.protocol.times import SECOND

LEASE_SECONDS = 3.0
LINE_BYTES = 2 * MAX_MESSAGE_BYTES
_STDERR_KEPT = 2000
_LAST_WORDS_SECONDS = 1.0
_STALL_ALLOWED = 1 / 30  # as a share of the lease length
_REPLAYS = 2


@dataclass
class Running:
    """An agent that has been started."""

    write: Callable[[bytes], object]
    output: asyncio.StreamReader
    ending: Callable[[], Awaitable[str]]  # says how it ended, once its output has
    terminate: Callable[[], object] = lambda: None
    stderr: bytes = b""


# Takes the role and, through a gateway, more of the environment as keywords.
Launch = Callable[..., AbstractAsyncContextManager[Running]]


def program(argv: Sequence[str]) -> Launch:
    @asynccontextmanager
    async def launch(role: str, **gateway: str) -> AsyncIterator[Running]:
        # So that a miswired agent cannot wander into a real room, it inherits no way to one.
        inherited = {key: text for key, text in os.environ.items() if key != "ROOMLOG_GATEWAY"}
        told = {"ROOMLOG_URL": "stdio:", "ROOMLOG_AGENT": SUBJECT, "ROOMLOG_ROLE": role}
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={**inherited, **told, **gateway},
                limit=LINE_BYTES,
                start_new_session=True,
            )
        except OSError as error:
            raise ValueError(f"cannot run {argv[0]}: {error.strerror}") from None
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin and stdout and stderr

        def write(line: bytes) -> None:
            if not stdin.is_closing():
                stdin.write(line)

        async def keep_stderr() -> None:
            while chunk := await stderr.read(65_536):
                running.stderr = (running.stderr + chunk)[-_STDERR_KEPT:]

        async def ending() -> str:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_SECONDS):
                    return f"it exited with code {await process.wait()}"
            return "it closed its output"

        def terminate() -> None:
            with suppress(ProcessLookupError):
                process.terminate()

        running = Running(write, stdout, ending, terminate)
        keeping = asyncio.create_task(keep_stderr())
        try:
            yield running
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            stdin.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(5 * _LAST_WORDS_SECONDS):
                    await stdout.read()  # a full pipe would keep the process from being reaped
                    await keeping
                    await process.wait()
            keeping.cancel()

    return launch


async def check_agent(
    checks: Sequence[Check],
    launch: Launch,
    *,
    serve: Serve | None = None,
    protocol: int = 1,
    lease_seconds: float = LEASE_SECONDS,
    timeout_seconds: float = 30,
    jobs: int = 1,
    on_result: Callable[[Result], None] = lambda result: None,
    clock: Callable[[], int] = wall_clock,
) -> list[Result]:
    """Start the agent afresh for each check. The results are in the order of `checks`.

    With `serve`, each process of the agent is the client of a gateway of its own.
    """
    setup = _Setup(launch, serve, protocol, clock, timeout_seconds)
    results: dict[Check, Result] = {}
    waiting = iter(checks)

    async def run_checks() -> None:
        for check in waiting:
            if any(result.status == "error" for result in results.values()):
                why = "the checks after an error were not run"
                results[check] = Result(check.group, check.name, "skipped", check.rules, why)
            else:
                results[check] = await _run(check, setup, lease_seconds)
            on_result(results[check])

    await _first_failure([run_checks() for _ in range(jobs)])
    return [results[check] for check in checks]


@dataclass(frozen=True)
class _Setup:
    launch: Launch
    serve: Serve | None
    protocol: int
    clock: Callable[[], int]
    timeout_seconds: float


async def _run(check: Check, setup: _Setup, lease_seconds: float) -> Result:
    """A failure does not count if the kit was held up: it plays again, at half the pace."""
    for replays_left in reversed(range(_REPLAYS + 1)):
        play = _Play(check, setup, lease_seconds)
        result, stall = await play.result(), play.scene.longest_stall
        if result.status != "failed" or stall <= lease_seconds * _STALL_ALLOWED:
            break
        if not replays_left:
            result.message += f" (the kit was held up for {stall:.1f} s: raise --lease-seconds)"
        lease_seconds *= 2
    return result


class _Play:
    """Owns the processes and tasks of one check, and ends them all at the first failure."""

    def __init__(self, check: Check, setup: _Setup, lease_seconds: float) -> None:
        self._check = check
        self._setup = setup
        self._agents: list[Running] = []
        self._tokens: list[str] = []
        self._tasks: list[asyncio.Task[None]] = []
        self.scene = Scene(
            setup.clock(),
            lease_seconds,
            setup.timeout_seconds,
            lambda room: self._start(self._attend(room)),
        )

    async def result(self) -> Result:
        check, scene, began = self._check, self.scene, self.scene.now()
        try:
            ends: list[asyncio.Future[Any]] = [self._start(self._direct()), scene.failure]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            scene.failure.cancel()  # what happens while all is cleared away does not count
            for task in self._tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(self._tasks)
        result = Result(check.group, check.name, "passed", check.rules)
        result.seconds = (scene.now() - began) / SECOND
        if scene.failure.cancelled():
            return result
        error = scene.failure.result()
        if isinstance(error, RuleViolation):
            result.status, result.rules = "failed", error.rules or check.rules
        elif isinstance(error, Broken):
            result.status = "error"
        else:
            raise error
        evidence = {
            "lines": "\n".join(scene.transcript),
            "stderr": b"".join(agent.stderr for agent in self._agents).decode(errors="replace"),
        }
        result.message = self._redacted(str(error))
        result.evidence = {
            key: self._redacted(text.strip()) for key, text in evidence.items() if text.strip()
        }
        return result

    def _redacted(self, text: str) -> str:
        for token in self._tokens:
            text = text.replace(token, "$ROOMLOG_TOKEN")
        return text

    def _start(self, job: Coroutine[None, None, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.scene.fail(error)

        self._tasks.append(task := asyncio.create_task(job))
        task.add_done_callback(ended)
        return task

    async def _direct(self) -> None:
        # The process starts at the check's first wait, so the entries before that are there for it.
        room = (GatewayRoom if self._setup.serve else TestRoom)(self.scene)
        room.post(
            "producer",
            "room.open",
            protocol=self._setup.protocol,
            room_id=token_hex(8),
            heartbeat_seconds=self._heartbeat_seconds(),
        )
        self._start(room.keep_time())
        await self._check.play(room)

    def _heartbeat_seconds(self) -> float:
        """The seat lasts three times as long."""
        length = self.scene.lease_seconds
        if self._check.short_seat:
            return length / 3
        if self._setup.serve and self._check.group == "leader":
            return RENEWED_SOON * length / 3
        return max(60, 5 * length)

    async def _attend(self, room: TestRoom) -> None:
        """Keeps one process, and its gateway, until cancelled."""
        async with AsyncExitStack() as stack:
            told = {}
            if self._setup.serve and isinstance(room, GatewayRoom):
                told = await stack.enter_async_context(room.served_by(self._setup.serve))
                self._tokens.append(told["ROOMLOG_TOKEN"])
            agent = await stack.enter_async_context(self._setup.launch(self._check.group, **told))
            self._agents.append(agent)
            room.write, room.terminate = agent.write, agent.terminate
            listening = self._start(_listen(room, agent))
            try:
                await asyncio.Event().wait()
            finally:
                listening.cancel()
                await asyncio.wait([listening])


async def _listen(room: TestRoom, agent: Running) -> None:
    await room.listen(agent.output)
    if not room.stopping:
        raise Broken(f"{await agent.ending()} before it was told to stop")
    if room.through_gateway and room.monitor.holds_anything():
        await room.watch(TIME_TO_STOP)  # its last posts may still be on their way
    if room.monitor.holds_anything() and not room.rewritten:
        raise RuleViolation("it exited without giving back what it held or had asked for")


async def _first_failure(jobs: Sequence[Awaitable[None]]) -> None:
    """Run `jobs` until one fails, cancel the rest, and raise what any of them raised."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
