"""Users' arrays and objects stay encoded in the state: decoded, they can be 25 times as large."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
from msgspec.structs import force_setattr

if TYPE_CHECKING:
    Packed = Any
else:
    Packed = msgspec.Raw  # as a field's type, it makes a snapshot's decoder leave the value alone

LARGE_BYTES = 1024

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


class Sliceable(Protocol):
    """Bytes, or something that reads them from a file when it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> bytes: ...


class Span:
    """A part of a `Sliceable`, not yet read. In a packed field, it is the value's JSON."""

    __slots__ = ("_length", "_source", "_start")

    def __init__(self, source: Sliceable, start: int, length: int) -> None:
        self._source, self._start, self._length = source, start, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice, /) -> bytes:
        start, stop, _ = part.indices(self._length)
        return self._source[self._start + start : self._start + stop]

    def __reduce__(self) -> Any:
        return Span, (self[:], 0, self._length)  # an open file cannot be copied or pickled


def pack(value: Any) -> Packed:
    """An array or object as its JSON; any other value as itself. Either encodes as the value."""
    kind = type(value)
    if kind is dict or kind is list:
        return msgspec.Raw(_encode(value))
    if kind is msgspec.Raw:  # a view into a snapshot, all of which it would keep in memory
        return value.copy() if memoryview(value)[0] in b"[{" else _decode(value)
    return value


def unpack(value: Packed) -> Any:
    kind = type(value)
    return _decode(value) if kind is msgspec.Raw else _decode(value[:]) if kind is Span else value


def move_out(holder: msgspec.Struct, field: str, keep: Callable[[bytes], Span]) -> None:
    """If the value in a packed `field` is large, leave its JSON with `keep` instead."""
    value = getattr(holder, field)
    if type(value) in (str, msgspec.Raw) and len(value) > LARGE_BYTES:
        force_setattr(holder, field, keep(_encode(value)))


def in_memory(value: Packed) -> Packed:
    """A packed value as it was before any `move_out`."""
    return pack(msgspec.Raw(value[:])) if type(value) is Span else value


def unpacked(field: str) -> Any:
    """A property for the value in a packed `field`. Each read decodes it afresh."""
    return property(
        lambda self: unpack(getattr(self, field)),
        lambda self, value: setattr(self, field, pack(value)),
    )
