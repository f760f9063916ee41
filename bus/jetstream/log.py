"""A room's log on NATS JetStream: one server, or a cluster."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from typing import Self

from roomlog.bus import contract, pacing
from roomlog.bus.errors import HistoryChanged, LogBroken, LogUnreachable, OutcomeUnknown, Trimmed
from roomlog.bus.jetstream.client.connection import (
    API_SECONDS,
    ApiError,
    NatsConnection,
    NoResponders,
    decode_reply,
)
from roomlog.bus.jetstream.client.transport import NatsTransport, Reply, version_in
from roomlog.bus.jetstream.consumer import Consumer, ConsumerRefused
from roomlog.bus.jetstream.leader_watch import ElectionWatch
from roomlog.bus.jetstream.snapshots import SnapshotStream
from roomlog.bus.jetstream.stream import APPENDS_AT_ONCE, RoomStream, origin_header
from roomlog.bus.jetstream.values import ValueBucket
from roomlog.bus.stored import StoredLog
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.packing import Sliceable

_APPEND_SECONDS = 5.0
_RETRY_SECONDS = 0.1
_POLL_SECONDS = 0.05
_REFUSED_SECONDS = 5.0  # how long a follower polls before it asks for a consumer again
# A leader that was just elected may not have applied everything yet, and says it is missing.
_CONFIRM_SECONDS = 3.0
_ASKED_AT_ONCE = 16
_DOUBTED = 16  # so many entries after an outage or an election are the leader's word
_DIVERGES = (
    "room %s is replicated by nats-server %s, whose replicas can diverge when a leader is lost, "
    "and then two agents can hold one lease; upgrade the servers"
)
_NO_CONSUMER = (
    "room %s is read without a consumer, which is much slower (%s); each reader needs one, so "
    "raise that limit on the server, account or stream"
)


class JetStreamLog(StoredLog):
    """A `Log` on one JetStream stream. It owns the connection, and a consumer for each follower.

    Appends carry no `Nats-Msg-Id` or expected sequence: publishes that the server rejects can leave
    replicas that disagree. The rules deduplicate instead.
    """

    def __init__(self, connection: NatsConnection, room: str) -> None:
        self.room = room
        self.connection = connection
        self.stream = RoomStream(connection, room)
        self._values = ValueBucket(self.stream)
        self._elections = ElectionWatch(self.stream)
        self._prefix = f"roomlog.{room}.".encode()
        self._window = asyncio.Semaphore(APPENDS_AT_ONCE)
        self._unanswered = 0  # appends so far whose outcome is unknown
        self._warned = False

    @classmethod
    async def open(cls, url: str, room: str, *, create: bool = True) -> Self:
        log = cls(NatsConnection(url), room)
        try:
            info = await log.stream.info()
            if info is None and not create:
                raise contract.no_such_room(room, log.connection.where)
            info = info or await log.stream.create(log.stream.config())
            log.stream.check_format(info)
            server = (await log.connection.wire()).info
            log.leader = log.stream.leader
            log.replicated = info["config"]["num_replicas"] > 1
            if log.replicated and version_in(server) < contract.SOUND_CLUSTERS_FROM:
                log.may_diverge = True
                logging.getLogger("roomlog").warning(_DIVERGES, room, server.get("version"))
        except BaseException:
            await log.close()
            raise
        return log

    async def _ready_wire(self) -> NatsTransport:
        wire = await self.connection.wire()
        if wire.backed_up:
            loop = asyncio.get_running_loop()
            deadline = loop.time() + _APPEND_SECONDS
            await asyncio.sleep(0)
            while wire.congested and not wire.closed and loop.time() < deadline:
                await asyncio.sleep(0.002)
            if wire.congested or wire.closed:
                raise LogUnreachable(f"NATS at {wire.server} is not taking what is sent to it")
        return wire

    async def send(self, sender: str, body: bytes) -> None:
        contract.check_append(sender, body)
        wire = self.connection.current
        if wire is None or wire.closed or wire.backed_up:
            wire = await self._ready_wire()
        wire.publish(self._prefix + sender.encode(), body)

    async def append(self, sender: str, body: bytes) -> int:
        contract.check_append(sender, body)
        return await self._store(self._prefix + sender.encode(), body)

    async def append_upgrade(self, sender: str, body: bytes) -> int:
        contract.check_append(sender, body)
        subject = self.stream.upgrade_subject.encode()
        headers = origin_header(Entry(0, sender, 0, body, upgrade=True))
        deadline = asyncio.get_running_loop().time() + _APPEND_SECONDS
        while True:
            # First, so that an older reader which trips on the entry is told why as it reconnects.
            await self.stream.use_format_2(upgrading=True)
            try:
                return await self._store(subject, body, headers)
            except LogUnreachable:  # the subject is new to this server, or another run closed it
                if asyncio.get_running_loop().time() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    async def finish_upgrade(self) -> None:
        await self.stream.use_format_2()

    async def _publish(
        self, subject: bytes, body: bytes, headers: bytes
    ) -> tuple[NatsTransport, Reply]:
        """A burst waits here in order. Each append is timed from when it is sent."""
        wire, unanswered = await self._ready_wire(), self._unanswered
        async with self._window:
            wire = self.connection.current or wire  # it may have left a server in lame duck mode
            if wire.closed or self._unanswered > unanswered:
                cause = wire.cause if wire.closed else "earlier appends got no answer"
                raise LogUnreachable(f"nothing was sent to NATS at {wire.server}: {cause}")
            answer = wire.request(subject, body, _APPEND_SECONDS, headers)
            if wire.clustered:
                answer = self._elections.unless_replaced(self._leave_if_silent(wire, answer))
            try:
                return wire, await answer
            except OutcomeUnknown:
                self._unanswered += 1
                raise

    async def _store(self, subject: bytes, body: bytes, headers: bytes = b"") -> int:
        wire, reply = await self._publish(subject, body, headers)
        try:
            stored = decode_reply(wire, reply)
        except NoResponders:
            await self._check(None)
            raise LogUnreachable(f"room {self.room!r} had no leader: try again") from None
        except ApiError as error:
            if error.full or not error.passing or "maximum" in str(error):
                raise LogUnreachable(f"{error}; check its storage and limits") from None
            raise OutcomeUnknown(str(error)) from None
        # Subjects cross a leaf node's link, so a stream on the other side may answer first.
        if wire.domain and stored.get("domain") != wire.domain:
            raise LogBroken(
                f"room {self.room!r} is in JetStream domain {wire.domain!r} and also in "
                f"{stored.get('domain', '')!r}, and each stores the other's entries: delete one, "
                "and give every agent the same ?domain="
            )
        return int(stored["seq"])

    async def _leave_if_silent(self, wire: NatsTransport, answer: Awaitable[Reply]) -> Reply:
        """A leader that is cut off goes on answering questions for a while, but stores nothing."""
        try:
            return await answer
        except OutcomeUnknown:
            self.connection.try_another(wire)
            raise

    async def first_position(self) -> int:
        return (await self._check(None))[0]

    async def last_position(self) -> int:
        return (await self._check(None))[1]

    async def read(self, after: int, limit: int) -> list[Entry]:
        contract.check_read(after, limit)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + API_SECONDS
        while True:
            first, last = await self._check(None)
            if after + 1 < first:
                raise Trimmed(first)
            if after >= last:
                return []
            if entries := await self._fetch(after + 1, min(limit, last - after)):
                return entries
            if loop.time() >= deadline:
                raise LogUnreachable(f"cannot read room {self.room!r} after {message_id(after)}")
            await self._check_next(after + 1, first, last)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _fetch(self, start: int, count: int) -> list[Entry]:
        if count <= contract.FEW_ENTRIES:  # which is also cheaper than making a consumer
            return await self._fetch_singly(start, count)
        entries: list[Entry] = []
        size = 0
        try:
            with await Consumer.open(self.stream, start, count) as consumer:
                while len(entries) < count and size < contract.BATCH_BYTES:
                    if not (batch := await consumer.take()):
                        break
                    entries += batch
                    size += sum(len(entry.body) for entry in batch)
        except LogUnreachable as error:
            self._warn_if_refused(error)
            return entries or await self._fetch_singly(start, count)
        return entries

    def _warn_if_refused(self, error: LogUnreachable) -> None:
        if isinstance(error, ConsumerRefused) and not self._warned:
            self._warned = True
            logging.getLogger("roomlog").warning(_NO_CONSUMER, self.room, error)

    async def _fetch_singly(self, start: int, count: int) -> list[Entry]:
        """Slow, but it needs only the stream's leader; a consumer needs the cluster's as well."""
        entries: list[Entry] = []
        size = 0
        end = start + min(count, contract.BATCH_ENTRIES)
        while (at := start + len(entries)) < end and size < contract.BATCH_BYTES:
            asked = map(self.stream.entry, range(at, min(at + _ASKED_AT_ONCE, end)))
            for entry in await asyncio.gather(*asked, return_exceptions=True):
                if isinstance(entry, BaseException):
                    raise entry
                if entry is None:
                    return entries
                entries.append(entry)
                size += len(entry.body)
        return entries

    async def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        troubled, delay = False, 0.0
        while True:
            try:
                first, last = await self._check(last_seen)
                start = last_seen.position + 1 if last_seen else 1
                await self._check_next(start, first, last)
                leader = self.stream.leader
                # It starts at the last entry seen, in case history changed since that check.
                with _opening(self.stream, max(start - 1, 1), delay) as opening:
                    # A cluster that has lost a node takes appends long before it makes consumers.
                    while troubled and not opening.done():
                        # A little at a time: the consumer is far quicker, as soon as it is there.
                        count = min(max(last + 1 - start, 1), 2 * _ASKED_AT_ONCE)
                        if batch := await self._fetch_singly(start, count):
                            last = (await self._check(last_seen))[1]
                            last_seen, start = batch[-1], batch[-1].position + 1
                            yield batch
                        else:
                            await asyncio.wait([opening], timeout=_POLL_SECONDS)
                    consumer, anchor, behind, delay = await opening, last_seen, False, 0
                    doubted_until = start + _DOUBTED if troubled else 0
                    while True:
                        batch = await consumer.take()
                        if not batch:
                            # A consumer on a replica that is cut off stays healthy, and empty.
                            if behind:
                                break
                            seen = last_seen.position if last_seen else 0
                            behind = (await self._check(None))[1] != seen
                            if self.stream.leader != leader:
                                leader, doubted_until = self.stream.leader, seen + 1 + _DOUBTED
                            continue
                        behind = False
                        if anchor:
                            del batch[: anchor.position - batch[0].position]  # read meanwhile
                            if not batch:
                                continue
                            if batch.pop(0) != anchor:
                                break
                        anchor = None
                        if batch:
                            if batch[0].position < doubted_until and consumer.wire.clustered:
                                await self._confirm(batch, doubted_until)
                            last_seen = batch[-1]
                            yield batch
            except LogUnreachable as error:
                self.connection.check_open()
                self._warn_if_refused(error)
                troubled = True
                delay = _REFUSED_SECONDS if isinstance(error, ConsumerRefused) else 0
            await asyncio.sleep(_RETRY_SECONDS)

    async def _confirm(self, batch: list[Entry], end: int) -> None:
        """Put the leader's entries before `end` in place of a replica's.

        Just after an election, a 2.9 replica can serve what the old leader never committed.
        """
        count = min(len(batch), end - batch[0].position)
        if len(true := await self._fetch_singly(batch[0].position, count)) < count:
            raise LogUnreachable(f"a replica of room {self.room!r} is ahead of its leader")
        batch[:count] = true

    async def _check(self, last_seen: Entry | None) -> tuple[int, int]:
        """The first and last positions, once the leader confirms that `last_seen` is in the log."""
        loop = asyncio.get_running_loop()
        deadline = None
        while True:
            try:
                return await self._check_once(last_seen)
            except HistoryChanged:
                deadline = deadline or loop.time() + _CONFIRM_SECONDS
                wire = self.connection.current
                if not (wire and wire.clustered) or loop.time() >= deadline:
                    raise
            await asyncio.sleep(0.25)

    async def _check_once(self, last_seen: Entry | None) -> tuple[int, int]:
        found = last_seen and await self.stream.entry(last_seen.position)
        first, last = await self.stream.bounds()
        self.leader = self.stream.leader
        if last_seen and found != last_seen:
            if last_seen.position < first:
                raise Trimmed(first)
            raise contract.history_changed(self.room, last_seen)
        return first, last

    async def _check_next(self, position: int, first: int, last: int) -> None:
        """Raise if `position` can never be read."""
        if position < first:
            raise Trimmed(first)
        if position <= last and await self.stream.entry(position) is None:
            if (await self.connection.wire()).clustered:
                await asyncio.sleep(_CONFIRM_SECONDS)
            first, last = await self._check(None)
            if position < first:
                raise Trimmed(first)
            if position > last or await self.stream.entry(position):
                return
            raise LogBroken(
                f"room {self.room!r} lacks {message_id(position)}: a client removed it from stream "
                f"{self.stream.name}, or a server before 2.10 did at the account's storage limit; "
                "restore a backup, or import what `roomlog export` can still read into a new room"
            )

    @property
    def values(self) -> ValueBucket:
        return self._values

    async def load_slot(self, slot: contract.Slot) -> bytes | None:
        found = await SnapshotStream(self.stream, slot).load()
        return None if found is None else await pacing.whole(found)

    async def save_slot(self, slot: contract.Slot, position: int, snapshot: bytes) -> None:
        await SnapshotStream(self.stream, slot).save(position, snapshot)

    async def _load_spooled(self, *, base: bool) -> Sliceable | None:
        return await SnapshotStream(self.stream, "base" if base else "newest").load()

    async def _save_spooled(self, position: int, snapshot: Sliceable) -> None:
        await SnapshotStream(self.stream).save(position, snapshot)

    async def trim(self, before: int, protocol: int = 1) -> None:
        first, last = await self._check(None)
        contract.check_trim(before, last)
        if before > first:  # and so above 1, which a server would take to mean "everything"
            if protocol > 1:
                await self.stream.use_format_2()
            await self.stream.call("PURGE", {"seq": before}, seconds=60)

    async def close(self) -> None:
        await self._elections.close()
        await self.connection.close()


@contextmanager
def _opening(stream: RoomStream, start: int, delay: float) -> Iterator[asyncio.Task[Consumer]]:
    """`Consumer.open` in the background, after `delay`. It is closed with the block."""

    async def open_later() -> Consumer:
        await asyncio.sleep(delay)
        return await Consumer.open(stream, start)

    def close(opening: asyncio.Task[Consumer]) -> None:
        if not opening.cancelled() and opening.exception() is None:
            opening.result().close()

    opening = asyncio.create_task(open_later())
    try:
        yield opening
    finally:
        if opening.cancel():
            opening.add_done_callback(close)
        else:
            close(opening)
