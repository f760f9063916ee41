"""A room's retention setting, and the compaction that obeys it.

The setting is a record, so it travels with the room and needs no rule. A second record says when
the room was last compacted; whoever wins its compare-and-set does the next run. That only saves
work: compactions that overlap are safe.
"""

import os
from contextlib import aclosing
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from roomlog.bus.errors import RoomlogError, StoreFull
from roomlog.bus.history import read_batches
from roomlog.bus.pacing import breathe
from roomlog.bus.posting import post_once
from roomlog.bus.reader import Reader
from roomlog.bus.values import MAX_VALUE_BYTES, refs_in_body
from roomlog.protocol.codec import encode
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import RecordPut, Ref
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Verdict

SETTING_KEY = "roomlog.retention"
RUN_KEY = "roomlog.retention.run"
LEAST_SECONDS = 600
LEAST_BYTES = 2**20
RUNS_A_PERIOD = 8
RETRY = 600 * SECOND  # after a run that never said that it had ended
# A reader that falls behind a trim may lose its leases, so the newest entries always stay.
_ALWAYS_KEPT = 60 * SECOND
_OVERHEAD_BYTES = 48  # about what a store adds to an entry

T = TypeVar("T")


class Retention(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Entries go once they are beyond either bound. `archive` is a folder that gets them first."""

    max_age_seconds: Annotated[float, Meta(ge=LEAST_SECONDS, le=1e10)] | None = None
    max_bytes: Annotated[int, Meta(ge=LEAST_BYTES)] | None = None
    archive: Annotated[str, Meta(pattern="^/")] | None = None


class Run(Struct, frozen=True):
    setting: int  # the version that it obeyed
    clock: int
    position: int
    entry_bytes: int = 0  # the mean, for a member that has not seen the entries since
    ended: bool = False


def _record(state: RoomState, key: str, kind: type[T]) -> T | None:
    try:
        return msgspec.convert(state.records[key].value, kind)
    except (KeyError, msgspec.ValidationError):
        return None


def setting_of(state: RoomState) -> Retention | None:
    """None keeps everything, as does a setting that this release cannot read."""
    setting = _record(state, SETTING_KEY, Retention)
    return setting if setting and (setting.max_age_seconds or setting.max_bytes) else None


def last_run(state: RoomState) -> Run | None:
    return _record(state, RUN_KEY, Run)


def version_of(state: RoomState, key: str) -> int:
    return state.records[key].version if key in state.records else 0


def _values_of(entry: Entry) -> list[Ref]:
    return [ref for ref in refs_in_body(entry.body) if ref.size <= MAX_VALUE_BYTES]


def stored_size(*entries: Entry) -> int:
    """With the large values that they name, each of which is stored once."""
    values = {ref for entry in entries for ref in _values_of(entry)}
    return sum(len(each.body) + _OVERHEAD_BYTES for each in entries) + sum(v.size for v in values)


async def put(reader: Reader, agent: str, key: str, value: object, version: int) -> Verdict:
    return await post_once(reader, agent, encode(RecordPut(key=key, value=value, version=version)))


async def enforce(reader: Reader, agent: str) -> int | None:
    """Compact the room as its setting says. Returns how many entries went; None if another won."""
    from roomlog.bus.maintenance.admin import direct_log  # most rooms never need these
    from roomlog.bus.maintenance.compaction import compact_through

    state, log = reader.state, direct_log(reader.log)
    if (setting := setting_of(state)) is None:
        return 0
    if setting.archive is not None and not os.path.isdir(setting.archive):
        raise RoomlogError(f"the archive folder {setting.archive} is not on this machine")
    run = Run(version_of(state, SETTING_KEY), state.clock, state.position)
    now, version = state.ts, version_of(state, RUN_KEY)
    try:
        claim = await put(reader, agent, RUN_KEY, run, version)
        if claim.code == "version_conflict":
            return None
        version = claim.version or version
    except StoreFull:  # all the more reason to go on
        pass
    first = await log.first_position()
    target, entry_bytes = await _last_to_go(reader, setting, first, run.position, now)
    await reader.catch_up()
    if version_of(reader.state, SETTING_KEY) != run.setting:  # it was lifted or changed meanwhile
        return 0
    path = previous = None
    if setting.archive is not None:  # a file a run, which a repeat of the run carries on
        prefix = f"{log.room}.{(state.settings.room_id or '').encode()[:8].hex()}."
        name = f"{prefix}{first:013d}.jsonl"
        path = os.path.join(setting.archive, name)
        names = (each for each in os.listdir(setting.archive) if each.endswith(".jsonl"))
        if earlier := [each for each in names if each.startswith(prefix) and each < name]:
            previous = os.path.join(setting.archive, max(earlier))
    # Copying every remembered value into each file would cost far more than the entries do.
    done = await compact_through(log, path, target, previous=previous)
    ended = msgspec.structs.replace(run, entry_bytes=entry_bytes, ended=True)
    await put(reader, agent, RUN_KEY, ended, version)
    return done.archived


async def _last_to_go(
    reader: Reader, setting: Retention, first: int, last: int, now: int
) -> tuple[int, int]:
    """The last position that is beyond the setting, and the mean size of an entry."""
    total = excess = target = 0
    last_named: dict[int, int] = {}  # by the ref's hash: a value goes only with its last entry
    if setting.max_bytes:
        async for batch in read_batches(reader.log, first - 1, last):
            for entry in batch:
                total += len(entry.body) + _OVERHEAD_BYTES
                for ref in _values_of(entry):
                    total += 0 if hash(ref) in last_named else ref.size
                    last_named[hash(ref)] = entry.position
            await breathe()
        excess = total - setting.max_bytes + setting.max_bytes // RUNS_A_PERIOD
    oldest = now - (setting.max_age_seconds or float("inf")) * SECOND
    mean = total // (last - first + 1)
    async with aclosing(read_batches(reader.log, first - 1, last)) as batches:
        async for batch in batches:
            for entry in batch:
                if entry.ts > now - _ALWAYS_KEPT or (excess <= 0 and entry.ts >= oldest):
                    return target, mean
                target, excess = entry.position, excess - len(entry.body) - _OVERHEAD_BYTES
                for ref in _values_of(entry) if last_named else ():
                    excess -= ref.size if last_named.get(hash(ref)) == target else 0
            await breathe()
    return target, mean
