"""The other end of a `ws://` log: entries byte for byte, for clients that run the rules."""

import asyncio
from collections.abc import Iterable

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect

from roomlog.bus import contract, pacing
from roomlog.bus.errors import HistoryChanged, RoomlogError
from roomlog.bus.websocket import frames as wire
from roomlog.gateway.http.problems import Problem, problem_of
from roomlog.gateway.http.query import Query
from roomlog.gateway.limits.clients import Client
from roomlog.gateway.posting import Post, Poster
from roomlog.gateway.rooms.filters import EVERYTHING
from roomlog.gateway.rooms.hosted_room import HostedRoom
from roomlog.gateway.service import Service
from roomlog.gateway.ws import connection
from roomlog.gateway.ws.connection import FRAME_BYTES, Socket
from roomlog.gateway.ws.value_transfer import ValueTransfer
from roomlog.protocol.entry import Entry
from roomlog.protocol.packing import Sliceable

_WAIT_SECONDS = 3600.0


async def serve(service: Service, websocket: WebSocket) -> None:
    def last_frame(problem: Problem) -> bytes:
        return wire.encode(wire.Failure(None, problem.body))

    await connection.serve(service, websocket, wire.SUBPROTOCOL, _converse, last_frame)


async def _converse(service: Service, client: Client, socket: Socket) -> None:
    query = Query(socket.websocket, "create", "follow", "fingerprint")
    credential = client.credential
    after = query.position("follow")
    create = query.text("create") == "true" and credential.role != "observer"
    place = socket.websocket.path_params["room"], after or 0, query.text("fingerprint")
    async with service.rooms.resume(*place, create=create, raw=True) as room:
        _check_can_read(socket, room)
        await socket.accept()
        await socket.send(wire.encode(wire.Hello(None, credential.agent, credential.role)))
        if after is None:
            await _Requests(service, client, room, socket).serve()
        else:
            sending = _send_entries(socket, room, after, credential.agent)
            await connection.until_one_ends(sending, _expect_silence(socket))


def _check_can_read(socket: Socket, room: HostedRoom, entries: Iterable[Entry] = ()) -> None:
    """Stop a client that has only protocol 1. `entries` may be ahead of the room's own reader."""
    if wire.READS_PROTOCOL_2 not in socket.websocket.scope["subprotocols"] and (
        room.reader.state.protocol > 1 or any(entry.upgrade for entry in entries)
    ):
        detail = f"room {room.name!r} is on protocol 2, which this client lacks: upgrade roomlog"
        raise Problem("log_broken", detail)


async def _expect_silence(socket: Socket) -> None:
    await socket.receive()
    raise Problem("bad_request", "a connection that follows the log takes no requests")


async def _send_entries(socket: Socket, room: HostedRoom, after: int, agent: str) -> None:
    while True:
        if after >= room.position:
            await room.feed.wait(EVERYTHING, agent, _WAIT_SECONDS)
            continue
        _check_can_read(socket, room)
        if items := room.feed.after(after, contract.BATCH_ENTRIES):
            rows = [item.packed for item in items]
        elif not (rows := await _read(socket, room, after, contract.BATCH_ENTRIES)):
            raise contract.room_deleted(room.name)
        after += len(rows)
        step = len(rows) if sum(map(len, rows)) <= FRAME_BYTES else 1
        for start in range(0, len(rows), step):
            await socket.send(wire.encode(_entries(None, rows[start : start + step])))
        if after < room.position:
            await asyncio.sleep(0)


async def _read(socket: Socket, room: HostedRoom, after: int, limit: int) -> list[bytes]:
    entries = await room.log.read(after, limit)
    _check_can_read(socket, room, entries)
    return [wire.pack_entry(entry) for entry in entries]


def _entries(ref: int | None, rows: list[bytes]) -> wire.Entries:
    return wire.Entries(ref, b"".join(rows), len(rows))


class _Requests:
    """Answers the requests that one `ws://` client makes on its connection."""

    def __init__(self, service: Service, client: Client, room: HostedRoom, socket: Socket) -> None:
        self._service = service
        self._client = client
        self._room = room
        self._poster = Poster(client, room)
        self._values = ValueTransfer(client, room, service.settings.max_post_bytes)
        self._socket = socket
        self._space = asyncio.Semaphore(wire.MAX_IN_FLIGHT)
        self._one_large_answer = asyncio.Lock()
        self._snapshot: Sliceable | None = None  # until its last chunk has gone

    async def serve(self) -> None:
        while True:
            await self._space.acquire()
            try:
                request = wire.decode_request(await self._socket.receive())
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                raise Problem("bad_request", f"that is no {wire.SUBPROTOCOL} request") from None
            # Held back, not refused: a refused renewal would cost a healthy agent its lease.
            while seconds := self._client.limiter.take():
                await asyncio.sleep(seconds)
            # After any other failure, a client that reconnects may find the room mended.
            if (error := self._room.reader.error) and not isinstance(error, HistoryChanged):
                raise error
            self._room.spawn(self._serve_one(request))

    async def _serve_one(self, request: wire.Request) -> None:
        try:
            if isinstance(request, wire.Read | wire.LoadSnapshot):
                async with self._one_large_answer:
                    await self._answer(request)
            else:
                await self._answer(request)
        except Problem as problem:
            self._client.end(problem)
        except WebSocketDisconnect:
            self._client.end(Problem("hung_up", "the client has gone"))
        finally:
            self._space.release()

    async def _answer(self, request: wire.Request) -> None:
        self._client.check()
        try:
            answer = await self._perform(request)
        except RoomlogError as error:
            problem = problem_of(error)
            self._service.metrics.problems.labels(problem.code).inc()
            answer = wire.Failure(request.ref, problem.body)
        await self._socket.send(wire.encode(answer))

    async def _snapshot_chunk(self, request: wire.LoadSnapshot) -> wire.Snapshot:
        log, start = self._room.log, request.start
        data, self._snapshot = self._snapshot, None
        if not start:
            data = await log._load_spooled(base=request.base)
        if data is None:
            return wire.Snapshot(request.ref, None)
        if start is None:  # an older client takes it only whole
            return wire.Snapshot(request.ref, await pacing.whole(data))
        end = start + wire.SNAPSHOT_CHUNK_BYTES
        if end < len(data):
            self._snapshot = data
        return wire.Snapshot(request.ref, data[start:end], end < len(data))

    async def _perform(self, request: wire.Request) -> wire.Answer:
        room, ref = self._room, request.ref
        if room.reader.error is not None:
            raise room.reader.error
        _check_can_read(self._socket, room)
        match request:
            case wire.Append(body=body):
                limit = self._service.settings.max_body_bytes
                post = Post(self._client.credential, body, limit, raw=True)
                return wire.Position(ref, await self._poster.append(post))
            case wire.PutValue():
                await self._values.put(request)
                return wire.Chunk(ref, None)
            case wire.GetValue():
                return wire.Chunk(ref, await self._values.get(request))
            case wire.LastPosition():
                await room.catch_up()
                if self._client.credential.role == "observer":  # who cannot post a tick
                    await room.settle()
                return wire.Position(ref, room.position)
            case wire.LoadSnapshot():
                return await self._snapshot_chunk(request)
            case wire.Read(after=after, limit=limit):
                if not (0 <= after <= contract.MAX_POSITION and 1 <= limit <= wire.MAX_READ):
                    raise Problem("bad_request", f"cannot read {limit} entries after {after}")
                return _entries(ref, await _read(self._socket, room, after, limit))
