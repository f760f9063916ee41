"""What agents did, as plain JSON. The checkers read this and the log, from any kind of run.

A trace is a list of events; on disk, one JSON object a line. Every event has:

    at        seconds, on one clock that all processes share: virtual, or `time.monotonic()`
    process   a name for one run of one process: twins and restarts each have their own
    agent     its name in the room
    what      one of the kinds below
    read      the position of the last entry that it had read; 0 or absent if unknown

    what      own fields                    meaning
    work      token, and subject or epoch   it acted as a holder, and `check()` passed after `at`
    effect    token, subject, step          it began the effect of a step of task `subject`
    ended     token, subject, step          that effect has returned, raised or been cancelled
    caught    token, subject, step          it began another effect in place of this failed step
    stopped   token, subject                its worker's stop cancelled its handler for the task
    waited    token, subject                its handler for the task was suspended, or deferred
    signals   subject, step, value          the payloads of the signal `step` that this run of the
                                            handler has been given so far, with null for a time-out
    tick      subject, value                it ran this task for the schedule `value`
    write     token, subject, accepted,     a fence judged a write to the object `subject`; `at`
              value (optional)              is taken under the fence's lock, and an integer
                                            `value` is a counter that each write raises by one
    result    subject, value                it was given this result of the task
    obey      subject                       it obeyed the directive with this id
    handle    subject                       it handled the application message with this id
    outcome   subject, value                the proposal's choice, or null if it failed
    pass      subject                       it went through the barrier
    append    subject, value                it was told that `value`, which nobody else uses, is
                                            now in the list that the record `subject` holds
    state     value                         `state_digest` of its reader, at `read`
    error     value                         it met something that must not happen
    clock     value                         the log's clock was stepped by this many seconds
    fault     value                         for the timeline only

The subject of `work` is a task's id, a limit or one of a lease's resources. Each kind is optional:
a checker judges what is there. `Recorder` writes them all.
"""

import os
import time
from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import Any, Literal

import msgspec

from roomlog.agents.held import LeaseHandle
from roomlog.agents.internal import reader_of
from roomlog.agents.leader import Leader
from roomlog.agents.leases import Lease
from roomlog.agents.room import Room
from roomlog.agents.tasks.attempt import Task
from roomlog.protocol import snapshot
from roomlog.protocol.entry import Entry
from roomlog.protocol.state import RoomState

What = Literal[
    "work",
    "effect",
    "ended",
    "caught",
    "stopped",
    "waited",
    "signals",
    "tick",
    "write",
    "result",
    "obey",
    "handle",
    "outcome",
    "pass",
    "append",
    "state",
    "error",
    "clock",
    "fault",
]


class TraceEvent(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    at: float
    process: str
    agent: str
    what: What
    read: int = 0
    subject: str = ""
    token: int = 0
    epoch: int = 0
    step: str = ""
    accepted: bool = False
    value: Any = None


class Recorder:
    """Traces one process. Set `room` once it has joined, so that events have their `read`."""

    def __init__(
        self,
        process: str,
        agent: str,
        keep: Callable[[TraceEvent], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.process, self.agent = process, agent
        self.room: Room | None = None
        self._keep, self._clock = keep, clock

    def note(self, what: What, subject: str = "", **fields: Any) -> None:
        self._keep(self._trace_event(what, subject, **fields))

    def work(self, held: LeaseHandle) -> None:
        """Note a moment's work under a lease, a task or the seat, or raise `LeaseLost`."""
        # Stamped before the check, so that a pause between the two cannot frame the holder.
        event = self._trace_event("work", "", token=held.token)
        if isinstance(held, Task):
            event.subject = held.id
        elif isinstance(held, Lease):
            event.subject = held.resources[0] if held.resources else self._limit_of(held)
        elif isinstance(held, Leader):
            event.epoch = held.epoch
        held.check()
        self._keep(event)

    def _limit_of(self, held: Lease) -> str:
        """The limit's name, unless the lease has ended, which `check` then reports."""
        state = reader_of(self.room).state if self.room else RoomState()
        lease = state.by_token.get(held.token)
        return (lease and lease.limit) or ""

    def state(self) -> None:
        reader = reader_of(self.room) if self.room else None
        if reader is not None and reader.last is not None:
            self.note("state", value=state_digest(reader.state, reader.last))

    def _trace_event(self, what: What, subject: str, **fields: Any) -> TraceEvent:
        read = reader_of(self.room).state.position if self.room else 0  # before the clock is read
        return TraceEvent(self._clock(), self.process, self.agent, what, read, subject, **fields)


def state_digest(state: RoomState, last: Entry) -> str:
    return blake2b(snapshot.dump(state, last, paged=False), digest_size=8).hexdigest()


def append_to(path: str) -> Callable[[TraceEvent], object]:
    """A `keep` for real processes. An event is one write, so they can share one file."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    return lambda event: os.write(file, msgspec.json.encode(event) + b"\n")


def read_record(lines: Iterable[bytes]) -> list[TraceEvent]:
    """The events on `lines`, but for a last line that its writer did not live to finish."""
    decode = msgspec.json.Decoder(TraceEvent).decode
    return [decode(line) for line in lines if line.endswith(b"\n")]
