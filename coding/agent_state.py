"""What has happened to one agent: a fold of the log, kept on disk with the state that it reached.

The room's state forgets a lease once it has ended. This remembers who has held the agent's paths
since it did, what it has lost and what was said to it. Any of its processes may extend this state
and save it: every version is a true fold, so they need no lock.
"""

from typing import Any
from zlib import crc32

import msgspec

from roomlog.bus import pacing
from roomlog.bus.errors import LogBroken, Trimmed
from roomlog.bus.history import restore
from roomlog.bus.log import Log
from roomlog.bus.spool import Spool
from roomlog.coding import formatting, holdings
from roomlog.coding.hooks.lease_cache import told_of_tasks
from roomlog.coding.identity.agent import Agent
from roomlog.coding.repository import is_within
from roomlog.coding.state_files import FORMAT, read_notes, replacing, write_notes
from roomlog.protocol import snapshot
from roomlog.protocol.codec import decode_object
from roomlog.protocol.entry import Entry, position_of
from roomlog.protocol.messages import Application
from roomlog.protocol.packing import Span
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import micros
from roomlog.protocol.verdicts import Event, Judged

MOST_TEXT = 4000
_MOST_PATHS = 2000
_MOST_NEWS = 100
_MOST_REPLAYED = 200_000
_BATCH = 5000


class Item(msgspec.Struct, array_like=True):
    position: int
    agent: str
    text: str


class AgentHistory(msgspec.Struct):
    format: int = FORMAT
    room_id: str | None = None
    joined: int = 0
    had: dict[str, None] = {}
    changes: dict[str, Item] = {}
    losses: list[Item] = []
    messages: list[Item] = []
    dropped: int = 0  # the position of the last message that no longer fitted


class AgentState:
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.history = AgentHistory()
        self.state = RoomState()
        self.last: Entry | None = None
        self.saved_at = -1

    @property
    def position(self) -> int:
        return self.last.position if self.last else 0

    async def open(self, log: Log) -> None:
        cached = read_notes(self.agent.file("receipt"))  # often newer than the saved state
        end = await log.last_position()
        if not await self._resume(log, end):
            self.state, self.last = await restore(log, lazy=True)
            had, old = self.history.had | dict.fromkeys(cached.get("held", ())), self.history
            await self._fold_anew(log, end)
            if had:
                if old.room_id == self.history.room_id:
                    self.history = old
                self.history.had = had
                self.skip()
            self._note_unseen_losses(cached)
        await self.read_to(log, end)

    def _note_unseen_losses(self, cached: dict[str, Any]) -> None:
        name = self.agent.name
        still = {lease.task_id for lease in holdings.held_by(self.state, name)}
        for task_id in cached.get("tasks", ()):
            if task_id not in still:
                self.lose(Event("lease.lapsed", task_id), _UNSEEN)
        if gone := holdings.lacking(self.state, name, cached.get("held", ())):
            self.lose(Event("lease.lapsed", resources=(*gone,)), _UNSEEN)

    async def _resume(self, log: Log, end: int) -> bool:
        try:
            file = open(self.agent.file("trail"), "rb")  # noqa: SIM115
        except (FileNotFoundError, NotADirectoryError):
            return False
        whole, notes = Spool(file), file.readline()  # a save replaces the file, and leaves this one
        saved = Span(whole, len(notes), len(whole) - len(notes))
        try:
            history = msgspec.json.decode(notes, type=AgentHistory)
            position = snapshot.read_header(saved).position
            if history.format != FORMAT:
                return False
            self.history = history
            for last in await log.read(position - 1, 1) if end - position < _MOST_REPLAYED else ():
                self.state, self.last = await pacing.load(saved, last, lazy=True), last
                self.saved_at = position
                return True
        except (ValueError, msgspec.DecodeError, Trimmed):
            pass
        return False

    async def _fold_anew(self, log: Log, end: int) -> None:
        self.history = AgentHistory(joined=end)
        self._remember(holdings.writable(self.state, self.agent.name))
        await self.read_to(log, end)
        self.history.room_id = self.state.settings.room_id

    async def read_to(self, log: Log, end: int) -> None:
        while self.position < end:
            batch = await log.read(self.position, min(end - self.position, _BATCH))
            if not batch:
                raise LogBroken(f"room {log.room!r} was recreated or rolled back just now")
            try:
                for entry in batch:
                    self.see(judge(self.state, entry))
            except UnsupportedProtocol as error:
                raise LogBroken(str(error)) from None

    def see(self, judged: Judged) -> None:
        """`state` is as this entry left it."""
        entry, message, verdict = judged.entry, judged.message, judged.verdict
        self.last, history, me = entry, self.history, self.agent.name
        for event in verdict.events:
            if event.type == "lease.granted" and event.holder == me:
                self._remember(event.resources)
            elif event.type == "lease.granted" and history.had:
                self._note_grant(event, entry.position)
            elif event.holder == me and event.type in ("lease.lapsed", "lease.revoked"):
                why = "it was not renewed in time"
                self.lose(
                    event, why if event.type == "lease.lapsed" else f"{entry.sender} ended it"
                )
        if isinstance(message, Application) and verdict.ok and not verdict.duplicate:
            for_all = entry.sender != me and entry.position > history.joined
            if me in message.recipients if message.to else for_all:
                fields = decode_object(entry.body)
                text = formatting.clip(formatting.as_text(fields.get("text", fields)), MOST_TEXT)
                history.messages.append(Item(entry.position, entry.sender, text))
                if len(history.messages) > _MOST_NEWS:
                    history.dropped = history.messages.pop(0).position
        elif entry.position == 1:
            history.room_id = self.state.settings.room_id

    def lose(self, event: Event, why: str) -> None:
        if event.task_id is not None:
            what = _TASK + formatting.label(event.task_id)
        else:
            what = formatting.paths(self.agent.worktree, event.resources) or "a lease"
        self.history.losses.append(Item(max(self.state.position, 1), what, why))
        del self.history.losses[:-_MOST_NEWS]

    def skip(self) -> None:
        """Some entries were never read, so anyone may have held anything."""
        unknown = Item(max(self.position, 1), "", "")
        self.history.changes = dict.fromkeys(self.history.had, unknown)

    def _remember(self, resources: tuple[str, ...] | list[str]) -> None:
        had = self.history.had
        for resource in resources:
            had.pop(resource, None)
            had[resource] = None
        while len(had) > _MOST_PATHS:
            del had[next(iter(had))]

    def _note_grant(self, event: Event, position: int) -> None:
        lease = self.state.leases.get(position_of(event.request or "msg_0"))
        if lease is not None and lease.mode == "shared":
            return
        changes = self.history.changes
        for theirs in event.resources:
            for mine in self.history.had:
                if is_within(mine, theirs) or is_within(theirs, mine):
                    purpose = formatting.purpose_of(self.state, lease) if lease else ""
                    narrower = mine if is_within(mine, theirs) else theirs
                    changes.pop(narrower, None)
                    changes[narrower] = Item(position, event.holder or "", purpose[:520])
        while len(changes) > _MOST_PATHS:
            del changes[next(iter(changes))]

    def tell_changes(self, resources: list[str]) -> list[str]:
        """A line for each of these paths that another has held since this agent did; said once."""
        room_id, changes = self.history.room_id, self.history.changes
        told = self.agent.told(room_id).get("changes", {})
        fresh = {
            name: change
            for name, change in changes.items()
            if told.get(name, 0) < change.position
            and any(is_within(name, each) or is_within(each, name) for each in resources)
        }
        if fresh:
            marks = {name: position for name, position in told.items() if name in changes}
            marks.update((name, change.position) for name, change in fresh.items())
            self.agent.mark_told(room_id, changes=marks)
        groups: dict[tuple[str, str], list[str]] = {}
        for name, change in fresh.items():
            groups.setdefault((change.agent, change.text), []).append(name)
        return [
            f"{formatting.paths(self.agent.worktree, names)} may have changed "
            "since you last held it: "
            + (f"{who} has held it, for {formatting.untrusted(why, 520)}" if who else _UNREAD)
            for (who, why), names in list(groups.items())[-10:]
        ]

    def tell_losses(self) -> list[str]:
        room_id = self.history.room_id
        told = self.agent.told(room_id).get("losses", 0)
        groups: dict[str, list[str]] = {}
        for loss in self.history.losses:
            if loss.position > told:
                groups.setdefault(loss.text, []).append(loss.agent)
        if groups:
            self.agent.mark_told(room_id, losses=self.position)
        return [
            f"LOST: you no longer hold {formatting.listed(what, 600)} ({why}). Others may "
            "have worked on it: take or reserve it again, and read it again, before you go on."
            for why, what in list(groups.items())[-3:]
        ]

    def tell_lost_tasks(self) -> list[str]:
        """For an edit: an agent may call no tool for hours, while another does the same task."""
        room_id = self.history.room_id
        told = told_of_tasks(self.agent.told(room_id))
        lost = [loss for loss in self._lost_tasks() if loss.position > told]
        if not lost:
            return []
        self.agent.mark_told(room_id, tasks=lost[-1].position)
        return [
            f"you no longer hold {formatting.listed([loss.agent for loss in lost], 600)} "
            f"({lost[-1].text}), and another agent may have it. Call the roomlog tool `take_task` "
            "to carry on with it. If this edit is for something else, repeat it."
        ]

    def _lost_tasks(self) -> list[Item]:
        return [loss for loss in self.history.losses if loss.agent.startswith(_TASK)]

    def unread(self) -> list[Item]:
        told = self.agent.told(self.history.room_id).get("messages", 0)
        return [message for message in self.history.messages if message.position > told]

    def save(self) -> None:
        if self.last is not None:
            with replacing(self.agent.file("trail")) as file:
                file.write(msgspec.json.encode(self.history) + b"\n")
                snapshot.write_to(file, self.state, self.last)
            self.saved_at = self.position

    def write_lease_cache(self) -> None:
        """Expires half a default lease after the last renewal: see `hooks.lease_cache`."""
        if self.last is None:
            return
        state, name, short = self.state, self.agent.name, micros(self.agent.settings.lease_seconds)
        held = holdings.held_by(state, name)
        due = [lease.deadline - lease.length + min(short, lease.length) // 2 for lease in held]
        cached = {
            "room_id": self.history.room_id,
            "position": self.position,
            "entry": [self.last.ts, crc32(self.last.body)],
            "held": holdings.writable(state, name),
            "tasks": [lease.task_id for lease in held if lease.task_id],
            "task_lost_at": max((loss.position for loss in self._lost_tasks()), default=0),
            "good_for": min(due, default=0) - state.clock,
            "changes": {path: change.position for path, change in self.history.changes.items()},
        }
        write_notes(self.agent.file("receipt"), cached)


_UNREAD = "the part of the log that would say is gone"
_UNSEEN = "the log was recreated, or that part of it cannot be read"
_TASK = "task "  # a path with a space in it starts with a tag
