"""One room for one agent under test. The kit is its log, and watches everything it does."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import msgspec

from roomlog.conformance.agent.line_protocol import Follow, Post, Report, read_line
from roomlog.conformance.agent.monitor import Monitor, RuleViolation
from roomlog.protocol import messages as wire
from roomlog.protocol.codec import encode
from roomlog.protocol.entry import Entry, message_id, position_of
from roomlog.protocol.export_format import to_line
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND, micros
from roomlog.protocol.verdicts import Judged, Verdict

SUBJECT = "subject"
MAX_LINES = 50_000
# Through a gateway, in leases: a task's lease or the seat that a check takes away. An agent that
# only renews then learns of it in time, and one that reads the log learns of it well before that.
RENEWED_SOON = 6
_EVIDENCE_LINES = 12


class Broken(Exception):
    """The program crashed or broke the line protocol, so no rule can be blamed."""


class Scene:
    """What the processes of one check share: the log, its state and its clock."""

    def __init__(
        self,
        start: int,
        lease_seconds: float,
        timeout_seconds: float,
        launch: Callable[["TestRoom"], asyncio.Task[None]],
    ) -> None:
        self.state = RoomState()
        self.log: list[Judged] = []
        self.rooms: list[TestRoom] = []
        self.transcript: deque[str] = deque(maxlen=_EVIDENCE_LINES)
        self.changed = asyncio.Event()
        self.lease_seconds = lease_seconds
        self.timeout_seconds = timeout_seconds
        self.launch = launch
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        self.longest_stall = 0.0  # in seconds, of the kit itself, once the agent has started
        self._began = self._loop.time()
        self._start = start
        self._last_note = ""

    def now(self) -> int:
        return self._start + micros(self._loop.time() - self._began)

    def fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    def note(self, who: str, line: bytes) -> None:
        note = f"{who:5} {line[:2000].decode(errors='replace').strip()}"
        if note == self._last_note:  # a run of work shows as its latest line
            self.transcript.pop()
        self._last_note = note
        self.transcript.append(f"{(self.now() - self._start) / SECOND:5.2f} s {note}")


class TestRoom:
    """Starts one process of the agent, and decides when it gets each entry of the scene's log.

    The real rules judge every entry. A check may delay entries, or drop or double the agent's
    messages, but the agent always reads the log in order.
    """

    through_gateway = False
    _NO_FOLLOW = "it wrote no `follow` in {:g} s; is its output flushed?"

    def __init__(self, scene: Scene) -> None:
        self.state = scene.state
        self.log = scene.log
        self.lease_seconds = scene.lease_seconds
        self.timeout_seconds = scene.timeout_seconds
        self.monitor = Monitor(self.state, micros(self.lease_seconds))
        self.own: list[Judged] = []  # posted by this process, and not by a twin
        self.copies: Callable[[dict[str, Any]], int] = lambda message: 1  # how many reach the log
        self.feed_limit: int | None = None  # later entries are held back
        self.ticking = True
        self.stopping = False
        self.follows = 0
        self.rewritten = False  # the monitor knows only the history from before
        # Both are set once the process runs.
        self.write: Callable[[bytes], object] = lambda line: None
        self.terminate: Callable[[], object] = lambda: None
        self._scene = scene
        self._following = False
        self._delivered = 0
        self._changed = scene.changed
        scene.rooms.append(self)
        self._number = str(len(scene.rooms)) if len(scene.rooms) > 1 else ""
        self._process = scene.launch(self)

    def now(self) -> int:
        return self._scene.now()

    def another(self) -> Self:
        """Start one more process of the agent, with the same name and role, on the same log.

        The result has that process's own `monitor`, `own`, `copies` and feed.
        """
        return type(self)(self._scene)

    async def kill(self) -> None:
        """End the process with no warning. With `another`, that is a restart."""
        self._following = False
        self._process.cancel()
        await asyncio.wait([self._process])

    def post(self, sender: str, type: str, **fields: Any) -> Verdict:
        """Speak as another member."""
        return self._append(sender, encode({"type": type, **fields}), own=False).verdict

    def deliver(self, limit: int | None = None) -> None:
        """Let the agent read up to position `limit`, or everything from now on."""
        self.feed_limit = limit
        end = len(self.log) if limit is None else min(limit, len(self.log))
        while self._following and self._delivered < end:
            judged = self.log[self._delivered]
            self._delivered += 1
            if not self.rewritten:
                self.monitor.delivered(judged, self.now())
            self._hand_over(judged)

    def _hand_over(self, judged: Judged) -> None:
        self.monitor.read(judged, self.now())
        entry = msgspec.Raw(to_line(judged.entry))
        self._send({"op": "entry", "entry": entry, "verdict": judged.verdict})

    def disconnect(self) -> None:
        self._following = False
        self._send({"op": "disconnected"})

    def stop(self) -> None:
        self.stopping = True
        self._send({"op": "stop"})

    def said(self, *kinds: type[wire.Message]) -> list[Judged]:
        return [judged for judged in self.own if isinstance(judged.message, kinds)]

    async def until(
        self, done: Callable[[], object], what: str, within: float | None = None
    ) -> None:
        seconds = within or self.timeout_seconds
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not done():
                    self._changed.clear()
                    await self._changed.wait()
        if not done():
            if not self.follows:
                raise Broken(self._NO_FOLLOW.format(seconds))
            raise RuleViolation(f"it did not {what} within {seconds:g} s{self._last_refusal()}")

    def _last_refusal(self) -> str:
        """Often why an agent is stuck, and by then older than the lines that a failure shows."""
        for judged in reversed(self.own):
            verdict = judged.verdict
            if not verdict.ok and verdict.code != "no_task":
                return f"; its last refusal was {verdict.code} at {verdict.id}: {verdict.detail}"
        return ""

    async def watch(self, leases: float) -> None:
        """Give the agent time to misbehave, as a share of the lease length."""
        await asyncio.sleep(leases * self.lease_seconds)

    async def keep_time(self) -> None:
        """Post ticks, as the other members would, and notice when the kit itself is held up."""
        period, scene = self.lease_seconds / 30, self._scene
        while True:
            before, started = self.now(), self.follows
            await asyncio.sleep(period)
            if started:
                stall = (self.now() - before) / SECOND - period
                scene.longest_stall = max(scene.longest_stall, stall)
            if self.ticking and self.state.is_overdue(self.now()):
                self.post("producer", "room.tick")

    async def listen(self, output: asyncio.StreamReader) -> None:
        """Returns when the agent's output ends."""
        for _ in range(MAX_LINES):
            try:
                text = await output.readline()
            except ValueError:
                raise Broken("it wrote a line that is too long") from None
            if not text:
                return
            if text.strip():
                self._note("agent", text)
                try:
                    line = read_line(text)
                except ValueError as error:
                    raise Broken(f"it wrote a line outside the contract: {error}") from None
                self._take(line)
                self._changed.set()
        raise Broken(f"it wrote more than {MAX_LINES:,} lines")

    def _take(self, line: Follow | Post | Report) -> None:
        if isinstance(line, Follow):
            self._follow(line.after)
        elif not isinstance(line, Post):
            self.monitor.report(line, self.now())
        else:
            self._post_copies(bytes(line.message))

    def _post_copies(self, body: bytes) -> list[Judged]:
        count = self.copies(msgspec.json.decode(body))
        copies = [self._append(SUBJECT, body, own=True) for _ in range(count)]
        if copies and copies[0].verdict.code in ("malformed", "unknown_type"):
            raise Broken(f"it posted a message that is not valid: {copies[0].verdict.detail}")
        return copies

    def _follow(self, after: str) -> None:
        if position_of(after) != self._delivered:
            last = message_id(self._delivered)
            raise RuleViolation(f"it read on from {after}, but the last id it saw is {last}", "A6")
        self.follows += 1
        self._following = True
        self.deliver(self.feed_limit)
        self._send({"op": "caught_up"})

    def _append(self, sender: str, body: bytes, *, own: bool) -> Judged:
        judged = judge(self.state, Entry(self.state.position + 1, sender, self.now(), body))
        self.log.append(judged)
        if own:
            self.own.append(judged)
        for room in self._scene.rooms:
            room.monitor.appended(judged, own and room is self and not self.rewritten)
            room.deliver(room.feed_limit)
        self._changed.set()
        return judged

    def _send(self, fields: dict[str, Any]) -> None:
        line = encode(fields) + b"\n"
        self._note("kit", line)
        self.write(line)

    def _note(self, who: str, line: bytes) -> None:
        self._scene.note(who + self._number, line)
