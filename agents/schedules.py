"""Cron schedules: a record, and a task for each tick (section 14 of the spec).

No rule knows cron. Whoever keeps a schedule makes sure that its next tick is announced, and the
tick's id makes that happen once. So there is no leader and no cursor to lose.
"""

import asyncio
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from math import inf
from typing import Any

import msgspec

from roomlog.agents._session.sender import Sender
from roomlog.agents._session.session import Session
from roomlog.agents.errors import Refused
from roomlog.agents.tasks.announcing import EPOCH
from roomlog.agents.values import Fields, check_message, compose, copy_of
from roomlog.bus.errors import RoomlogError
from roomlog.bus.reader import Listener, Reader
from roomlog.bus.values import SCHEDULES, with_values
from roomlog.protocol import messages as wire
from roomlog.protocol.model import Task
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND, format_time, micros
from roomlog.protocol.verdicts import Judged
from roomlog.protocol.views import record_view

PREFIX = SCHEDULES
_MAX_ID = 200
_TICK = re.compile(r"(.+)@\d{8}T\d{6}Z\.(\d+)", re.DOTALL)
_STAGGER_SECONDS = 0.4  # so that one keeper announces a tick, and the others see it
_RETRY_SECONDS = 5.0

logger = logging.getLogger("roomlog")


@dataclass(frozen=True)
class Schedule:
    """A schedule that runs tasks called `name`, and the time and task id of its next tick."""

    id: str
    name: str
    cron: str
    timezone: str
    payload: Any
    next_at: datetime
    next_task_id: str


class Plan(msgspec.Struct, omit_defaults=True):
    """The value of a schedule's record. `task` has the fields that every tick is announced with."""

    cron: str
    timezone: str
    task: dict[str, Any]
    start_within_seconds: wire.Seconds | None = None

    def next_tick(self, schedule_id: str, version: int, now: int) -> tuple[int, Fields]:
        """The first tick after `now`, and its announcement. Raises `ValueError` for a bad plan."""
        when = _next_time(self.cron, self.timezone, EPOCH + timedelta(microseconds=now))
        start = (when - EPOCH) // timedelta(microseconds=1)
        task_id = f"{schedule_id}@{when:%Y%m%dT%H%M%SZ}.{version}"
        fields: Fields = copy_of(self.task)
        fields |= compose(wire.TaskAnnounce, task_id=task_id, start_at=format_time(start))
        if self.start_within_seconds is not None:
            fields["expires_at"] = format_time(start + micros(self.start_within_seconds))
        check_message(fields)
        return start, fields


def _next_time(cron: str, timezone: str, now: datetime) -> datetime:
    from zoneinfo import ZoneInfo

    from cronsim import CronSim, CronSimError

    try:
        zone = UTC if timezone == "UTC" else ZoneInfo(timezone)
    except (KeyError, OSError, TypeError, ValueError):
        raise ValueError(f"no time zone is called {timezone!r}; try Europe/Paris or UTC") from None
    try:
        times = (each.astimezone(UTC) for each in CronSim(str(cron), now.astimezone(zone)))
        return next(each for each in times if each > now)  # a repeated hour can give a past one
    except CronSimError as error:
        raise ValueError(
            f"{cron!r} is not a cron line ({str(error).lower()}): it needs a minute, hour, day of "
            "the month, month and day of the week, such as '*/5 * * * *'"
        ) from None
    except StopIteration:
        raise ValueError(f"the cron line {cron!r} names no day that ever comes") from None


def key_of(schedule_id: str) -> str:
    """The key of a schedule's record."""
    if not isinstance(schedule_id, str) or not 0 < len(schedule_id) <= _MAX_ID:
        raise ValueError(f"a schedule's id is 1 to {_MAX_ID} characters, not {schedule_id!r}")
    return PREFIX + schedule_id


async def _stored(reader: Reader, schedule_id: str) -> tuple[Plan, int] | None:
    record = await with_values(reader.log, record_view(reader.state, PREFIX + schedule_id))
    return None if record.value is None else (msgspec.convert(record.value, Plan), record.version)


def _ids(state: RoomState) -> Iterator[str]:
    return (key.removeprefix(PREFIX) for key in state.records if key.startswith(PREFIX))


def schedule_of(plan: Plan, schedule_id: str, version: int, now: int) -> Schedule:
    """A plan as users see it."""
    start, tick = plan.next_tick(schedule_id, version, now)
    name, when = tick.get("name", ""), EPOCH + timedelta(microseconds=start)
    payload = tick.get("payload")
    return Schedule(schedule_id, name, plan.cron, plan.timezone, payload, when, tick["task_id"])


async def list_schedules(reader: Reader) -> list[Schedule]:
    """The room's schedules by id. A record that is no schedule is left out, with a warning."""
    found = []
    for schedule_id in sorted(_ids(reader.state)):
        try:
            if (stored := await _stored(reader, schedule_id)) is not None:
                found.append(schedule_of(stored[0], schedule_id, stored[1], reader.log_time()))
        except ValueError as error:
            logger.warning("schedule %r cannot be read: %r", schedule_id, str(error))
    return found


class ScheduleKeeper(Listener):
    """Keeps the schedules that this session has declared, or has a worker for, until it leaves."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._declared: set[str] = set()
        self._due: dict[str, float] = {}  # when to look at each schedule, on the loop's clock
        self._ticks: dict[str, dict[str, int]] = {}  # each one's pending tasks, and their versions
        self._changed = asyncio.Event()
        self._started = False

    def review(self) -> None:
        """Look at every schedule. A session that never calls this pays nothing for them."""
        if not self._started:
            self._started = True
            self._session.reader.listen(self)
            self._session.background.spawn(self._run())
        state = self._session.state
        for task in state.unfinished_tasks():
            self._note(task)
        for schedule_id in (*_ids(state), *self._ticks):
            self._look_in(schedule_id, 0)

    async def write(self, schedule_id: str, plan: Plan | None) -> tuple[bool, int]:
        """Declare a schedule, or remove it. Returns whether that changed it, and its version."""
        session, key, value = self._session, key_of(schedule_id), msgspec.to_builtins(plan)
        value = copy_of(value)  # with lists for tuples, as the record has it
        while True:
            await session.catch_up()
            record = await session.filled(record_view(session.state, key), lenient=True)
            version = record.version
            if not (changed := value != record.value or record.value_ref is not None):
                break
            try:
                put = compose(wire.RecordPut, key=key, value=value, version=version)
                version = (await Sender(session).send(put)).version or 0
                break
            except Refused as refusal:
                if refusal.code != "version_conflict":
                    raise
        self._declared.add(schedule_id)
        if not self._started:
            self.review()
        await self._keep(schedule_id)
        return changed, version

    def on_entry(self, judged: Judged) -> None:
        message = judged.message
        if not judged.verdict.ok:
            return
        if isinstance(message, wire.RecordPut) and message.key.startswith(PREFIX):
            self._look_in(message.key.removeprefix(PREFIX), self._stagger())
        elif isinstance(message, wire.TaskAnnounce) and "@" in message.task_id:
            task = self._session.state.tasks.get(message.task_id)
            if task is not None and (schedule_id := self._note(task)) is not None:
                self._look_in(schedule_id, self._stagger())  # its sender may have been behind

    def on_skip(self) -> None:
        self.review()

    def _note(self, task: Task) -> str | None:
        if not _is_pending(task) or (tick := _TICK.fullmatch(task.id)) is None:
            return None
        self._ticks.setdefault(tick[1], {})[task.id] = int(tick[2])
        return tick[1]

    def _stagger(self) -> float:
        return _STAGGER_SECONDS * self._session.rng.random()

    def _look_in(self, schedule_id: str, seconds: float) -> None:
        when = self._session.loop.time() + seconds
        self._due[schedule_id] = min(when, self._due.get(schedule_id, inf))
        self._changed.set()

    async def _run(self) -> None:
        session = self._session
        while not session.leaving and session.reader.error is None:
            self._changed.clear()
            schedule_id = min(self._due, key=self._due.__getitem__, default=None)
            if schedule_id is None or self._due[schedule_id] > session.loop.time() + 0.001:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(min(self._due.values(), default=None)):
                        await self._changed.wait()
                continue
            del self._due[schedule_id]
            try:
                await self._keep(schedule_id)
            except ValueError as error:  # it stays so until the record is written again
                logger.warning("schedule %r cannot be read: %r", schedule_id, str(error))
            except RoomlogError as error:
                if not session.leaving:
                    logger.warning("schedule %r is held up: %r", schedule_id, str(error))
                    self._look_in(schedule_id, _RETRY_SECONDS)

    def _is_ours(self, schedule_id: str, name: object) -> bool:
        pools = self._session.presence.pools
        return schedule_id in self._declared or any(name in names for _, names in pools)

    async def _keep(self, schedule_id: str) -> None:
        """Cancel the pending ticks of other versions, and then announce the next of this one."""
        session = self._session
        await self._cancel_stale(schedule_id)
        stored = await _stored(session.reader, schedule_id)
        if stored is None or not self._is_ours(schedule_id, stored[0].task.get("name")):
            return
        plan, version = stored
        # By the last entry's stamp, not an estimate: a tick that has not come is never passed.
        start, tick = plan.next_tick(schedule_id, version, session.state.ts)
        if start <= session.reader.log_time():
            await session.send(compose(wire.RoomTick))
            self._look_in(schedule_id, 0)
            return
        if tick["task_id"] not in session.state.tasks:
            await session.send(tick)
        self._look_in(schedule_id, (start - session.reader.log_time()) / SECOND + self._stagger())

    async def _cancel_stale(self, schedule_id: str) -> None:
        session, ticks = self._session, self._ticks.get(schedule_id, {})
        for task_id, version in list(ticks.items()):
            task = session.state.tasks.get(task_id)
            record = session.state.records.get(PREFIX + schedule_id)
            if task is None or not _is_pending(task):
                ticks.pop(task_id, None)
            elif record and record.version != version and self._is_ours(schedule_id, task.name):
                reason = "its schedule was changed or removed"
                cancel = compose(wire.TaskCancel, task_id=task_id, reason=reason)
                await session.outbox.request(cancel, session.timeout)  # another may be first
        if not self._ticks.get(schedule_id, True):
            del self._ticks[schedule_id]


def _is_pending(task: Task) -> bool:
    return task.state == "waiting" and not task.history
