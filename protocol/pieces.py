"""Large JSON in small pieces, so that a caller on an event loop can let other work run between.

A thread would not do: one long call into msgspec or `sorted` holds the GIL throughout. A piece may
be empty, when its share of the work wrote nothing.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import islice
from typing import Any

import msgspec

from roomlog.protocol.packing import Sliceable

PIECE_BYTES = 16 * 1024
PIECE_ITEMS = 128
WHOLE_BYTES = 16 * 2**20  # JSON up to this long is read into memory at once
READ_BYTES = 2**20

_encode_into = msgspec.json.Encoder(enc_hook=lambda span: msgspec.Raw(span[:])).encode_into
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_TRAILING = "JSON is malformed: trailing characters (byte "


class BadSnapshot(ValueError):
    """The bytes are damaged, or of a format or protocol that this release lacks."""


def decode(data: bytes, kind: Any, what: str = "body") -> Any:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadSnapshot(f"its {what} is damaged: {error}") from None


def _first_length(text: bytes | memoryview) -> int:
    """The length of the object that `text` starts with, if more follows it; else 0."""
    try:
        _skip(text)
    except (msgspec.DecodeError, RecursionError) as error:
        # msgspec has no other way to say where a value ends.
        if str(error).startswith(_TRAILING):
            return int(str(error)[len(_TRAILING) : -1]) - 1
    return 0


def is_read_in_parts(data: Sliceable) -> bool:
    """Never with a msgspec that words its error in another way."""
    return len(data) > WHOLE_BYTES and _first_length(b"{},") == 2


def split_array(data: Sliceable, start: int) -> Iterator[bytes]:
    """The objects of the array that opens at `start`, with little more than one in memory.

    Each has one byte before it: the JSON must be without spaces, as `PieceWriter` writes it.
    """
    window = memoryview(data[start : start + 2])
    while not bytes(window[:2]).startswith((b"]", b"[]")):
        if length := _first_length(window[1:]):
            yield bytes(window[1 : 1 + length])
            start, window = start + 1 + length, window[1 + length :]
        elif start + len(window) < len(data):
            window = memoryview(data[start : start + max(READ_BYTES, 2 * len(window))])
        else:
            raise BadSnapshot("its body is damaged: an array does not end")


def decode_array(data: Sliceable, kind: Any) -> Iterator[Any]:
    if is_read_in_parts(data):
        return (decode(item, kind) for item in split_array(data, 0))
    items: list[Any] = decode(data[:], list[kind])
    return iter(items)


class PieceWriter:
    """Writes one JSON object, a field at a time. The bytes are those of one call to msgspec."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._separator = b"{"

    def _name(self, name: str) -> None:
        self._buffer += self._separator + b'"%s":' % name.encode()
        self._separator = b","

    def _take(self) -> bytes:
        piece, self._buffer = bytes(self._buffer), bytearray()
        return piece

    def value(self, name: str, value: object) -> None:
        self._name(name)
        _encode_into(value, self._buffer, -1)

    def array(self, name: str, items: Iterable[object]) -> Iterator[bytes]:
        self._name(name)
        return self._collection(b"[]", items)

    def bare_array(self, items: Iterable[object]) -> Iterator[bytes]:
        """An array that stands alone, and not as a field."""
        yield from self._collection(b"[]", items)
        yield self._take()

    def numbers(self, name: str, items: Iterable[int]) -> Iterator[bytes]:
        """As `array`, but many to a call."""
        rest = iter(items)
        runs = iter(lambda: list(islice(rest, PIECE_ITEMS // 2)), [])
        return self.array(name, (msgspec.Raw(msgspec.json.encode(run)[1:-1]) for run in runs))

    def mapping(self, name: str, pairs: Iterable[tuple[str, object]]) -> Iterator[bytes]:
        self._name(name)
        return self._collection(b"{}", pairs)

    def _collection(self, brackets: bytes, items: Iterable[Any]) -> Iterator[bytes]:
        self._buffer += brackets[:1]
        keyed = brackets == b"{}"
        for count, item in enumerate(items):
            if len(self._buffer) >= PIECE_BYTES or count % PIECE_ITEMS == PIECE_ITEMS - 1:
                yield self._take()
            if count:
                self._buffer += b","
            if keyed:
                _encode_into(item[0], self._buffer, -1)
                self._buffer += b":"
            _encode_into(item[1] if keyed else item, self._buffer, -1)
        self._buffer += brackets[1:]

    def sorted_array(self, name: str, items: Iterable[Any], show: Any = iter) -> Iterator[bytes]:
        """`show` turns the sorted items into those to write."""
        runs, rest = [], iter(items)
        while run := sorted(islice(rest, 4 * PIECE_ITEMS)):
            runs.append(run)
            if len(run) >= PIECE_ITEMS:
                yield b""
        yield from self.array(name, show(merge(*runs)))

    def end(self) -> bytes:
        return self._take() + b"}"
