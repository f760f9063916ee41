"""A room's state as bytes, so that joining costs the state and not the history."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from zlib import crc32

import msgspec

from roomlog.protocol.entry import Entry
from roomlog.protocol.indexes.idempotency import KeyUse
from roomlog.protocol.indexes.priority_queue import PriorityQueue
from roomlog.protocol.messages import DEFAULT_MAX_BYTES
from roomlog.protocol.model import (
    Barrier,
    Decision,
    Lease,
    Limit,
    Member,
    Record,
    Seat,
    Settings,
    Task,
)
from roomlog.protocol.pieces import PIECE_BYTES, PIECE_ITEMS, PieceWriter
from roomlog.protocol.rules import lease_table, resources
from roomlog.protocol.state import RoomState
from roomlog.protocol.versions import PROTOCOLS

FORMATS = {1: 1, 2: 2}  # by protocol: a protocol 1 room keeps the format that every release reads
_LEFT_OUT = {"upgraded_at": None, "max_bytes": DEFAULT_MAX_BYTES, "version_floor": 0}
_Deadline = tuple[int, int, tuple[int, int | str]]
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class BadSnapshot(ValueError):
    """The bytes are damaged, or of a format or protocol that this release lacks."""


class Header(msgspec.Struct):
    """The first line: which log this is a snapshot of, and where in it."""

    format: int
    protocol: int
    room_id: str | None
    position: int
    fingerprint: str
    checksum: int


class _Body(msgspec.Struct, omit_defaults=True):
    settings: Settings
    ts: int
    clock: int
    last_token: int
    members: dict[str, Member]
    tasks: list[Task]
    leases: list[Lease]
    records: dict[str, Record]
    seat: Seat
    decisions: list[Decision]
    barriers: list[Barrier]
    deadlines: list[_Deadline]
    forgetting: list[_Deadline]
    keys: list[KeyUse]
    hop_positions: list[int]
    hop_counts: list[int]
    hops_forgotten: int
    upgraded_at: int | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    version_floor: int = 0
    limits: list[Limit] = []


@cache
def _outline() -> Any:
    """`_Body` with its long lists left encoded, to be decoded a few items at a time."""
    long = [(name, list[msgspec.Raw]) for name in ("tasks", "deadlines", "forgetting", "keys")]
    return msgspec.defstruct("Outline", long, bases=(_Body,))


class Writer:
    """Writes a snapshot in pieces: `_Body`'s fields in their order, and then the header."""

    def __init__(self, room: RoomState, last: Entry) -> None:
        assert last.position == room.position, "a snapshot is named by the last entry in it"
        self._room = room
        room_id, protocol = room.settings.room_id, room.protocol
        self._header = Header(
            FORMATS[protocol], protocol, room_id, room.position, last.fingerprint, 0
        )

    def body(self) -> Iterator[bytes]:
        for piece in self._fields():
            self._header.checksum = crc32(piece, self._header.checksum)
            yield piece

    def header(self) -> bytes:
        """It goes first, but is known only once `body` has ended."""
        return msgspec.json.encode(self._header) + b"\n"

    def _fields(self) -> Iterator[bytes]:
        room, out = self._room, PieceWriter()
        for name in ("settings", "ts", "clock", "last_token"):
            out.value(name, getattr(room, name))
        yield from out.mapping("members", room.members.items())
        yield from out.array("tasks", room.tasks.values())
        yield from out.array("leases", room.leases.values())
        yield from out.mapping("records", room.records.items())
        out.value("seat", room.seat)
        yield from out.array("decisions", room.decisions.values())
        yield from out.array("barriers", room.barriers.values())
        yield from out.sorted_array("deadlines", room.deadlines)
        yield from out.sorted_array("forgetting", room.forgetting)
        yield from out.sorted_array("keys", room.keys.uses, self._live_keys)
        yield from out.array("hop_positions", room.hops)
        yield from out.array("hop_counts", room.hops.values())
        out.value("hops_forgotten", room.hops_forgotten)
        for name, default in _LEFT_OUT.items():
            if getattr(room, name) != default:
                out.value(name, getattr(room, name))
        if room.limits:
            yield from out.array("limits", room.limits.values())
        yield out.end()

    def _live_keys(self, keys: Iterable[tuple[str, str]]) -> Iterator[object]:
        for use in map(self._room.keys.uses.__getitem__, keys):
            if use.until > self._room.clock:
                yield use.stored()


def dump(room: RoomState, last: Entry) -> bytes:
    """The same log gives the same bytes, however the state was reached."""
    writer = Writer(room, last)
    body = list(writer.body())
    return b"".join([writer.header(), *body])


def read_header(snapshot: bytes) -> Header:
    try:
        header = msgspec.json.decode(snapshot[: snapshot.find(b"\n")], type=Header)
    except _UNREADABLE as error:
        raise BadSnapshot(f"its header is damaged: {error}") from None
    if header.protocol not in PROTOCOLS or header.format != FORMATS[header.protocol]:
        raise BadSnapshot(f"it has format {header.format} and protocol {header.protocol}")
    if header.position < 1:
        raise BadSnapshot("its header is damaged: it names no entry")
    return header


def load(snapshot: bytes, last: Entry) -> RoomState:
    """The state in `snapshot`, provided that `last` is the very entry at which it was taken."""
    room = RoomState()
    for _ in load_into(room, snapshot, last):
        pass
    return room


def _batches(items: list[msgspec.Raw], kind: Any) -> Iterator[list[Any]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += len(item)
        if size >= PIECE_BYTES or end - start == PIECE_ITEMS or end == len(items):
            yield _decode(b"[%b]" % b",".join(items[start:end]), list[kind])
            start, size = end, 0


def _decode(data: bytes | memoryview, kind: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except _UNREADABLE as error:
        raise BadSnapshot(f"its body is damaged: {error}") from None


def load_into(room: RoomState, snapshot: bytes, last: Entry) -> Iterator[None]:
    """`load` into a new state. It yields wherever its caller may let other work run."""
    header = read_header(snapshot)
    if (header.position, header.fingerprint) != (last.position, last.fingerprint):
        raise BadSnapshot("it was taken of another log")
    data = memoryview(snapshot)[snapshot.find(b"\n") + 1 :]
    if crc32(data) != header.checksum:
        raise BadSnapshot("its checksum is wrong")
    body = _decode(data, _outline())
    if body.settings.room_id != header.room_id:
        raise BadSnapshot("it was taken of another room")

    room.settings, room.position, room.ts = body.settings, header.position, body.ts
    room.clock, room.last_token, room.seat = body.clock, body.last_token, body.seat
    room.protocol, room.upgraded_at = header.protocol, body.upgraded_at
    room.max_bytes, room.version_floor = body.max_bytes, body.version_floor
    room.limits = {limit.name: limit for limit in body.limits}
    room.limit_queues = {name: PriorityQueue() for name in room.limits}
    room.members, room.records = body.members, body.records
    room.candidates = {name for name, member in body.members.items() if member.candidate}
    room.decisions = {decision.id: decision for decision in body.decisions}
    room.barriers = {barrier.phase: barrier for barrier in body.barriers}
    room.hops.update(zip(body.hop_positions, body.hop_counts, strict=True))
    room.hops_forgotten = body.hops_forgotten
    for tasks in _batches(body.tasks, Task):
        for task in tasks:
            room.tasks[task.id] = task
            if task.state == "open":
                room.ready.add(task)
            if task.wait is not None:
                room.waits.point(task.id, task.wait.subjects)
            room.size += task.size + task.update_size + task.wait_size
            for attempt in task.history:
                room.task_of_token[attempt.token] = task
        yield
    for lease in body.leases:
        lease_table.enter(room, lease)
        if lease.token is not None:
            room.by_token[lease.token] = lease
    for lease in body.leases:
        if lease.resources and lease.wait_until is not None:
            resources.watch(room, lease)
    for things in (body.leases, body.records.values(), body.decisions, body.barriers):
        room.size += sum(thing.size for thing in things)
    for queue, stored in ((room.deadlines, body.deadlines), (room.forgetting, body.forgetting)):
        for deadlines in _batches(stored, _Deadline):
            for deadline, position, subject in deadlines:
                queue.put(subject, deadline, position)
            yield
    for uses in _batches(body.keys, KeyUse):
        for use in uses:
            room.keys.keep(use, room.clock)
        yield
