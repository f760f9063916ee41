"""Finished tasks that stay encoded, as a snapshot had them, until something asks for one.

A snapshot groups them into pages by the position of their announcements. Opening a page puts its
tasks, their tokens and their times to be forgotten where they would be after a replay. A page opens
when one of its ids or tokens is looked up, when its first task is due to be forgotten, and when the
tasks are listed. So no rule can tell that it was closed.
"""

import zlib
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, TypeVar

import msgspec

from roomlog.protocol.model import Task
from roomlog.protocol.packing import Span
from roomlog.protocol.pieces import decode, decode_array
from roomlog.protocol.state import OPEN_PAGE, RoomState

K = TypeVar("K")
StoredDeadline = tuple[int, int, tuple[int, int | str]]

_MOST_DEFLATED = 256 * 1024


class Page(msgspec.Struct, frozen=True, gc=False):
    """All that is known of a closed page.

    Its bytes are three arrays: ids, forgetting and tasks. Each is JSON, plain or in zlib's format.
    """

    number: int
    count: int
    size: int  # towards the room's `max_bytes`
    tokens: tuple[int, int] | None  # the least and the greatest
    first_due: int | None
    lengths: tuple[int, int, int]

    def ids(self, data: Span) -> Iterator[str]:
        return self._array(data, 0, str)

    def forgetting(self, data: Span) -> Iterator[StoredDeadline]:
        return self._array(data, 1, StoredDeadline)

    def tasks(self, data: Span) -> Iterator[Task]:
        return self._array(data, 2, Task)

    def _array(self, data: Span, index: int, kind: Any) -> Iterator[Any]:
        part = Span(data, sum(self.lengths[:index]), self.lengths[index])
        if part[:1] == b"[":
            return decode_array(part, kind)
        items: list[Any] = decode(zlib.decompress(part[:]), list[kind])
        return iter(items)


def deflated(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """One of a page's arrays as it is stored. A long one is mostly text, and slow to compress."""
    text = b""
    for piece in pieces:
        text += piece
        if len(text) > _MOST_DEFLATED:
            yield text
            yield from pieces
            return
    yield zlib.compress(text, 1)


class Pages:
    """Owns a state's closed pages, and stands behind its two tables of tasks."""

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
        page, data = self.closed[number]
        for task in page.tasks(data):
            self.tasks[task.id] = task
            for attempt in task.history:
                self.task_of_token[attempt.token] = task
            if self._on_open:
                self._on_open(task)
        for due, position, subject in page.forgetting(data):
            self._forgetting.put(subject, due, position)
        self._forgetting.discard((OPEN_PAGE, number))
        self.count -= page.count
        del self.closed[number]
        if not self.closed:
            self._page_of = None

    def open_all(self) -> Iterator[None]:
        """It yields wherever its caller may let other work run."""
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
            self._page_of = {}
            for number, (page, data) in self.closed.items():
                self._page_of.update(dict.fromkeys(page.ids(data), number))
        if (found := self._page_of.get(task_id)) in self.closed:
            self.open(found)

    def _open_for_token(self, token: int) -> None:
        for page, _ in list(self.closed.values()) if token in self._tokens else ():
            if page.tokens and page.tokens[0] <= token <= page.tokens[1]:
                self.open(page.number)
                if token in self.task_of_token:
                    return


class _Table(MutableMapping[K, Task]):
    """Not a subclass of dict: some of what reads a dict would pass over the closed pages."""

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
        del self._open[key]  # whoever removes a task has it in hand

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
