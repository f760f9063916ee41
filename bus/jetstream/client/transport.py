"""One open socket to a NATS server.

nats-py makes the connection, with its TLS and every kind of credentials, and then hands the socket
over. Its own reader cannot be kept: it decodes subjects and headers, and stops for good at bytes
that any publisher can store in a stream. Its writer can swallow a cancellation.
"""

import asyncio
import itertools
import mmap
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from roomlog.bus.errors import LogBroken, OutcomeUnknown
from roomlog.bus.jetstream.options import NatsOptions

# subject, reply subject, headers, body
Handler = Callable[[bytes, bytes, bytes, bytes], None]

_PING_AFTER_SECONDS = 2
_DEAD_AFTER_SECONDS = 5
_READ_BYTES = 256 * 1024


class Reply(NamedTuple):
    headers: bytes
    body: bytes


class NatsTransport(asyncio.BufferedProtocol):
    """It never reconnects: once `closed`, everything that was subscribed or asked is over."""

    def __init__(self, server: str, client: Any, options: NatsOptions) -> None:
        self.server = server
        self.info: dict[str, Any] = client._server_info
        self.domain = options.domain
        self._limit_payload(client.max_payload)
        self.closed = False
        self.lame_duck = False  # the server has said that it is shutting down
        self.on_lame_duck: Callable[[], None] = lambda: None
        self.refused_subscriptions = 0
        self.on_close: dict[Callable[[], None], None] = {}
        self.denied: dict[bytes, LogBroken] = {}  # by subject
        self._client = client  # its stream objects would close the socket if they were collected
        self._transport: asyncio.Transport = client._transport._io_writer.transport
        # Left to itself, asyncio maps and unmaps this much for each read. Unused pages are free.
        self._buffer = memoryview(mmap.mmap(-1, _READ_BYTES, mmap.MAP_PRIVATE))
        self._transport.set_protocol(self)
        self._loop = asyncio.get_running_loop()
        self._unread = bytearray()
        self._needed = 0
        self._corked: list[bytes] | None = None
        self._corked_bytes = 0
        self.congested = False
        self._numbers = itertools.count(1)
        self._handlers: dict[bytes, Handler] = {}
        self._requests: dict[bytes, tuple[bytes, asyncio.Future[Reply]]] = {}
        self._pongs: list[asyncio.Future[None] | None] = []
        self._silent_seconds = 0
        self.cause = "the connection was lost"
        self._timer = self._loop.call_later(1, self._check_pulse)
        self.inbox = f"{options.inbox_prefix}.{os.urandom(12).hex()}".encode()
        self.subscribe(self.inbox + b".*", self._answered)
        self.data_received(bytes(client._transport._io_reader._buffer))

    @property
    def remote(self) -> bool:
        """JetStream is in another domain, beyond a leaf node's link."""
        return bool(self.domain) and self.domain != self.info.get("domain")

    @property
    def clustered(self) -> bool:
        """JetStream may be on other servers, which can fail while this one answers."""
        return "cluster" in self.info or self.remote

    def api_subject(self, call: str) -> bytes:
        return (f"$JS.{self.domain}.API.{call}" if self.remote else f"$JS.API.{call}").encode()

    @property
    def backed_up(self) -> bool:
        """A caller that sends without ever waiting should let the loop run."""
        return self.congested or self._corked_bytes >= 65_536

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False

    def _write(self, data: bytes) -> None:
        """The first write in a turn of the loop leaves at once; the rest share one system call."""
        if self._corked is not None:
            self._corked.append(data)
            self._corked_bytes += len(data)
        elif not self._transport.is_closing():
            self._transport.write(data)
            self._corked = []
            self._loop.call_soon(self._uncork)

    def _uncork(self) -> None:
        corked, self._corked, self._corked_bytes = self._corked, None, 0
        if corked and not self._transport.is_closing():
            self._transport.write(b"".join(corked))

    def publish(self, subject: bytes, body: bytes, reply: bytes = b"", head: bytes = b"") -> None:
        size = len(head) + len(body)
        if size > self.max_payload:  # the server would hang up
            raise ValueError(
                f"{size} bytes are over {self.server}'s max_payload {self.max_payload}"
                + (" (across a leaf node, three quarters of its setting)" if self.remote else "")
            )
        route = b"%b %b" % (subject, reply) if reply else subject
        if head:
            self._write(b"HPUB %b %d %d\r\n%b%b\r\n" % (route, len(head), size, head, body))
        else:
            self._write(b"PUB %b %d\r\n%b\r\n" % (route, size, body))

    def subscribe(self, subject: bytes, handler: Handler) -> bytes:
        number = b"%d" % next(self._numbers)
        self._handlers[number] = handler
        self._write(b"SUB %b %b\r\n" % (subject, number))
        return number

    def unsubscribe(self, number: bytes) -> None:
        if self._handlers.pop(number, None):
            self._write(b"UNSUB %b\r\n" % number)

    async def request(
        self, subject: bytes, body: bytes, seconds: float, head: bytes = b"", repeats: int = 0
    ) -> Reply:
        """Raises `OutcomeUnknown` if no answer comes, and `LogBroken` if permission is denied.

        While it waits it asks `repeats` more times, evenly spaced, and takes the first answer.
        """
        if self.closed:
            raise self._no_answer(self.cause)
        if deaf := self.denied.get(self.inbox + b".*"):
            raise LogBroken(*deaf.args)
        number = next(self._numbers)
        reply = b"%b.%d" % (self.inbox, number)
        self.publish(subject, body, reply, head)
        answer: asyncio.Future[Reply] = self._loop.create_future()
        self._requests[reply] = (subject, answer)

        def time_out() -> None:
            if not answer.done():
                answer.set_exception(self._no_answer(f"it was silent for {seconds:g} s"))

        timers = [self._loop.call_later(seconds, time_out)]
        for turn in range(1, repeats + 1):
            delay = seconds * turn / (repeats + 1)
            timers.append(self._loop.call_later(delay, self.publish, subject, body, reply, head))
        try:
            return await answer
        finally:
            for timer in timers:
                timer.cancel()
            del self._requests[reply]

    def _no_answer(self, cause: str) -> OutcomeUnknown:
        return OutcomeUnknown(f"no answer from NATS at {self.server}: {cause}")

    def _answered(self, subject: bytes, reply: bytes, headers: bytes, body: bytes) -> None:
        request = self._requests.get(subject)
        if request and not request[1].done():
            request[1].set_result(Reply(headers, body))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        if self._unread:
            self._unread += data
            if len(self._unread) < self._needed:
                return
            data = bytes(self._unread)
            self._unread.clear()
        start = self._needed = 0
        while (end := data.find(b"\r\n", start)) >= 0:
            # Split on spaces alone: a subject may hold any other byte.
            words = data[start:end].split(b" ")
            if words[0] == b"MSG":
                body = headers = end + 2
                reply = words[3] if len(words) > 4 else b""
            elif words[0] == b"HMSG":
                headers = end + 2
                body = headers + int(words[-2])
                reply = words[3] if len(words) > 5 else b""
            else:
                self._control(data[start:end])
                start = end + 2
                continue
            end = headers + int(words[-1])
            if end + 2 > len(data):
                self._needed = end + 2 - start
                break
            start = end + 2
            if handler := self._handlers.get(words[2]):
                handler(words[1], reply, data[headers:body], data[body:end])
        if start < len(data):
            self._unread += data[start:]

    def _control(self, line: bytes) -> None:
        if line == b"PING":
            self._write(b"PONG\r\n")
        elif line == b"PONG" and self._pongs:
            pong = self._pongs.pop(0)
            if pong and not pong.done():
                pong.set_result(None)
        elif line.startswith(b"INFO "):
            self._update_info(msgspec.json.decode(line[5:].decode(errors="replace")))
        elif line.startswith(b"-ERR"):
            said = line[5:].decode(errors="replace").strip("'")
            if said.lower().startswith("permissions violation") and b'"' in line:
                self._deny(line.split(b'"')[1], said)
            elif said.lower() == "maximum subscriptions exceeded":  # the server stays on the line
                self.refused_subscriptions += 1
            else:
                self.drop(f"the server said: {said}")

    def _update_info(self, info: dict[str, Any]) -> None:
        self.info |= info
        if info.get("max_payload", 0) > 0:
            self._limit_payload(info["max_payload"])
        if info.get("ldm") and not self.lame_duck:
            self.lame_duck = True
            self.on_lame_duck()

    def _limit_payload(self, limit: int) -> None:
        # A stored message is fetched as base64 in JSON, and a reply over the limit would close the
        # leaf node's link for all its clients.
        self.max_payload: int = (limit - 1024) * 3 // 4 if self.remote else limit

    def _deny(self, subject: bytes, said: str) -> None:
        if subject.startswith(self.inbox):
            said += "; name a prefix that this user may subscribe under with ?inbox_prefix=PREFIX"
        error = LogBroken(f"NATS at {self.server} denied access: {said}")
        if len(self.denied) < 1024:
            self.denied[subject] = error
        for asked, answer in self._requests.values():
            if (asked == subject or subject.startswith(self.inbox)) and not answer.done():
                answer.set_exception(error)

    def _check_pulse(self) -> None:
        # Counted in ticks, not read off a clock: this process may be the one that was stopped.
        self._silent_seconds += 1
        if self._silent_seconds >= _DEAD_AFTER_SECONDS:
            self.drop("it stopped answering pings")
            return
        if self._silent_seconds == _PING_AFTER_SECONDS:
            self._pongs.append(None)
            self._write(b"PING\r\n")
        self._timer = self._loop.call_later(1, self._check_pulse)

    def connection_lost(self, exc: Exception | None) -> None:
        self.drop("the connection was lost")

    def drop(self, cause: str) -> None:
        """Hang up now. What is still unsent is discarded, never sent late on a new connection."""
        if self.closed:
            return
        self.closed, self.cause = True, cause
        self._timer.cancel()
        self._transport.abort()
        # Frees nats-py's stream, which otherwise waits for a close that it no longer hears of.
        self._client._transport._io_reader.feed_eof()
        for _, answer in self._requests.values():
            if not answer.done():
                answer.set_exception(self._no_answer(cause))
        for pong in self._pongs:
            if pong and not pong.done():
                pong.set_result(None)
        for callback in list(self.on_close):
            callback()

    async def flush(self) -> None:
        """Return once the server has read what was sent, or the wire is closed."""
        if not self.closed:
            pong: asyncio.Future[None] = self._loop.create_future()
            self._pongs.append(pong)
            self._write(b"PING\r\n")
            await pong

    async def drain(self) -> None:
        """Hang up once the requests under way are answered or have timed out."""
        while waiting := [answer for _, answer in self._requests.values() if not answer.done()]:
            await asyncio.wait(waiting)
        await self.close()

    async def close(self) -> None:
        """Hang up once the server has read what was sent, or after a second."""
        try:
            if not self.closed:
                self._timer.cancel()
                self._timer = self._loop.call_later(1, self.drop, "the log was closed")
                await self.flush()
        finally:
            self.drop("the log was closed")
        await asyncio.sleep(0)  # the transport frees its socket in the next turn


def version_in(info: dict[str, Any]) -> tuple[int, ...]:
    """The version that a server gave in its greeting."""
    return tuple(map(int, re.findall(r"\d+", info.get("version", ""))[:3]))
