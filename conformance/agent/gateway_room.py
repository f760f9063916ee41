"""A `TestRoom` whose agent is the client of a real gateway.

    agent -> relay -> gateway -> the kit's log

The relay cuts connections. The log delays, loses and doubles appends, and is rewritten. No fault
depends on a route, so each reaches every kind of client in the form that the gateway gives it.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from roomlog.bus import contract
from roomlog.bus.errors import OutcomeUnknown
from roomlog.bus.memory import MemoryLog, MemoryRoom, MemoryStore, mounted
from roomlog.conformance.agent.line_protocol import Follow, Post, read_line
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.relay import HISTORY_CHANGED, HOST, Relay
from roomlog.conformance.agent.room import SUBJECT, Broken, Scene, TestRoom
from roomlog.protocol.codec import decode_object, encode
from roomlog.protocol.export_format import to_line
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Judged

ROOM = "conduct"
# A report and a post travel apart. This lets the kit read first a report that was written first.
_APPEND_SECONDS = 0.01
# A read that resumes by an id alone, which the gateway cannot tell from one of the new history.
_RESUMES_BLINDLY = re.compile(rb"GET .*/(messages|stream)\?(?!.*fingerprint=).*after=(?!msg_0\b)")
_TIME_TO_NOTICE = 1  # leases: a rewritten history, which may take a reconnection

# Takes a log's URL, a room and an agent. Gives a gateway's port on loopback, and its token.
Serve = Callable[[str, str, str], AbstractAsyncContextManager[tuple[int, str]]]


class GatewayRoom(TestRoom):
    """An entry counts as sent once the gateway has it, and a new connection counts as `follow`.

    A post is answered when its entry has been sent, so holding entries back delays answers too.
    Only those answers count as read: the agent need not follow the log while it works.
    """

    through_gateway = True
    _NO_FOLLOW = "it did not connect to ROOMLOG_URL or ROOMLOG_GATEWAY in {:g} s"

    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        # Which posts get `outcome_unknown` although they were appended.
        self.unanswered: Callable[[dict[str, Any]], bool] = lambda message: False
        self._served = MemoryRoom()
        self._one_append = asyncio.Lock()
        self._closed = False

    @asynccontextmanager
    async def served_by(self, serve: Serve) -> AsyncIterator[dict[str, str]]:
        """Gives what the agent's environment needs."""
        with mounted(_Store(self, self._served)) as url:
            async with serve(url, ROOM, SUBJECT) as (port, token):
                self._relay = Relay(port, self._connected, self._overhear)
                try:
                    async with self._relay:
                        yield {
                            "ROOMLOG_URL": f"ws://{HOST}:{self._relay.port}",
                            "ROOMLOG_GATEWAY": f"http://{HOST}:{self._relay.port}",
                            "ROOMLOG_TOKEN": token,
                            "ROOMLOG_ROOM": ROOM,
                        }
                finally:
                    self._closed = True
                    self._changed.set()

    def deliver(self, limit: int | None = None) -> None:
        super().deliver(limit)
        self._changed.set()

    def disconnect(self) -> None:
        self._following = False
        self._note("kit", b"cuts every connection")
        self._relay.cut(self.lease_seconds / 10)

    def stop(self) -> None:
        self.stopping = True
        self._note("kit", b"sends SIGTERM")
        self.terminate()

    def rewrite(self, kept: int) -> None:
        """Roll the log back to its first `kept` entries. Later posts take the others' places.

        The monitor goes on knowing only the old history, in which the agent keeps its grant. The
        agent may exit from here on, and has nothing to give back. For a check with one process.
        """
        self._note("kit", f"rolls the log back to {self.log[kept - 1].entry.id}".encode())
        self.state = RoomState()
        self.log[:] = [judge(self.state, judged.entry) for judged in self.log[:kept]]
        self._delivered = min(self._delivered, kept)
        del self._served.entries[kept:]
        self._served.wake()
        self.monitor.end_grant("the history was rewritten")
        self.rewritten = self.stopping = True

    async def take_append(self, sender: str, body: bytes) -> int:
        """What the gateway's log does with an append."""
        async with self._one_append:
            await asyncio.sleep(_APPEND_SECONDS)
        position = None
        try:
            if sender != SUBJECT:  # the gateway's own tick
                position = self._append(sender, body, own=False).entry.position
            elif not self._closed:
                position = self._take_post(body)
        except (RuleViolation, Broken) as error:
            self._scene.fail(error)
        while not self._closed and (
            self.feed_limit is not None if position is None else position > self._delivered
        ):
            self._changed.clear()
            await self._changed.wait()
        if position is None or self._closed:
            raise OutcomeUnknown("the kit has lost the answer")
        return position

    def _take_post(self, body: bytes) -> int | None:
        self._note("post", body)
        try:
            message = decode_object(body)
        except ValueError as error:
            raise Broken(f"it posted a message that is not valid: {error}") from None
        copies = self._post_copies(body)
        self._changed.set()
        if not copies or self.unanswered(message):
            self._note("kit", b"loses the answer" if copies else b"loses the message")
            return None
        # As behind a proxy that sent it again, the answer is the later copy's, where that is safe.
        return copies[-1 if copies[-1].verdict.duplicate else 0].entry.position

    def _connected(self) -> None:
        if not self._following:
            self.follows += 1
            self._following = True
            self.deliver(self.feed_limit)

    def _overhear(self, line: bytes) -> None:
        self._note("http", line)
        if self.rewritten and (line == HISTORY_CHANGED or _RESUMES_BLINDLY.match(line)):
            what = "`history_changed`" if line == HISTORY_CHANGED else "a page of the new history"
            self.monitor.warn(what, self.now(), _TIME_TO_NOTICE, "A6")

    def _hand_over(self, judged: Judged) -> None:
        if judged.entry.sender == SUBJECT:
            self.monitor.read(judged, self.now())
        self._note("log", to_line(judged.entry).strip() + b" " + encode(judged.verdict))
        self._served.entries.append(judged.entry)
        self._served.wake()

    async def listen(self, output: asyncio.StreamReader) -> None:
        """Lines that are not reports are ignored."""
        while True:
            try:
                text = await output.readline()
            except ValueError:  # too long to be a report
                continue
            if not text:
                return
            if b'"op"' in text:
                self._take_report(text)

    def _take_report(self, text: bytes) -> None:
        try:
            line = read_line(text)
        except ValueError as error:
            return self._note("agent", text.strip() + f" is ignored: {error}".encode())
        if not isinstance(line, Follow | Post):
            self._note("agent", text)
            self.monitor.report(line, self.now())
            self._changed.set()


class _Store(MemoryStore):
    """The gateway's credentials are an ordinary log in it."""

    def __init__(self, room: GatewayRoom, served: MemoryRoom) -> None:
        super().__init__()
        self.rooms[ROOM] = served
        self._room = room

    def open(self, room: str, *, create: bool = True) -> MemoryLog:
        return _Log(self._room, self) if room == ROOM else super().open(room, create=create)


class _Log(MemoryLog):
    def __init__(self, room: GatewayRoom, store: _Store) -> None:
        super().__init__(ROOM, store=store)
        self._room = room

    async def append(self, sender: str, body: bytes) -> int:
        contract.check_append(sender, body)
        return await self._room.take_append(sender, body)
