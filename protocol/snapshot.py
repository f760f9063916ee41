"""A room's state as bytes, so that joining costs the state and not the history.

A snapshot is a header line, any pages of finished tasks (format 2 only), and a JSON body.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import IO, Any
from zlib import crc32

import msgspec

from roomlog.protocol.entry import Entry
from roomlog.protocol.finished_tasks import Page, Pages, StoredDeadline, deflated
from roomlog.protocol.indexes.idempotency import KeyUse
from roomlog.protocol.indexes.priority_queue import PriorityQueue
from roomlog.protocol.messages import DEFAULT_MAX_BYTES
from roomlog.protocol.model import (
    FINISHED_STATES,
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
from roomlog.protocol.packing import Sliceable, Span
from roomlog.protocol.pieces import (
    PIECE_BYTES,
    PIECE_ITEMS,
    READ_BYTES,
    WHOLE_BYTES,
    PieceWriter,
    decode,
    is_read_in_parts,
    split_array,
)
from roomlog.protocol.pieces import BadSnapshot as BadSnapshot
from roomlog.protocol.rules import lease_table, resources
from roomlog.protocol.state import FORGET_TASK, OPEN_PAGE, RoomState
from roomlog.protocol.versions import PROTOCOLS

FORMATS = {1: 1, 2: 2}  # by protocol: a protocol 1 room keeps the format that every release reads
_LEFT_OUT = {"upgraded_at": None, "max_bytes": DEFAULT_MAX_BYTES, "version_floor": 0}
PAGE_POSITIONS = 1024
PAGE_LEAST = 16  # fewer finished tasks in a page's positions stay in the body
_HEADER_BYTES = 8192
_CHECKED_BYTES = 2**16  # larger slices each get fresh memory, which costs more than the checksum
_TASKS = b',"tasks":['  # only settings and members come first, and neither can contain this
_by_position = attrgetter("position")


class Header(msgspec.Struct, omit_defaults=True):
    """The first line: which log this is a snapshot of, and where in it."""

    format: int
    protocol: int
    room_id: str | None
    position: int
    fingerprint: str
    checksum: int
    pages: int = 0  # their length in bytes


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
    deadlines: list[StoredDeadline]
    forgetting: list[StoredDeadline]
    keys: list[KeyUse]
    hop_positions: list[int]
    hop_counts: list[int]
    hops_forgotten: int
    upgraded_at: int | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    version_floor: int = 0
    limits: list[Limit] = []
    pages: list[Page] = []


@cache
def _outline() -> Any:
    """`_Body` with its long lists left encoded, to be decoded a few items at a time."""
    long = [(name, list[msgspec.Raw]) for name in ("tasks", "deadlines", "forgetting", "keys")]
    return msgspec.defstruct("Outline", long, bases=(_Body,))


def _size(task: Task) -> int:
    return task.size + task.update_size + task.wait_size


class Writer:
    """Writes a snapshot in pieces: the pages, `_Body`'s fields in order, and then the header."""

    def __init__(self, room: RoomState, last: Entry, *, paged: bool = True) -> None:
        assert last.position == room.position, "a snapshot is named by the last entry in it"
        self._room, self._paged = room, paged
        # Copies, since a look at the state between two pieces may open a page.
        self._tasks = list(room.decoded_tasks.values())
        self._forgetting: list[Any] = list(room.forgetting)
        self._closed = dict(room.pages.closed) if room.pages else {}
        self._pages: list[Page] = []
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

    def _write_pages(self) -> Iterator[bytes]:
        """Write finished tasks as pages. The rest stay in `_tasks` and `_forgetting`."""
        finished: dict[int, list[Task]] = defaultdict(list)
        tasks, self._tasks = self._tasks, []
        for count, task in enumerate(tasks, 1):
            if task.state in FINISHED_STATES:
                finished[task.position // PAGE_POSITIONS].append(task)
            else:
                self._tasks.append(task)
            if not count % (16 * PIECE_ITEMS):
                yield b""
        due = {}
        others, self._forgetting = self._forgetting, []
        for count, deadline in enumerate(others, 1):
            kind, subject = deadline[2]
            if kind == FORGET_TASK:
                due[subject] = deadline
            elif kind != OPEN_PAGE:
                self._forgetting.append(deadline)
            if not count % (16 * PIECE_ITEMS):
                yield b""
        for number in sorted({*finished, *self._closed}):
            tasks = finished[number]
            if number in self._closed:
                page, data = self._closed[number]
                if self._paged and not tasks:
                    self._pages.append(page)
                    yield from page.pieces(data)
                    continue
                stored, forgetting = page.contents(data)
                tasks += stored
                due.update((deadline[2][1], deadline) for deadline in forgetting)
            if not self._paged or len(tasks) < PAGE_LEAST:
                self._tasks += tasks
            else:
                tasks.sort(key=_by_position)
                own = sorted(due.pop(task.id) for task in tasks if task.id in due)
                yield from self._write_page(number, tasks, own)
        self._tasks.sort(key=_by_position)
        self._forgetting += due.values()
        self._header.pages = sum(sum(page.lengths) for page in self._pages)

    def _write_page(self, number: int, tasks: list[Task], due: list[Any]) -> Iterator[bytes]:
        lengths, checksum = [0, 0, 0], 0
        ids = [task.id for task in tasks]
        plain = (iter([msgspec.json.encode(each)]) for each in (ids, due))
        for index, array in enumerate((*plain, PieceWriter().bare_array(tasks))):
            for piece in deflated(array):
                lengths[index] += len(piece)
                checksum = crc32(piece, checksum)
                yield piece
        tokens = [attempt.token for task in tasks for attempt in task.history]
        page = Page(
            number,
            count=len(tasks),
            size=sum(map(_size, tasks)),
            tokens=(min(tokens), max(tokens)) if tokens else None,
            first_due=due[0][0] if due else None,
            lengths=(lengths[0], lengths[1], lengths[2]),
            checksum=checksum,
        )
        self._pages.append(page)

    def _fields(self) -> Iterator[bytes]:
        room, out = self._room, PieceWriter()
        if room.protocol > 1:
            yield from self._write_pages()
        for name in ("settings", "ts", "clock", "last_token"):
            out.value(name, getattr(room, name))
        yield from out.mapping("members", room.members.items())
        yield from out.array("tasks", self._tasks)
        yield from out.array("leases", room.leases.values())
        yield from out.mapping("records", room.records.items())
        out.value("seat", room.seat)
        yield from out.array("decisions", room.decisions.values())
        yield from out.array("barriers", room.barriers.values())
        yield from out.sorted_array("deadlines", room.deadlines)
        yield from out.sorted_array("forgetting", self._forgetting)
        yield from out.sorted_array("keys", room.keys.uses, self._live_keys)
        yield from out.numbers("hop_positions", room.hops)
        yield from out.numbers("hop_counts", room.hops.values())
        out.value("hops_forgotten", room.hops_forgotten)
        for name, default in _LEFT_OUT.items():
            if getattr(room, name) != default:
                out.value(name, getattr(room, name))
        if room.limits:
            yield from out.array("limits", room.limits.values())
        if self._pages:
            yield from out.array("pages", self._pages)
        yield out.end()

    def _live_keys(self, keys: Iterable[tuple[str, str]]) -> Iterator[object]:
        for use in map(self._room.keys.uses.__getitem__, keys):
            if use.until > self._room.clock:
                yield use.stored()


def dump(room: RoomState, last: Entry, *, paged: bool = True) -> bytes:
    """The same log gives the same bytes, however the state was reached.

    Pages are compressed, so only without them is that so between builds of zlib too.
    """
    writer = Writer(room, last, paged=paged)
    body = list(writer.body())
    return b"".join([writer.header(), *body])


def write_to(file: IO[bytes], room: RoomState, last: Entry) -> None:
    """`dump`, without holding it in memory. The header is written last, padded with spaces."""
    writer, start = Writer(room, last), file.tell()
    width = len(writer.header()) + 40  # for the checksum and the pages' length
    file.seek(start + width + 1)
    file.writelines(writer.body())
    file.seek(start)
    file.write(writer.header().rstrip().ljust(width) + b"\n")


def read_header(snapshot: Sliceable) -> Header:
    header: Header = decode(snapshot[:_HEADER_BYTES].partition(b"\n")[0], Header, "header")
    if header.protocol not in PROTOCOLS or header.format != FORMATS[header.protocol]:
        raise BadSnapshot(f"it has format {header.format} and protocol {header.protocol}")
    if header.position < 1:
        raise BadSnapshot("its header is damaged: it names no entry")
    return header


def load(snapshot: Sliceable, last: Entry) -> RoomState:
    """The state in `snapshot`, provided that `last` is the very entry at which it was taken."""
    room = RoomState()
    for _ in load_into(room, snapshot, last, lazy=False):
        pass
    return room


def _runs(items: Iterable[Any]) -> Iterator[list[Any]]:
    run, size = [], 0
    for item in items:
        run.append(item)
        size += len(item)
        if size >= PIECE_BYTES or len(run) == PIECE_ITEMS:
            yield run
            run, size = [], 0
    if run:
        yield run


def _batches(items: list[msgspec.Raw], kind: Any) -> Iterator[list[Any]]:
    return (decode(b"[%b]" % b",".join(run), list[kind]) for run in _runs(items))


def _checksum(data: Sliceable) -> Generator[None, None, int]:
    checksum = 0
    for start in range(0, len(data), _CHECKED_BYTES):
        checksum = crc32(data[start : start + _CHECKED_BYTES], checksum)
        yield
    return checksum


def _enter(room: RoomState, tasks: Iterable[Task], *, large: bool) -> None:
    for task in tasks:
        room.tasks[task.id] = task
        if task.state == "open":
            room.ready.add(task)
        elif large and room.on_finished and task.state in FINISHED_STATES:
            room.on_finished(task)
        if task.wait is not None:
            room.waits.point(task.id, task.wait.subjects)
        room.size += _size(task)
        for attempt in task.history:
            room.task_of_token[attempt.token] = task


def _load_tasks(room: RoomState, data: Sliceable) -> Generator[None, None, Any]:
    """Returns the rest of the body. A long one's tasks are never all in memory as JSON."""
    if not is_read_in_parts(data):
        body = decode(data[:], _outline())
        for tasks in _batches(body.tasks, Task):
            _enter(room, tasks, large=False)
            yield
        return body
    head = data[:READ_BYTES]
    while _TASKS not in head and len(head) < len(data):
        head = data[: 2 * len(head)]
    head = head.partition(_TASKS)[0] + _TASKS
    end = len(head) - 1
    for items in _runs(split_array(data, end)):
        _enter(room, decode(b"[%b]" % b",".join(items), list[Task]), large=True)
        end += sum(map(len, items)) + len(items)
        yield
    return decode(head + data[max(end, len(head)) :], _outline())


def load_into(room: RoomState, snapshot: Sliceable, last: Entry, *, lazy: bool) -> Iterator[None]:
    """`load` into a new state. It yields wherever its caller may let other work run.

    If `lazy`, pages of finished tasks stay closed, and the state reads them from `snapshot` later.
    """
    header = read_header(snapshot)
    if (header.position, header.fingerprint) != (last.position, last.fingerprint):
        raise BadSnapshot("it was taken of another log")
    start = snapshot[:_HEADER_BYTES].find(b"\n") + 1
    data = Span(snapshot, start, len(snapshot) - start)
    if (yield from _checksum(data)) != header.checksum or not 0 <= header.pages <= len(data):
        raise BadSnapshot("its checksum is wrong")
    body = yield from _load_tasks(room, Span(data, header.pages, len(data) - header.pages))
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
    room.hops_order.extend(room.hops)
    room.hops_forgotten = body.hops_forgotten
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
        for deadlines in _batches(stored, StoredDeadline):
            for deadline, position, subject in deadlines:
                queue.put(subject, deadline, position)
            yield
    for uses in _batches(body.keys, KeyUse):
        for use in uses:
            room.keys.keep(use, room.clock)
        yield
    if body.pages:
        pages = Pages(room, body.pages, data, room.on_finished if len(data) > WHOLE_BYTES else None)
        if not lazy:
            yield from pages.open_all()
            room.tasks, room.task_of_token, room.pages = pages.tasks, pages.task_of_token, None
