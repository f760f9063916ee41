"""What a client may post. The rules check no permissions, so every post is checked here."""

import asyncio
from contextlib import suppress

from msgspec.structs import asdict

from roomlog.bus.contract import MAX_BODY_BYTES
from roomlog.bus.errors import LogUnreachable, OutcomeUnknown, RoomlogError, ValueLost
from roomlog.bus.maintenance.retention import RUN_KEY, SETTING_KEY
from roomlog.bus.opening import check_sendable, check_stops_nobody
from roomlog.bus.values import Parts, split_body, store_for, with_values
from roomlog.gateway.credentials import Credential
from roomlog.gateway.http.problems import Problem, outcome_unknown
from roomlog.gateway.limits.clients import Client
from roomlog.gateway.rooms.hosted_room import HostedRoom
from roomlog.protocol.codec import InvalidMessage, NeedsUpgrade, decode, encode
from roomlog.protocol.messages import (
    MAX_MESSAGE_BYTES,
    MAX_SECONDS,
    BarrierResolve,
    LeaseLimit,
    LeaseRevoke,
    RecordPut,
    RoomOpen,
    RoomUpgrade,
    TaskCancel,
    TaskDismiss,
    TaskFail,
    TaskRetry,
)
from roomlog.protocol.verdicts import Verdict

# Not `task.signal`: an approver or a sibling task needs no power over the room to send one.
_OPERATORS_ONLY = (TaskRetry, TaskDismiss, LeaseLimit, LeaseRevoke, BarrierResolve, RoomUpgrade)


def check_may_write(credential: Credential) -> None:
    if credential.role == "observer":
        detail = f"{credential.agent} is an observer, and posting takes a member's credential"
        raise Problem("forbidden", detail)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Problem("too_large", f"a message may have {limit:,} bytes; nothing was stored")


def _check_settings(agent: str, opening: RoomOpen) -> None:
    """Settings last for the room's life, and bind everyone who joins it."""
    most = RoomOpen(protocol=opening.protocol)
    ranges: list[tuple[str, float, float, float]] = [
        ("heartbeat_seconds", opening.heartbeat_seconds, 0.1, 3600),
        ("remember_seconds", opening.remember_seconds, 60, MAX_SECONDS),
        ("max_bytes", opening.max_bytes, 16 * 2**20, most.max_bytes),
        *(
            (f"limits.{name}", value, 1000, getattr(most.limits, name))
            for name, value in asdict(opening.limits).items()
        ),
    ]
    for name, value, low, high in ranges:
        if not low <= value <= high:
            raise Problem(
                "forbidden",
                f"{agent} is a member, and opening a room with {name} outside {low:,} to {high:,} "
                "takes an operator's credential",
            )


class Post:
    """A body that its sender's role allows, as far as that can be told without the room.

    It is read with the rules' own decoder, so no spelling means one thing here and another there.
    A `raw` one need not be a message: a log stores anything, and the rules refuse it by name.
    """

    def __init__(self, sender: Credential, body: bytes, limit: int, *, raw: bool = False) -> None:
        self.body = body
        self.raw = raw
        self.opens = False
        self.parts: Parts | None = None
        self.must_own: str | None = None  # a task that the sender must have announced
        check_size(len(body), MAX_BODY_BYTES if raw and limit == MAX_MESSAGE_BYTES else limit)
        check_may_write(sender)
        try:
            if not raw:
                body, _ = self.parts = split_body(body)
                check_size(len(body), MAX_MESSAGE_BYTES)
            message = decode(body)
        except InvalidMessage as error:
            if raw:
                return
            code = "too_large" if len(body) > MAX_MESSAGE_BYTES else error.code
            raise Problem(code, f"the message was not stored: {error}") from None
        self.opens = isinstance(message, RoomOpen)
        if sender.role == "operator":
            return
        if isinstance(message, _OPERATORS_ONLY):
            kind = message.__struct_config__.tag
            detail = f"{sender.agent} is a member, and {kind} takes an operator's credential"
            raise Problem("forbidden", detail)
        if isinstance(message, RecordPut) and message.key in (SETTING_KEY, RUN_KEY):
            detail = f"{sender.agent} is a member, and retention takes an operator's credential"
            raise Problem("forbidden", detail)
        if isinstance(message, RoomOpen):
            _check_settings(sender.agent, message)
        if isinstance(message, TaskCancel):
            self.must_own = message.task_id

    @classmethod
    async def read(cls, sender: Credential, body: bytes, limit: int) -> "Post":
        """Like the constructor, but a long body is read in a thread."""
        if len(body) > MAX_MESSAGE_BYTES:
            return await asyncio.to_thread(cls, sender, body, limit)
        return cls(sender, body, limit)


class Poster:
    """Sends one client's messages to a room, each at most once.

    Posts may overlap, and go out in the order of the calls.
    """

    def __init__(self, client: Client, room: HostedRoom) -> None:
        self._client = client
        self._agent = client.credential.agent
        self._room = room
        self._turn = asyncio.Lock()
        self._appending = 0
        self._all_stored = asyncio.Event()

    async def post(self, post: Post, *, full: bool = True) -> Verdict:
        """Its verdict: if `full`, with large values in place of their refs."""
        folded = self._room.position
        position = await self.append(post)
        if position <= folded:  # what we hold there is an older log's, however alike it looks
            raise outcome_unknown("the room's log was recreated or rolled back")
        verdict = await self._room.verdict_on(position, self._agent, post.body)
        return await self._with_values(verdict) if full else verdict

    async def _with_values(self, verdict: Verdict) -> Verdict:
        """A task whose value is lost is parked, since its worker could only let it lapse."""
        try:
            return await with_values(self._room.log, verdict, raw=True)
        except ValueLost as error:
            if verdict.token is not None and verdict.task_id is not None:
                park = TaskFail(token=verdict.token, error=str(error), park=True)
                with suppress(RoomlogError):
                    await self._room.log.append(self._agent, encode(park))
            raise Problem("value_lost", str(error), id=verdict.id) from None
        except RoomlogError:
            cause = f"the log took it as {verdict.id}, but its values could not be read"
            raise outcome_unknown(cause, id=verdict.id) from None

    async def append(self, post: Post) -> int:
        """One append, never repeated: only the sender knows whether a second copy is safe."""
        async with self._turn:
            if post.must_own is not None:
                await self._check_producer(post.must_own)
            await self._check_protocol(post)
            self._client.check()
        self._appending += 1
        try:
            return await self._room.log.append(self._agent, post.body)
        except ValueError:  # from a NATS server whose max_payload is below our own limit
            detail = f"the log takes no message of {len(post.body):,} bytes; nothing was stored"
            raise Problem("too_large", detail) from None
        finally:
            self._appending -= 1
            if not self._appending:
                self._all_stored.set()

    async def _check_protocol(self, post: Post) -> None:
        room = self._room
        try:
            check_stops_nobody(room.reader.state, post.body)
            if post.raw:  # its sender runs the rules, and opens the room itself
                return
            if not room.position and not post.opens:
                await room.open_if_empty(self._agent)
            if len(post.body) > MAX_MESSAGE_BYTES and room.reader.state.protocol == 1:
                await room.catch_up()
                if room.reader.state.protocol == 1:
                    try:
                        check_sendable(room.reader.state, post.body)
                    except InvalidMessage as error:
                        raise Problem("too_large", f"the message was not stored: {error}") from None
            await self._store_value(post)
            try:
                check_sendable(room.reader.state, post.body)
            except NeedsUpgrade:
                await room.catch_up()  # it may have been upgraded a moment ago
                check_sendable(room.reader.state, post.body)
        except InvalidMessage as error:
            needs = {"needs_protocol": 2} if isinstance(error, NeedsUpgrade) else {}
            raise Problem(error.code, f"the message was not stored: {error}", **needs) from None

    async def _store_value(self, post: Post) -> None:
        room = self._room
        try:
            post.body = await store_for(room.log, room.reader.state, post.body, post.parts)
        except OutcomeUnknown as error:  # of the value; the message has not been sent
            raise LogUnreachable(str(error)) from None

    async def _check_producer(self, task_id: str) -> None:
        if self._appending:  # the announcement may be among those
            self._all_stored.clear()
            await self._all_stored.wait()
        await self._room.catch_up()
        task = self._room.reader.state.tasks.get(task_id)
        if task is None or task.producer != self._agent:
            raise Problem(
                "forbidden",
                f"{self._agent} did not announce task {task_id!r}, so task.cancel takes an "
                "operator's credential",
            )
