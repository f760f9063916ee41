"""Finished tasks that stay encoded, as a snapshot had them, until something asks for one.

A snapshot groups them into pages by the position of their announcements. Opening a page puts its
tasks, their tokens and their times to be forgotten where they would be after a replay. A page opens
when one of its ids or tokens is looked up, when its first task is due to be forgotten, and when the
tasks are listed. So no rule can tell that it was closed. A look-up therefore changes the state:
only the thread that judges entries may make one.
"""

import zlib
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, TypeVar

import msgspec

from roomlog.protocol.model import Task
from roomlog.protocol.packing import Span
from roomlog.protocol.pieces import PIECE_BYTES, BadSnapshot, decode, decode_array
from roomlog.protocol.state import OPEN_PAGE, RoomState

K = TypeVar("K")
StoredDeadline = tuple[int, int, tuple[int, int | str]]

_MOST_DEFLATED = 2**20  # a longer array is stored plain: compressing it would be slow
_COPY_BYTES = 8 * PIECE_BYTES  # how much of a closed page is read at a time
_DAMAGED = "a page of finished tasks is damaged"


class Page(msgspec.Struct, frozen=True, gc=False):
    """All that is known of a closed page.

    Its bytes are three arrays: the tasks' ids, their times to be forgotten, and the tasks. Each is
    JSON, plain or in zlib's format.
    """

    number: int
    count: int
    size: int  # towards the room's `max_bytes`
    tokens: tuple[int, int] | None  # the least and the greatest
    first_due: int | None
    lengths: tuple[int, int, int]
    checksum: int  # its bytes may be read from a file long after the snapshot was checked

    def pieces(self, data: Span) -> Iterator[bytes]:
        """Its bytes. If they are damaged, it raises after the last."""
        checksum = 0
        for start in range(0, len(data), _COPY_BYTES):
            yield (piece := data[start : start + _COPY_BYTES])
            checksum = zlib.crc32(piece, checksum)
        if checksum != self.checksum:
            raise BadSnapshot(_DAMAGED)

    def ids(self, data: Span) -> Iterator[str]:
        """Its tasks' ids. This array is always compressed, so zlib detects any damage."""
        return self._array(data, 0, str)

    def contents(self, data: Span) -> tuple[Iterator[Task], list[StoredDeadline]]:
        """Its tasks, and their times to be forgotten."""
        for _ in self.pieces(data):
            pass
        return self._array(data, 2, Task), list(self._array(data, 1, StoredDeadline))

    def _array(self, data: Span, index: int, kind: Any) -> Iterator[Any]:
        part = Span(data, sum(self.lengths[:index]), self.lengths[index])
        if part[:1] == b"[":
            return decode_array(part, kind)
        try:
            items: list[Any] = decode(zlib.decompress(part[:]), list[kind])
        except zlib.error:
            raise BadSnapshot(_DAMAGED) from None
        return iter(items)


def deflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """One of a page's arrays as it is stored. Some pieces are empty, as in `PieceWriter`."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) > _MOST_DEFLATED:
            yield from held
            yield from pieces
            return
        yield b""
    compressor = zlib.compressobj(1)
    yield from map(compressor.compress, held)
    yield compressor.flush()


class Pages:
    """Owns a state's closed pages. It gives the state two task tables that open them on demand."""

    def __init__(
        self, room: RoomState, pages: list[Page], data: Span, on_open: Callable[[Task], None] | None
    ) -> None:
        self.closed: dict[int, tuple[Page, Span]] = {}
        self.count = 0
        self.tasks: dict[str, Task] = dict(room.tasks)
        self.task_of_token: dict[int, Task] = dict(room.task_of_token)
        self._forgetting = room.forgetting
        self._on_open = on_open
        self._page_of: dict[str, int] | None = None
        self._in_order = False
        start = 0
        for page in pages:
            self.closed[page.number] = page, Span(data, start, sum(page.lengths))
            start += sum(page.lengths)
            self.count += page.count
            room.size += page.size
            if page.first_due is not None:  # with a tie of 0, ahead of all else that is due then
                room.forgetting.put((OPEN_PAGE, page.number), page.first_due)
        tokens = [token for page in pages for token in page.tokens or ()]
        self._tokens = range(min(tokens, default=0), max(tokens, default=-1) + 1)
        room.tasks = _Table(self, self.tasks, self._open_for_id)
        room.task_of_token = _Table(self, self.task_of_token, self._open_for_token)
        room.pages = self

    def open(self, number: int) -> None:
        """Decode a page into the state. If reading it fails, nothing has changed."""
        page, data = self.closed[number]
        stored, forgetting = page.contents(data)
        tasks = []
        for task in stored:
            if self._on_open:
                self._on_open(task)
            tasks.append(task)
        for task in tasks:
            self.tasks[task.id] = task
            for attempt in task.history:
                self.task_of_token[attempt.token] = task
        for due, position, subject in forgetting:
            self._forgetting.put(subject, due, position)
        self._forgetting.discard((OPEN_PAGE, number))
        self.count -= page.count
        del self.closed[number]
        if not self.closed:
            self._page_of = None

    def open_all(self) -> Iterator[None]:
        """Open every page, and sort the tasks by position. It yields to let other work run."""
        while self.closed:
            self.open(next(iter(self.closed)))
            yield
        if not self._in_order:
            ordered = sorted(self.tasks.values(), key=lambda task: task.position)
            self.tasks.clear()
            self.tasks.update({task.id: task for task in ordered})
            self._in_order = True

    def _open_for_id(self, task_id: str) -> None:
        if self._page_of is None:
            self._page_of = {
                each: page.number for page, data in self.closed.values() for each in page.ids(data)
            }
        if (found := self._page_of.get(task_id)) in self.closed:
            self.open(found)

    def _open_for_token(self, token: int) -> None:
        for page, _ in list(self.closed.values()) if token in self._tokens else ():
            if page.tokens and page.tokens[0] <= token <= page.tokens[1]:
                self.open(page.number)
                if token in self.task_of_token:
                    return


class _Table(MutableMapping[K, Task]):
    """Tasks by id or by token. A look-up opens the page that holds the task.

    It is no subclass of dict, since C code reads those directly and would miss the closed pages.
    """

    __slots__ = ("_open", "_open_for", "_pages")

    def __init__(self, pages: Pages, known: dict[K, Task], open_for: Callable[[K], None]) -> None:
        self._pages, self._open, self._open_for = pages, known, open_for

    def get(self, key: K, default: Any = None) -> Any:
        if key not in self._open and self._pages.closed:
            self._open_for(key)
        return self._open.get(key, default)

    def __getitem__(self, key: K) -> Task:
        if key not in self._open:
            self._open_for(key)
        return self._open[key]

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __setitem__(self, key: K, task: Task) -> None:
        self._open[key] = task  # a new id was looked up first, and a new token is in no page

    def __delitem__(self, key: K) -> None:
        del self._open[key]  # a task is looked up before it is removed, so its page is open

    def __len__(self) -> int:
        pages = self._pages
        return len(self._open) + pages.count if self._open is pages.tasks else len(self._whole())

    def __iter__(self) -> Iterator[K]:
        return iter(self._whole())

    def values(self) -> ValuesView[Task]:
        return self._whole().values()

    def items(self) -> ItemsView[K, Task]:
        return self._whole().items()

    def _whole(self) -> dict[K, Task]:
        for _ in self._pages.open_all():
            pass
        return self._open
