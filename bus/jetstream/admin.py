"""Lists, deletes and imports the rooms of a NATS account."""

import asyncio
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from roomlog.bus import contract
from roomlog.bus.errors import LogBroken, RoomlogError
from roomlog.bus.jetstream.client.connection import NatsConnection, decode_reply
from roomlog.bus.jetstream.snapshots import SnapshotStream
from roomlog.bus.jetstream.stream import (
    APPENDS_AT_ONCE,
    FORMAT_2,
    IMPORTING,
    STREAM_PREFIX,
    RoomStream,
    origin_header,
)
from roomlog.bus.jetstream.values import ValueBucket
from roomlog.bus.value_store import Values
from roomlog.protocol.entry import Entry

_BATCH_SECONDS = 60.0


async def list_rooms(url: str) -> list[str]:
    names: list[str] = []
    async with NatsConnection(url) as connection:
        while True:
            request = {"subject": "roomlog.>", "offset": len(names)}
            page = await connection.api("STREAM.NAMES", request)
            names += page.get("streams") or ()
            if not page.get("streams") or len(names) >= page["total"]:
                break
    return [name.removeprefix(STREAM_PREFIX) for name in names if name.startswith(STREAM_PREFIX)]


async def delete_room(url: str, room: str) -> None:
    async with NatsConnection(url) as connection:
        stream = RoomStream(connection, room)
        info = await stream.info()
        if info and not _is_importing(info):
            stream.check_format(info)  # never delete a stream that only shares the name
        await delete_streams(stream)
        if info is None:
            raise contract.no_such_room(room, connection.where)


async def delete_streams(stream: RoomStream) -> None:
    if await stream.info():
        await stream.call("DELETE")
    await _delete_side_streams(stream)


async def _delete_side_streams(stream: RoomStream) -> None:
    for doomed in (*(SnapshotStream(stream, slot) for slot in contract.SLOTS), ValueBucket(stream)):
        if await doomed.info():
            await doomed.call("DELETE")


def _is_importing(info: dict[str, Any]) -> bool:
    return bool(info["config"].get("description") == IMPORTING)


async def import_entries(
    url: str,
    room: str,
    entries: Iterable[Entry],
    base: tuple[int, bytes] | None,
    protocol: int,
    values: Values,
) -> int:
    batches = contract.import_batches(entries)
    batch: list[Entry] | None = next(batches)
    async with NatsConnection(url) as connection:
        draft = _Draft(RoomStream(connection, room))
        await draft.begin()
        try:
            while batch:
                await draft.add(batch)
                if any(entry.upgrade for entry in batch):
                    protocol = 2
                batch = next(batches, None)
            bucket = ValueBucket(draft.stream)
            for ref, data in values:
                await bucket.put(ref, data)
            if base:
                await SnapshotStream(draft.stream, "base").save(*base)
        except Exception:
            with suppress(RoomlogError):  # it then stays marked as interrupted
                await draft.check_is_ours()
                await delete_streams(draft.stream)
            raise
        await draft.finish(protocol)
        return draft.last


class _Draft:
    """A room being imported. Until it is whole, its stream listens only on a random subject."""

    def __init__(self, stream: RoomStream) -> None:
        self.stream = stream
        self.last = 0
        self._subject = f"roomlog.{stream.room}.import.{os.urandom(8).hex()}"
        self._config = stream.config()

    async def begin(self) -> None:
        marks = {"description": IMPORTING, "subjects": [self._subject]}
        info = await self.stream.info()
        if info and not _is_importing(info):
            self.stream.check_format(info)
            if info["state"]["last_seq"]:
                raise contract.room_not_empty(self.stream.room)
            # Shut publishers out before looking again, so that no append is deleted unseen.
            closed = await self.stream.call("UPDATE", info["config"] | marks)
            if closed and closed["state"]["last_seq"]:
                await self.stream.call("UPDATE", info["config"])
                raise contract.room_not_empty(self.stream.room)
            replicas = max(info["config"]["num_replicas"], self._config["num_replicas"])
            self._config["num_replicas"] = replicas
            if self._config["max_bytes"] < 0:  # the account may require one
                self._config["max_bytes"] = info["config"]["max_bytes"]
        if info:  # one that has appeared since is somebody's new room
            await self.stream.call("DELETE")
        await self.stream.create(self._config | marks)
        await self.check_is_ours()
        await _delete_side_streams(self.stream)

    async def check_is_ours(self) -> None:
        info = await self.stream.info()
        if info is None or info["config"]["subjects"] != [self._subject]:
            raise contract.import_displaced(self.stream.room)

    async def add(self, batch: list[Entry]) -> None:
        # Before 2.10 a stream can only start at 1, so filler takes up the trimmed positions.
        first = batch[0].position
        filling = self.last + 1 < first
        while self.last + 1 < first:
            await self._publish([(b"", b"")] * min(APPENDS_AT_ONCE, first - 1 - self.last))
        messages = [(origin_header(entry), entry.body) for entry in batch]
        for start in range(0, len(messages), APPENDS_AT_ONCE):
            await self._publish(messages[start : start + APPENDS_AT_ONCE])
        if filling:
            await self.stream.call("PURGE", {"seq": first}, seconds=_BATCH_SECONDS)

    async def _publish(self, messages: list[tuple[bytes, bytes]]) -> None:
        wire = await self.stream.connection.wire()
        subject = self._subject.encode()
        replies = await asyncio.gather(
            *(wire.request(subject, body, _BATCH_SECONDS, head) for head, body in messages),
            return_exceptions=True,
        )
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
            self.last += 1
            if decode_reply(wire, reply)["seq"] != self.last:
                raise LogBroken(
                    f"the import into {self.stream.room!r} lost its order: run it again"
                )

    async def finish(self, protocol: int) -> None:
        if protocol > 1:
            self._config["description"] = FORMAT_2
        await self.check_is_ours()
        if await self.stream.call("UPDATE", self._config) is None:
            raise contract.import_displaced(self.stream.room)
