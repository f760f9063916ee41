"""When the store will be full, at the rate at which its rooms have been growing."""

import os
from math import inf
from shutil import disk_usage
from typing import NamedTuple

from roomlog.bus.log import Log
from roomlog.bus.maintenance import retention
from roomlog.bus.maintenance.admin import first_position
from roomlog.bus.maintenance.doctor_report import Finding, size
from roomlog.bus.urls import scheme_of, sqlite_path
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND

DAY = 86_400 * SECOND
WARNING_DAYS = 30
_LEAST_SPAN = 600 * SECOND  # a shorter life says nothing of a day
_RATE_ENTRIES = 1_000_000
_SAMPLES, _SAMPLE_ENTRIES = 8, 128
_MEND = "set `roomlog retention`, run `roomlog compact`, or give the store more space"


class Growth(NamedTuple):
    room: str
    bytes_a_day: float
    to_come: float  # bytes until retention levels it off


async def growth_of(log: Log, state: RoomState, now: int) -> Growth | None:
    """From samples of the newest entries. None for a room too young to judge."""
    first, last = await first_position(log), state.position
    start = max(first, last - _RATE_ENTRIES)
    sample = []
    for at in range(start, last + 1, max(_SAMPLE_ENTRIES, (last - start) // _SAMPLES)):
        sample += await log.read(at - 1, _SAMPLE_ENTRIES)
    if not sample or (span := now - sample[0].ts) < _LEAST_SPAN:
        return None
    mean = retention.stored_size(*sample) / len(sample)
    rate, most = mean * (last - start + 1) * DAY / span, inf
    if setting := retention.setting_of(state):
        by_age = rate * (setting.max_age_seconds or inf) * SECOND / DAY
        most = min(by_age, setting.max_bytes or inf)
    return Growth(log.room, rate, max(0, most - mean * (last - first + 1)))


def retention_finding(room: str, state: RoomState) -> Finding | None:
    record = state.records.get(retention.SETTING_KEY)
    if record is None or record.value is None:
        return None
    if (setting := retention.setting_of(state)) is None:
        detail = f"room {room} has a retention setting that cannot be read, so it keeps everything"
        return Finding("warning", "retention", detail, "set it again with `roomlog retention`")
    run = retention.last_run(state)
    if run is not None:
        period = (setting.max_age_seconds or inf) * SECOND / retention.RUNS_A_PERIOD
        grown = (state.position - run.position) * run.entry_bytes
        late = state.clock - run.clock > 2 * (period if run.ended else retention.RETRY)
        if not late and grown <= (setting.max_bytes or inf):
            return None
    needs = f", and the folder {setting.archive}" if setting.archive else ""
    mend = f"a run starts on a new entry, and needs a gateway or a direct member{needs}"
    return Finding("warning", "retention", f"nobody is compacting room {room}", mend)


def days_until(free: float, rooms: list[Growth]) -> float:
    """Until the rooms have taken `free` bytes more between them."""
    days, rate = 0.0, sum(room.bytes_a_day for room in rooms)
    for room in sorted(rooms, key=lambda room: room.to_come / room.bytes_a_day):
        levels_off = room.to_come / room.bytes_a_day
        if (full := days + free / rate) <= levels_off:
            return full
        free, days, rate = free - (levels_off - days) * rate, levels_off, rate - room.bytes_a_day
    return inf


async def forecast(url: str, rooms: list[Growth]) -> Finding:
    shared, own = await _free_bytes(url, [room.room for room in rooms])
    days = min(
        [inf if shared == inf else days_until(shared, rooms)]
        + [days_until(own[room.room], [room]) for room in rooms if room.room in own]
    )
    detail = f"the log takes about {size(int(sum(room.bytes_a_day for room in rooms)))} a day"
    if days < inf:
        when = f"about {days:,.0f} days" if days >= 2 else f"about {days * 24:.0f} hours"
        detail += f": at that rate the store is full in {when}"
    elif all(room.to_come < inf for room in rooms):
        detail += ", and retention keeps it level"
    else:
        detail += "; the servers do not say how much space they have"
    soon = days < WARNING_DAYS
    return Finding("warning" if soon else "ok", "growth", detail, _MEND if soon else None)


async def _free_bytes(url: str, rooms: list[str]) -> tuple[float, dict[str, int]]:
    """What all rooms share, and what is left to each room that has a limit of its own."""
    if scheme_of(url) == "sqlite":
        return disk_usage(os.path.dirname(sqlite_path(url))).free, {}
    from roomlog.bus.jetstream.doctor import free_bytes

    return await free_bytes(url, rooms)
