"""A room's snapshots, in a stream for each slot.

Every save writes chunks and then a manifest under subjects that nobody else uses. All writers rank
snapshots alike and purge only those below a complete one, so racing writers need no
compare-and-set, and a dead writer's chunks go with the next save. (JetStream's object store leaks
chunks when writers race.) A save that fails takes its chunks back, and one that finds the store
full first clears away the unfinished saves of others.
"""

import asyncio
import os
from base64 import b64decode
from contextlib import suppress
from typing import NamedTuple

import msgspec

from roomlog.bus import contract
from roomlog.bus.errors import LogUnreachable, RoomlogError, StoreFull
from roomlog.bus.jetstream.client.connection import API_SECONDS, ApiError, decode_reply
from roomlog.bus.jetstream.client.transport import version_in
from roomlog.bus.jetstream.stream import RoomStream, Stream, stream_config
from roomlog.bus.spool import Spool
from roomlog.protocol.packing import Sliceable

_CHUNK_BYTES = 512 * 1024
_NO_ENTRY = "none"
_MAX_UNFINISHED = 4  # more than race in practice: beyond that, writers are dying one after another
_CLEAN_UP_SECONDS = 3.0
_FAMILIES = {"newest": "roomlog-snapshots", "base": "roomlog-base"}


class _Manifest(msgspec.Struct):
    chunks: list[int]  # their places in the stream


class _Name(NamedTuple):
    position: int
    serial: int  # the stream's length when the save began: of two at one position, the later wins
    nonce: str
    fingerprint: str  # of the room's entry at `position`


class SnapshotStream(Stream):
    """Owns the stream of one snapshot slot. A snapshot counts only once its manifest is stored."""

    def __init__(self, room: RoomStream, slot: contract.Slot = "newest") -> None:
        super().__init__(room.connection, f"{_FAMILIES[slot]}_{room.room}")
        self._room = room
        self._slot = slot
        self._prefix = f"{_FAMILIES[slot]}.{room.room}"

    def _subject(self, name: _Name, part: str) -> str:
        return ".".join([self._prefix, *map(str, name), part])

    async def load(self) -> Sliceable | None:
        tried = None
        for _ in range(10):
            _, complete = await self._list()
            best = complete[0] if len(complete) == 1 else await self._best(complete)
            if best is None or best == tried:
                return None
            if (snapshot := await self._download(best)) is not None:
                return snapshot
            tried = best  # replaced while it was being read, or else damaged
        raise LogUnreachable(f"the snapshots of room {self._room.room!r} keep changing")

    async def _download(self, name: _Name) -> Sliceable | None:
        found = await self.call("MSG.GET", {"last_by_subj": self._subject(name, "manifest")})
        if found is None:
            return None
        try:
            manifest = msgspec.json.decode(
                b64decode(found["message"].get("data") or ""), type=_Manifest
            )
        except (msgspec.DecodeError, UnicodeError):
            return None
        whole = Spool()
        for place in manifest.chunks:
            found = await self.call("MSG.GET", {"seq": place})
            if found is None or found["message"]["subject"] != self._subject(name, "chunk"):
                return None
            whole.write(b64decode(found["message"].get("data") or ""))
        return whole.finish()

    async def save(self, position: int, snapshot: Sliceable) -> None:
        info = await self.info()
        if info is None:
            room = await self._room.info()
            if room is None:
                raise contract.room_deleted(self._room.room)
            limits = room["config"]["num_replicas"], room["config"]["max_bytes"]
            info = await self.create(stream_config(self.name, f"{self._prefix}.>", *limits))
        fingerprint = await self._fingerprint(position)
        name = _Name(position, info["state"]["last_seq"], os.urandom(8).hex(), fingerprint)
        names, complete = await self._list()
        if await self._best([name, *complete]) != name:
            return
        if len(names) - len(complete) > _MAX_UNFINISHED:
            await self._drop_unfinished(keep=_MAX_UNFINISHED)
        try:
            await self._upload(name, snapshot)
        except StoreFull:
            if not await self._make_room() and len(names) == len(complete):
                raise
            await self._upload(name, snapshot)
        await self._prune()

    async def _upload(self, name: _Name, snapshot: Sliceable) -> None:
        size = min(_CHUNK_BYTES, (await self.connection.wire()).max_payload)
        may_be_complete = False
        try:
            chunks = [
                await self._put(self._subject(name, "chunk"), snapshot[start : start + size])
                for start in range(0, len(snapshot), size)
            ]
            if chunks and await self.call("MSG.GET", {"seq": chunks[0]}) is None:
                await self._drop(name)  # another writer took it for dead, or has outranked it
                return
            may_be_complete = True
            await self._put(self._subject(name, "manifest"), msgspec.json.encode(_Manifest(chunks)))
        except (RoomlogError, asyncio.CancelledError) as error:
            # If an unanswered manifest landed, the snapshot before it may be gone already.
            if not may_be_complete or isinstance(error, StoreFull):
                with suppress(RoomlogError, TimeoutError):
                    async with asyncio.timeout(_CLEAN_UP_SECONDS):
                        # A purge could overtake a chunk that is on its way; a publish cannot.
                        with suppress(StoreFull):
                            await self._put(self._subject(name, "chunk"), b"")
                        await self._take_back(name, isinstance(error, StoreFull))
            raise

    async def _take_back(self, name: _Name, full: bool) -> None:
        # nats-server 2.9.10 goes on counting what a filtered purge removes, until it restarts.
        old = version_in((await self.connection.wire()).info) < (2, 10)
        if full and old and (self._slot == "newest" or not (await self._list())[1]):
            await self.call("PURGE")
        else:
            await self._drop(name)

    async def _put(self, subject: str, data: bytes) -> int:
        wire = await self.connection.wire()
        reply = await wire.request(subject.encode(), data, API_SECONDS)
        try:
            return int(decode_reply(wire, reply)["seq"])
        except ApiError as error:
            if error.full:
                raise StoreFull(f"{error}; its store has no room for a snapshot") from None
            raise

    async def _make_room(self) -> bool:
        """Drop what nothing relies on: unfinished saves, and for a base the cache too."""
        dropped = await self._drop_unfinished()
        if self._slot == "base":
            purged = await SnapshotStream(self._room).call("PURGE")
            dropped |= bool(purged and purged.get("purged"))
        return dropped

    async def _drop_unfinished(self, keep: int = 0) -> bool:
        names, complete = await self._list()
        latest_first = sorted(set(names) - set(complete), key=lambda name: -name.serial)
        for name in latest_first[keep:]:
            await self._drop(name)
        return len(latest_first) > keep

    async def _drop(self, name: _Name) -> None:
        await self.call("PURGE", {"filter": self._subject(name, "*")})

    async def _prune(self) -> None:
        names, complete = await self._list()
        ranks = {name: await self._rank(name) for name in names}
        best = max((ranks[name] for name in complete), default=None)
        for name in names:
            if best and ranks[name] < best:
                await self._drop(name)

    async def _list(self) -> tuple[list[_Name], list[_Name]]:
        """Every snapshot that has been begun, and those that are complete."""
        info = await self.info({"subjects_filter": f"{self._prefix}.>"})
        names: dict[_Name, bool] = {}
        for subject in (info and info["state"].get("subjects")) or ():
            match subject.split(".")[2:]:
                case [at, serial, nonce, fingerprint, part] if (at + serial).isdecimal():
                    name = _Name(int(at), int(serial), nonce, fingerprint)
                    names[name] = names.get(name, False) or part == "manifest"
        return list(names), [name for name, complete in names.items() if complete]

    async def _best(self, names: list[_Name]) -> _Name | None:
        ranks = {name: await self._rank(name) for name in names}
        return max(names, key=ranks.__getitem__, default=None)

    async def _rank(self, name: _Name) -> tuple[int, int, str]:
        """Its position counts only while the entry that it was taken at is in the log."""
        standing = _NO_ENTRY != name.fingerprint == await self._fingerprint(name.position)
        return name.position if standing else 0, name.serial, name.nonce

    async def _fingerprint(self, position: int) -> str:
        entry = await self._room.entry(position)
        return entry.fingerprint if entry else _NO_ENTRY
