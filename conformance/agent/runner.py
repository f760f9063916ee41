"""Judges a live agent's conduct (rules A1 to A8): `roomlog conformance --agent CMD`."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from secrets import token_hex

from roomlog.bus.memory import wall_clock
from roomlog.conformance.agent.check import Check
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import SUBJECT, Broken, Scene, TestRoom
from roomlog.conformance.report import Result, Status
from roomlog.protocol.messages import MAX_MESSAGE_BYTES

LEASE_SECONDS = 3.0
LINE_BYTES = 2 * MAX_MESSAGE_BYTES
_STDERR_KEPT = 2000
_LAST_WORDS_SECONDS = 1.0


@dataclass
class Running:
    """An agent that has been started."""

    write: Callable[[bytes], object]
    output: asyncio.StreamReader
    ending: Callable[[], Awaitable[str]]  # says how it ended, once its output has
    stderr: bytes = b""


Launch = Callable[[str], AbstractAsyncContextManager[Running]]  # takes the role


def program(argv: Sequence[str]) -> Launch:
    @asynccontextmanager
    async def launch(role: str) -> AsyncIterator[Running]:
        # The URL names no log, so that a miswired agent cannot wander into a real room.
        told = {"ROOMLOG_URL": "stdio:", "ROOMLOG_AGENT": SUBJECT, "ROOMLOG_ROLE": role}
        pipe = asyncio.subprocess.PIPE
        try:
            process = await asyncio.create_subprocess_exec(
                *argv,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={**os.environ, **told},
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

        running = Running(write, stdout, ending)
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
    protocol: int = 1,
    lease_seconds: float = LEASE_SECONDS,
    timeout_seconds: float = 30,
    jobs: int = 1,
    on_result: Callable[[Result], None] = lambda result: None,
    clock: Callable[[], int] = wall_clock,
) -> list[Result]:
    """Start the agent afresh for each check. The results are in the order of `checks`."""
    results: dict[Check, Result] = {}
    waiting = iter(checks)

    async def run_checks() -> None:
        for check in waiting:
            if any(result.status == "error" for result in results.values()):
                why = "the checks after an error were not run"
                results[check] = Result(check.group, check.name, "skipped", check.rules, why)
            else:
                results[check] = await _run(
                    check, launch, protocol, clock, lease_seconds, timeout_seconds
                )
            on_result(results[check])

    await _first_failure([run_checks() for _ in range(jobs)])
    return [results[check] for check in checks]


async def _run(
    check: Check,
    launch: Launch,
    protocol: int,
    clock: Callable[[], int],
    lease_seconds: float,
    timeout_seconds: float,
) -> Result:
    loop = asyncio.get_running_loop()
    began = loop.time()
    status: Status = "passed"
    rules, message = check.rules, ""
    agents: list[Running] = []
    tasks: list[asyncio.Task[None]] = []
    outcome: asyncio.Future[None] = loop.create_future()

    async def attend(room: TestRoom) -> None:
        async with launch(check.group) as agent:
            agents.append(agent)
            room.write = agent.write
            # Only a cancellation ends the process, so none interrupts the clearing away.
            listening = start(listen(room, agent))
            try:
                await loop.create_future()
            finally:
                listening.cancel()
                await asyncio.wait([listening])

    async def listen(room: TestRoom, agent: Running) -> None:
        await room.listen(agent.output)
        if not room.stopping:
            raise Broken(f"{await agent.ending()} before it was told to stop")
        if room.monitor.holds_anything():
            raise RuleViolation("it exited without giving back what it held or had asked for")

    def ended(task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and not outcome.done():
            outcome.set_exception(error)

    def start(job: Coroutine[None, None, None]) -> asyncio.Task[None]:
        tasks.append(asyncio.create_task(job))
        tasks[-1].add_done_callback(ended)
        return tasks[-1]

    async def play() -> None:
        # The process starts at the check's first wait, so the entries before that are there for it.
        room = TestRoom(scene)
        heartbeat = lease_seconds / 3 if check.short_seat else max(60, 5 * lease_seconds)
        room.post(
            "producer",
            "room.open",
            protocol=protocol,
            room_id=token_hex(8),
            heartbeat_seconds=heartbeat,
        )
        start(room.keep_time())
        await check.play(room)

    scene = Scene(clock(), lease_seconds, timeout_seconds, lambda room: start(attend(room)))
    try:
        try:
            await asyncio.wait([start(play()), outcome], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                if not task.cancelling():
                    task.cancel()
            await asyncio.wait(tasks)
        if outcome.done():
            outcome.result()
    except RuleViolation as violation:
        status, rules, message = "failed", violation.rules or rules, str(violation)
    except Broken as broken:
        status, message = "error", str(broken)
    evidence = {
        "lines": "\n".join(scene.transcript),
        "stderr": b"".join(agent.stderr for agent in agents).decode(errors="replace"),
    }
    shown = {key: text.strip() for key, text in evidence.items() if message and text.strip()}
    return Result(check.group, check.name, status, rules, message, shown, loop.time() - began)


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
