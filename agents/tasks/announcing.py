"""Builds the `task.announce` of `announce`, `submit`, `spawn` and a schedule's ticks."""

import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypedDict

from roomlog.agents._session.session import Session
from roomlog.agents.tasks.definitions import Definition
from roomlog.agents.tasks.handle import TaskRef
from roomlog.agents.values import (
    Fields,
    as_tuple,
    check_seconds,
    compose,
    resource_names,
    to_logged,
)
from roomlog.protocol import messages as wire
from roomlog.protocol.codec import InvalidMessage, encode
from roomlog.protocol.times import format_time
from roomlog.protocol.verdicts import Verdict

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MAX_META_BYTES = 4096  # every descendant and every grant carries a copy

logger = logging.getLogger("roomlog")


class RunOptions(TypedDict, total=False):
    """How a task is run, whenever it starts."""

    priority: int | None
    meta: Any
    capabilities: Iterable[str]
    required_steps: Iterable[str]
    resources: Iterable[str]
    max_attempts: int


class TaskOptions(RunOptions, total=False):
    """The keywords that `submit` and `spawn` share."""

    start_at: datetime | None
    start_within_seconds: float | None
    depends_on: Iterable[str | TaskRef]
    after: Iterable[str | TaskRef]
    ack: Literal["auto", "producer"]
    in_reply_to: str | None


async def announcement(
    session: Session,
    definition: Definition,
    payload: Any,
    *,
    task_id: str | None = None,
    parent: str | None = None,
    priority: int | None = None,
    meta: Any = None,
    capabilities: Iterable[str] = (),
    required_steps: Iterable[str] = (),
    resources: Iterable[str] = (),
    max_attempts: int = 3,
    start_at: datetime | None = None,
    start_within_seconds: float | None = None,
    depends_on: Iterable[str | TaskRef] = (),
    after: Iterable[str | TaskRef] = (),
    ack: Literal["auto", "producer"] = "auto",
    in_reply_to: str | None = None,
) -> Fields:
    """The message that offers a task. One with a `parent` still needs that task's `token`."""
    if definition.payload_model is not None:
        where = f"the payload of {definition.name}"
        try:
            payload = to_logged(payload, definition.payload_model, where=where)
        except InvalidMessage as error:
            raise InvalidMessage(f"cannot send {where}: {error}") from None
    if meta is not None:
        meta = to_logged(meta, where="a task's meta")
        if (size := len(encode(meta))) > _MAX_META_BYTES:
            raise ValueError(f"meta has {size} bytes; it takes {_MAX_META_BYTES}: use the payload")
    fields = compose(
        wire.TaskAnnounce,
        task_id=session.new_id("t-") if task_id is None else task_id,
        ack=ack,
        capabilities=as_tuple(capabilities),
        required_steps=as_tuple(required_steps),
        depends_on=_ids(depends_on),
        resources=tuple(resource_names(as_tuple(resources))),
        in_reply_to=in_reply_to,
        max_attempts=max_attempts,
        name=definition.name,
        parent=parent,
        priority=priority,
        start_at=None if start_at is None else format_time(_instant(start_at)),
        after=_ids(after),
        meta=meta,
    )
    fields = {key: value for key, value in fields.items() if value is not None and value != ()}
    if payload is not None:
        fields["payload"] = payload
    if start_within_seconds is not None:
        seconds = check_seconds("start_within_seconds", start_within_seconds)
        if start_at is None:
            await session.set_deadline(fields, seconds)
        else:
            start = max(_instant(start_at), session.reader.log_time())
            fields["expires_at"] = format_time(start + round(seconds * 1e6))
    return fields


def warn_if_differs(verdict: Verdict) -> None:
    """Say that a task was announced before with other options, which stay in force."""
    if verdict.differs:
        text = "task %r exists with another %s, which it keeps; use a new id to change that"
        logger.warning(text, verdict.task_id, ", ".join(verdict.differs))


def _ids(tasks: Iterable[str | TaskRef]) -> tuple[str, ...]:
    listed = [tasks] if isinstance(tasks, str | TaskRef) else tasks
    ids = [each.id if isinstance(each, TaskRef) else each for each in listed]
    return as_tuple(set(ids) if isinstance(listed, set | frozenset) else ids)


def _instant(start_at: datetime) -> int:
    if not isinstance(start_at, datetime) or start_at.utcoffset() is None:
        raise ValueError(
            f"start_at is {start_at!r}; it must be a datetime with a time zone, "
            "such as datetime.now(UTC) + timedelta(hours=1)"
        )
    return (start_at - EPOCH) // timedelta(microseconds=1)
