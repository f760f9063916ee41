"""How a room is laid out as a JetStream stream, and the questions that its leader answers."""

import asyncio
import re
from base64 import b64decode
from datetime import datetime
from typing import Any

from roomlog.bus import contract
from roomlog.bus.errors import LogBroken, LogUnreachable
from roomlog.bus.jetstream.client.connection import (
    API_SECONDS,
    MESSAGE_NOT_FOUND,
    STREAM_NAME_IN_USE,
    STREAM_NOT_FOUND,
    ApiError,
    NatsConnection,
)
from roomlog.bus.jetstream.client.transport import NatsTransport, version_in
from roomlog.protocol.entry import Entry

STREAM_PREFIX = "roomlog_"
FORMAT = "roomlog format 1"
IMPORTING = f"{FORMAT}, importing"
# The same layout. It makes the release that has only protocol 1 say "upgrade roomlog".
FORMAT_2 = "roomlog format 2"
# A server syncs all that it has queued before it answers any of it. Sent whole, a burst on a slow
# disk would time out, and so would everybody else's appends.
APPENDS_AT_ONCE = 128
_UPGRADE_SUBJECT = ".upgrade.entry"
# `ff` before the sender marks an upgrade entry. It is not UTF-8, so that release cannot read on.
_ORIGIN = re.compile(rb"Roomlog-Origin: (-?\d+):(ff)?([0-9a-f]*)\r\n")
_ADVICE = {  # by JetStream's error number
    10113: "; give each stream's size in the URL, as in ?max_bytes=1GB",
    10122: "; lower ?max_bytes=",
    10047: "; free some storage, or lower ?max_bytes= if it is set",
    10027: "; a room needs up to four: delete a room, or raise the account's `max_streams`",
}


def stream_config(name: str, subject: str, replicas: int, max_bytes: int = -1) -> dict[str, Any]:
    """Nothing is ever dropped: a stream that has reached `max_bytes` refuses what is new."""
    return {
        "name": name,
        "description": FORMAT,
        "subjects": [subject],
        "storage": "file",
        "retention": "limits",
        "discard": "new",
        "max_bytes": max_bytes,
        "num_replicas": replicas,
        "deny_delete": True,
        "allow_direct": False,
    }


def drops_when_full(wire: NatsTransport) -> bool:
    """Older servers undercount a message, let it past `max_bytes`, and then drop the oldest."""
    return not wire.remote and version_in(wire.info) < (2, 10, 5)


def origin_header(entry: Entry) -> bytes:
    sender = b"ff" * entry.upgrade + entry.sender.encode().hex().encode()
    return b"NATS/1.0\r\nRoomlog-Origin: %d:%b\r\n\r\n" % (entry.ts, sender)


def make_entry(position: int, subject: bytes, ts: int, headers: bytes, body: bytes) -> Entry:
    # A stream takes subjects of more than three tokens only during an import or an upgrade, so no
    # publisher can give an entry a time, a sender or the mark through this header.
    if headers and subject.count(b".") > 2 and (origin := _ORIGIN.search(headers)):
        if not subject.endswith(_UPGRADE_SUBJECT.encode()):
            ts = int(origin[1])
        return Entry(
            position, bytes.fromhex(origin[3].decode()).decode(), ts, body, bool(origin[2])
        )
    sender = subject.rpartition(b".")[2].decode(errors="replace")
    if not sender.isascii():  # the server's JSON replaces bad bytes too, but counts them otherwise
        sender = re.sub("\ufffd+", "\ufffd", sender)
    return Entry(position, sender, ts, body)


def microseconds(text: str) -> int:
    fraction = re.search(r"\.(\d+)", text)
    whole = datetime.fromisoformat(text).replace(microsecond=0)
    return int(whole.timestamp()) * 10**6 + (int(fraction[1][:6].ljust(6, "0")) if fraction else 0)


class Stream:
    """Makes JetStream API calls about one stream, and remembers which server leads it."""

    def __init__(self, connection: NatsConnection, name: str) -> None:
        self.connection = connection
        self.name = name
        self.leader: str | None = None  # the node that last answered as its leader

    async def call(
        self, verb: str, request: dict[str, Any] | None = None, seconds: float = API_SECONDS
    ) -> dict[str, Any] | None:
        """None if the stream, or the message asked for, does not exist."""
        try:
            return await self.connection.api(f"STREAM.{verb}.{self.name}", request, seconds)
        except ApiError as error:
            if error.number in (STREAM_NOT_FOUND, MESSAGE_NOT_FOUND):
                return None
            raise

    async def info(
        self, request: dict[str, Any] | None = None, seconds: float = API_SECONDS
    ) -> dict[str, Any] | None:
        """As its leader sees it: a replica without a leader answers too, and may be behind."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while True:
            info = await self.call("INFO", request, seconds)
            cluster = info and info.get("cluster")
            if not cluster or cluster.get("leader"):
                self.leader = cluster["leader"] if cluster else None
                return info
            if loop.time() >= deadline:
                if seconds >= API_SECONDS:
                    self.connection.try_another(self.connection.current)
                raise LogUnreachable(f"stream {self.name} at {self.connection.where} has no leader")
            await asyncio.sleep(0.1)

    async def create(self, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the stream's details, whoever made it first."""
        for _ in range(20):
            try:
                await self.call("CREATE", config)
            except ApiError as error:
                # A racing creator can also surface as "subjects overlap".
                if error.number != STREAM_NAME_IN_USE and await self.info() is None:
                    kind = LogUnreachable if error.passing else LogBroken
                    advice = _ADVICE.get(error.number, "")
                    raise kind(f"cannot create stream {self.name}: {error}{advice}") from None
            if info := await self.info():
                return info
            await asyncio.sleep(0.1)
        raise LogUnreachable(f"stream {self.name} was created but has not appeared")


class RoomStream(Stream):
    """The stream that holds one room's entries. An entry's position is its stream sequence."""

    def __init__(self, connection: NatsConnection, room: str) -> None:
        super().__init__(connection, STREAM_PREFIX + room)
        self.room = room
        self.upgrade_subject = f"roomlog.{room}{_UPGRADE_SUBJECT}"

    def config(self) -> dict[str, Any]:
        options, subject = self.connection.options, f"roomlog.{self.room}.*"
        return stream_config(self.name, subject, options.replicas, options.max_bytes)

    async def create(self, config: dict[str, Any]) -> dict[str, Any]:
        if self.connection.options.max_bytes > 0 and drops_when_full(await self.connection.wire()):
            raise LogBroken(
                f"NATS at {self.connection.where} would drop the oldest entries of a room that "
                "reaches max_bytes: upgrade it to 2.10.5 or later, or leave that option out"
            )
        return await super().create(config)

    def check_format(self, info: dict[str, Any]) -> None:
        description = info["config"].get("description", "")
        if description == IMPORTING:
            raise LogBroken(
                f"an import into room {self.room!r} is under way or was interrupted: wait for it, "
                "run it again, or delete the room"
            )
        if description not in (FORMAT, FORMAT_2) and description.startswith("roomlog format"):
            raise LogBroken(f"room {self.room!r} is stored in {description}: upgrade roomlog")
        subjects = set(info["config"].get("subjects") or ()) - {self.upgrade_subject}
        if subjects != set(self.config()["subjects"]):
            raise LogBroken(f"stream {self.name} is not a room: its subjects are someone else's")

    async def use_format_2(self, *, upgrading: bool = False) -> None:
        """Only while `upgrading` does the stream take the subject of an upgrade entry."""
        if (info := await self.info()) is None:
            raise contract.room_deleted(self.room)
        self.check_format(info)
        subjects = self.config()["subjects"] + [self.upgrade_subject] * upgrading
        config = info["config"] | {"description": FORMAT_2, "subjects": subjects}
        if config != info["config"] and await self.call("UPDATE", config, seconds=30) is None:
            raise contract.room_deleted(self.room)

    async def bounds(self, seconds: float = API_SECONDS) -> tuple[int, int]:
        """The first and last positions. Raises `HistoryChanged` if the stream is gone."""
        info = await self.info(seconds=seconds)
        if info is None:
            raise contract.room_deleted(self.room)
        self.check_format(info)
        return max(info["state"]["first_seq"], 1), info["state"]["last_seq"]

    async def entry(self, position: int, seconds: float = API_SECONDS) -> Entry | None:
        if not 1 <= position <= contract.MAX_POSITION:
            return None
        answer = await self.call("MSG.GET", {"seq": position}, seconds)
        if answer is None:
            return None
        stored = answer["message"]
        return make_entry(
            position,
            stored["subject"].encode(),
            microseconds(stored["time"]),
            b64decode(stored.get("hdrs") or ""),
            b64decode(stored.get("data") or ""),
        )
