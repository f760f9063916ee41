"""Notices a step that is replayed for other arguments than it ran with.

A step's `started` message carries a digest of the arguments as its result. Protocol 2's state keeps
it, so a replay does no I/O and wins the races that it won before. Protocol 1's has only a step's
latest message, so there the digest is read back from the log.
"""

import asyncio
import logging
from functools import partial
from hashlib import sha256
from typing import Any

import msgspec

from roomlog.agents._session.session import Session
from roomlog.agents.errors import Park
from roomlog.agents.values import to_logged
from roomlog.bus.errors import LogUnreachable, Trimmed
from roomlog.protocol import model
from roomlog.protocol.codec import InvalidMessage, decode
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import TaskStep
from roomlog.protocol.rules.attempts import digest_in

_PAGE = 500
_MAX_ENTRIES_READ = 50_000  # by one attempt

logger = logging.getLogger("roomlog")


def digest(call: partial[Any], salt: str) -> dict[str, str]:
    """What a `started` message says of `call`'s arguments."""
    hashed = sha256(salt.encode())
    for name, value in (*enumerate(call.args), *sorted(call.keywords.items())):
        try:
            text = msgspec.json.encode(to_logged(value, where=None), order="sorted")
        except Exception:  # a client or a connection: another one is as good
            text = b"?"
        hashed.update(b"%a=%d:%b" % (name, len(text), text))
    return {"arguments": hashed.hexdigest()[:12]}


class ArgumentCheck:
    """Checks one attempt's replays. It reads the log only as far as they need."""

    def __init__(
        self, session: Session, task: model.Task, granted_at: int, *, strict: bool
    ) -> None:
        self._session, self._task, self._strict = session, task, strict
        self._end = self._last = granted_at
        self._read_to: int | None = None
        self._started: dict[tuple[str, int | None], Any] = {}  # by step and token; None: the last
        self._finished: dict[str, Any] = {}
        self._reading = asyncio.Lock()

    async def check(self, name: str, now: dict[str, str] | None) -> None:
        """Warn, or if strict raise `Park`, if the step `name` ran with another digest."""
        if now is None:
            return
        if self._session.state.protocol == 1:
            then = await self._read_back(name)
        else:
            step = self._session.state.tasks.get(self._task.id, self._task).steps.get(name)
            then = None if step is None else step.arguments
        if then is None:
            if self._strict:
                text = "task %r: the arguments that step %r ran with are not known"
                logger.warning(text, self._task.id, name)
        elif then != now["arguments"]:
            self.differ(
                f"step {name!r} ran with other arguments on an earlier attempt, so its result may "
                "answer another question; name each step after what it works on"
            )

    def differ(self, text: str) -> None:
        """Warn of a replay for other input than the first run's, or if strict raise `Park`."""
        if self._strict:
            raise Park(text)
        logger.warning("task %r: %s", self._task.id, text)

    async def _read_back(self, name: str) -> str | None:
        try:
            async with self._reading:
                await self._read_until_finished(name)
        except Trimmed:
            self._last = 0
        except LogUnreachable:
            if self._strict:
                raise
        return digest_in(self._finished.get(name))

    async def _read_until_finished(self, name: str) -> None:
        if self._read_to is None:
            self._read_to = await self._before_first_attempt()
            self._last = min(self._end, self._read_to + _MAX_ENTRIES_READ)
        while name not in self._finished and self._read_to < self._last:
            page = await self._session.reader.log.read(self._read_to, _PAGE)
            self._read_to = page[-1].position if page else self._last
            for entry in page:
                if b"task.step" in entry.body:
                    self._note(entry)
        if name not in self._finished and self._read_to >= self._end:  # it was left in doubt
            self._finished[name] = self._started.get((name, None))

    async def _before_first_attempt(self) -> int:
        """Bisect by time, since a task can wait in a backlog for any number of entries."""
        low, high = self._task.position, self._end
        while high - low > _PAGE:
            middle = (low + high) // 2
            try:
                found = await self._session.reader.log.read(middle - 1, 1)
            except Trimmed:
                found = []
            if found and found[0].ts >= self._task.history[0].started:
                high = middle
            else:
                low = middle
        return low

    def _note(self, entry: Entry) -> None:
        try:
            message = decode(entry.body)
        except InvalidMessage:
            return
        if not isinstance(message, TaskStep) or not any(
            (past.token, past.holder) == (message.token, entry.sender)
            for past in self._task.history
        ):
            return
        step, started = message.step, self._started
        if message.status == "started":
            started.setdefault((step, message.token), message.result)
            started[step, None] = started[step, message.token]
        elif message.status == "succeeded":
            latest = started.get((step, None))
            self._finished.setdefault(step, started.get((step, message.token), latest))
