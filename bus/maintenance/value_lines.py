"""The lines of an export that hold large values (rule X2)."""

from binascii import a2b_base64, b2a_base64
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import BinaryIO

import msgspec

from roomlog.bus.log import Log
from roomlog.bus.values import Value, fetch_all
from roomlog.protocol.messages import Ref

MARK = b'{"stored":'


class _Line(msgspec.Struct):
    stored: Ref
    value: msgspec.Raw = msgspec.Raw()
    raw: str | None = None


def opening_of(ref: Ref) -> bytes:
    return MARK + msgspec.json.encode(ref)


def read_value(line: bytes) -> Value:
    try:
        fields = msgspec.json.decode(line, type=_Line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not a stored value: {error}") from None
    value = Value.of(bytes(fields.value) if fields.raw is None else a2b_base64(fields.raw))
    if value.ref != fields.stored:
        raise ValueError("its value does not match its hash; remove the line to go on without it")
    return value


class ValueLines:
    """Makes the line of each value once. A lost value is logged, and has no line."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._done: set[Ref] = set()

    async def of(self, refs: Iterable[Ref]) -> AsyncIterator[tuple[Ref, bytes | None]]:
        for ref in refs:
            if ref not in self._done:
                self._done.add(ref)
                data = (await fetch_all(self._log, [ref], lenient=True)).get(ref)
                yield ref, data and _line(ref, data)


def _line(ref: Ref, data: bytes) -> bytes:
    if b"\n" in data or b"\r" in data or data[:1].isspace() or data[-1:].isspace():
        return b'%b,"raw":"%b"}' % (opening_of(ref), b2a_base64(data, newline=False))
    return b'%b,"value":%b}' % (opening_of(ref), data)


class ImportedValues:
    """Keeps an import's values in `file`, until its entries are stored."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._refs: dict[Ref, None] = {}

    def add(self, value: Value) -> None:
        if value.ref not in self._refs:
            self._refs[value.ref] = None
            self._file.write(value.data)

    def __contains__(self, ref: Ref) -> bool:
        return ref in self._refs

    def __iter__(self) -> Iterator[tuple[Ref, bytes]]:
        self._file.seek(0)
        for ref in self._refs:
            yield ref, self._file.read(ref.size)
