"""A room's log through a gateway, or through whichever of several answers."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Self, TypeVar

from roomlog.bus import contract, pacing
from roomlog.bus.errors import LogBroken, LogUnreachable, NoSuchRoom
from roomlog.bus.log import Log
from roomlog.bus.spool import Spool
from roomlog.bus.websocket import frames as wire
from roomlog.bus.websocket.channel import Channel
from roomlog.bus.websocket.options import GatewayOptions, parse_gateway_url
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.messages import Ref
from roomlog.protocol.packing import Sliceable

A = TypeVar("A", bound=wire.Answer)

_ANSWER_SECONDS = 15.0  # longer than a gateway waits for its own log
_SNAPSHOT_SECONDS = 60.0
_HEAD_START_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 2.0


class WebSocketLog(Log):
    """A `Log` that owns its connections to gateways, and opens new ones when they fail.

    Requests share one connection. Each `follow` has its own, so that a follower who pauses holds up
    nothing else. Snapshots only come from the gateway: it takes none from a client.
    """

    _takes_snapshots = False

    def __init__(self, options: GatewayOptions, room: str) -> None:
        self.room = room
        self._options = options
        self._gateways = list(options.gateways)  # the one to try first comes first
        self._requests: Channel | None = None
        self._connecting: asyncio.Task[Channel] | None = None
        self._followers: set[Channel] = set()
        self._space = asyncio.Semaphore(wire.MAX_IN_FLIGHT)
        self._long_value = asyncio.Lock()
        self._one_snapshot = asyncio.Lock()
        self._closed = False

    @classmethod
    async def open(cls, url: str, room: str, *, create: bool = True) -> Self:
        log = cls(parse_gateway_url(url), room)
        await log._connect_requests("?create=true" if create else "")
        return log

    def _check_open(self) -> None:
        if self._closed:
            raise LogUnreachable(f"the log of room {self.room!r} is closed")

    async def _dial(self, query: str) -> Channel:
        """Connect to the first gateway that answers. Each gets a head start on the next."""
        self._check_open()
        path, untried = f"/v1/rooms/{self.room}/log{query}", list(self._gateways)
        attempts: list[asyncio.Task[Channel]] = []
        chosen = None
        try:
            while chosen is None:
                if untried:
                    opening = Channel.open(self._options, untried.pop(0), path)
                    attempts.append(asyncio.create_task(opening))
                elif all(attempt.done() for attempt in attempts):
                    raise LogUnreachable("; ".join(str(each.exception()) for each in attempts))
                await asyncio.wait(
                    [attempt for attempt in attempts if not attempt.done()],
                    timeout=_HEAD_START_SECONDS if untried else None,
                    return_when=asyncio.FIRST_COMPLETED,
                )
                self._check_open()
                for attempt in attempts:
                    if attempt.done() and not isinstance(attempt.exception(), LogUnreachable):
                        chosen = attempt.result()
                        break
        except NoSuchRoom:
            if self._requests is None:
                raise
            raise contract.room_deleted(self.room) from None  # it was there when it was opened
        finally:
            for attempt in attempts:
                connected = not attempt.cancel() and attempt.exception() is None
                if connected and attempt.result() is not chosen:
                    attempt.result().abort()
        self._gateways.remove(chosen.gateway)
        self._gateways.insert(0, chosen.gateway)
        return chosen

    def _avoid(self, gateway: str) -> None:
        """With another to go to, leave a gateway altogether as soon as it fails in any way."""
        if len(self._gateways) > 1 and not self._closed:
            self._gateways.remove(gateway)
            self._gateways.append(gateway)
            for channel in (self._requests, *self._followers):
                if channel is not None and channel.gateway == gateway:
                    channel.abort()

    async def _connect_requests(self, query: str = "") -> Channel:
        self._requests = await self._dial(query)
        self._requests.listen()
        return self._requests

    async def _channel(self) -> Channel:
        self._check_open()
        if self._requests is not None and self._requests.failure is None:
            return self._requests
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect_requests())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        connecting = self._connecting
        await asyncio.wait([connecting])
        self._check_open()
        return connecting.result()

    async def _ask(
        self,
        request: Callable[[int], wire.Request],
        kind: type[A],
        seconds: float = _ANSWER_SECONDS,
        sender: str | None = None,
    ) -> A:
        channel = await self._channel()
        if sender not in (None, channel.agent):
            raise ValueError(
                f"this token is {channel.agent}'s, so it cannot speak as {sender}: use the name "
                f"{channel.agent} (--as, ROOMLOG_AGENT), or run `roomlog auth issue {sender}`"
            )
        async with self._space:
            try:
                answer = await channel.ask(request(next(channel.refs)), seconds)
            except LogUnreachable:
                if channel is self._requests:
                    self._avoid(channel.gateway)
                raise
        if not isinstance(answer, kind):
            raise LogBroken(f"the gateway at {channel.gateway} answered another question")
        return answer

    async def _look_up(
        self,
        request: Callable[[int], wire.Request],
        kind: type[A],
        seconds: float = _ANSWER_SECONDS,
    ) -> A:
        """Unlike an append, a question can be put again when its connection turns out dead."""
        channel = await self._channel()
        try:
            return await self._ask(request, kind, seconds)
        except LogUnreachable:
            if channel.failure is None:
                raise
        return await self._ask(request, kind, seconds)

    async def append(self, sender: str, body: bytes) -> int:
        contract.check_append(sender, body)
        answer = await self._ask(lambda ref: wire.Append(ref, body), wire.Position, sender=sender)
        return answer.position

    async def last_position(self) -> int:
        return (await self._look_up(wire.LastPosition, wire.Position)).position

    async def read(self, after: int, limit: int) -> list[Entry]:
        contract.check_read(after, limit)
        window = min(after, contract.MAX_POSITION), min(limit, wire.MAX_READ)
        answer = await self._look_up(lambda ref: wire.Read(ref, *window), wire.Entries)
        return wire.unpack_entries(answer)

    async def load_snapshot(self) -> bytes | None:
        return await self._download(base=False)

    async def load_base(self) -> bytes | None:
        return await self._download(base=True)

    async def _download(self, *, base: bool) -> bytes | None:
        found = await self._load_spooled(base=base)
        return None if found is None else await pacing.whole(found)

    async def _load_spooled(self, *, base: bool) -> Sliceable | None:
        whole = Spool()
        async with self._one_snapshot:
            while True:
                request = partial(wire.LoadSnapshot, base=base, start=len(whole))
                answer = await self._look_up(request, wire.Snapshot, _SNAPSHOT_SECONDS)
                if answer.data is None:
                    if len(whole):  # the connection is a new one
                        raise LogUnreachable("lost the gateway while it was sending a snapshot")
                    return None
                whole.write(answer.data)
                if not answer.more:
                    return whole.finish()

    def _turn_for(self, ref: Ref) -> AbstractAsyncContextManager[None]:
        return self._long_value if ref.size > wire.VALUE_CHUNK_BYTES else nullcontext()

    async def put_value(self, ref: Ref, data: bytes) -> None:
        async with self._turn_for(ref):
            for start in range(0, len(data), wire.VALUE_CHUNK_BYTES):
                chunk = data[start : start + wire.VALUE_CHUNK_BYTES]
                put = partial(
                    wire.PutValue, sha256=ref.sha256, size=ref.size, start=start, data=chunk
                )
                await self._look_up(put, wire.Chunk, _SNAPSHOT_SECONDS)

    async def get_value(self, ref: Ref) -> bytes | None:
        chunks = []
        async with self._turn_for(ref):
            for start in range(0, ref.size, wire.VALUE_CHUNK_BYTES):
                get = partial(wire.GetValue, sha256=ref.sha256, size=ref.size, start=start)
                if (
                    chunk := (await self._look_up(get, wire.Chunk, _SNAPSHOT_SECONDS)).data
                ) is None:
                    return None
                chunks.append(chunk)
        return b"".join(chunks)

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        pause = _FIRST_RETRY_SECONDS
        while True:
            place = f"{last_seen.id}&fingerprint={last_seen.fingerprint}" if last_seen else "msg_0"
            channel = None
            try:
                channel = await self._dial(f"?follow={place}")
                self._followers.add(channel)
                while True:
                    last_seen = (batch := self._next(await channel.receive(), last_seen))[-1]
                    pause = _FIRST_RETRY_SECONDS
                    yield batch
            except LogUnreachable:
                self._check_open()
                if channel is not None and channel.failure is None:
                    self._avoid(channel.gateway)
            finally:
                if channel is not None:
                    self._followers.discard(channel)
                    channel.abort()
            # Spread out, or a gateway that restarts meets all of its clients at once.
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LAST_RETRY_SECONDS)

    def _next(self, frame: wire.Answer, last_seen: Entry | None) -> list[Entry]:
        batch = wire.unpack_entries(frame) if isinstance(frame, wire.Entries) else []
        expected = last_seen.position + 1 if last_seen else 1
        if not batch or batch[0].position != expected:
            raise LogBroken(f"a gateway skipped {message_id(expected)} of room {self.room!r}")
        return batch

    async def close(self) -> None:
        self._closed = True
        closed = LogUnreachable(f"the log of room {self.room!r} is closed")
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        for channel in (*self._followers, self._requests):
            if channel is not None:
                await channel.close(closed)
