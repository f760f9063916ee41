"""One agent's connection to one room: the parts under `Room`, started and stopped together."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from random import Random
from typing import TYPE_CHECKING, TypeVar

from roomlog.agents._session.lease_manager import CLOSE_TIMEOUT_SECONDS, LeaseManager
from roomlog.agents._session.outbox import Outbox
from roomlog.agents._session.presence import Presence
from roomlog.agents._session.task_set import TaskSet
from roomlog.agents._session.ticker import Ticker
from roomlog.agents._session.watcher import Watcher
from roomlog.agents.errors import Refused
from roomlog.agents.tasks.acker import ClaimAcker
from roomlog.agents.values import Fields, Names, check_message, compose, copy_of
from roomlog.bus.errors import LogUnreachable, OutcomeUnknown
from roomlog.bus.maintenance.collection import DailyCollection
from roomlog.bus.maintenance.compactor import Compactor
from roomlog.bus.opening import opening
from roomlog.bus.reader import Reader
from roomlog.bus.values import with_values
from roomlog.protocol import messages as wire
from roomlog.protocol.state import RoomState
from roomlog.protocol.times import format_time, micros
from roomlog.protocol.verdicts import Verdict

if TYPE_CHECKING:
    from roomlog.agents.schedules import ScheduleKeeper
    from roomlog.agents.tasks.worker import WorkerPool

T = TypeVar("T")

_FRESH_SECONDS = 0.1
_REREAD_SECONDS = 0.25


class Session:
    """Owns the reader, outbox, lease manager and background tasks of one `join`.

    They start together and stop in a fixed order: handlers are cancelled, lease holders are
    interrupted, the leases are released, and last the reader stops. No background task outlives the
    session. `id` tells this join from others under the same name.
    """

    def __init__(
        self, reader: Reader, agent: str, capabilities: Names, timeout: float | None, rng: Random
    ) -> None:
        self.reader = reader
        self.agent = agent
        self.timeout = timeout
        self.rng = rng
        self.loop = asyncio.get_running_loop()
        self.id = self.new_id("")
        self.background = TaskSet(reader.fail)
        self.outbox = Outbox(reader, agent, self.id, self.background)
        self.leases = LeaseManager(reader, self.outbox, agent, self.id)
        self.watcher = Watcher()
        self.presence = Presence(reader, self.outbox, capabilities)
        self.acker = ClaimAcker(reader, self.outbox, self.leases, agent)
        self.pools: list[WorkerPool] = []
        self.schedules: ScheduleKeeper | None = None  # shared by each `task.room`
        self.leaving = False
        self._heartbeats = TaskSet(reader.fail)
        self._compactor = Compactor(reader, agent)
        self._present = False

    @property
    def state(self) -> RoomState:
        """The room as far as it has been read. A compaction replaces the object: do not keep it."""
        return self.reader.state

    @property
    def on_loop(self) -> bool:
        """False while a coroutine is collected after its loop has stopped, when it cannot await."""
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def new_id(self, prefix: str) -> str:
        """A random id from the session's generator, which the simulator seeds."""
        return f"{prefix}{self.rng.getrandbits(64):016x}"

    async def set_deadline(self, fields: Fields, seconds: float) -> None:
        """Set `expires_at` to `seconds` ahead on the log's clock, which may have stepped."""
        fields["expires_at"] = self._time_in(seconds)
        if self.loop.time() - self.outbox.last_confirmed_at > _FRESH_SECONDS:
            check_message(fields)  # bad input sends nothing
            try:
                await self.outbox.request(compose(wire.RoomTick), self.timeout)
            except OutcomeUnknown as error:
                raise LogUnreachable(
                    f"{fields['type']} was not sent: no answer from the log"
                ) from error
            fields["expires_at"] = self._time_in(seconds)

    def _time_in(self, seconds: float) -> str:
        return format_time(self.reader.log_time() + micros(seconds))

    async def send(self, fields: Fields) -> Verdict:
        """Send a message and return its verdict. Raises `Refused` if the room refuses it."""
        verdict = await self.outbox.request(fields, self.timeout)
        if not verdict.ok:
            raise Refused(verdict)
        return verdict

    async def catch_up(self, *, forever: bool = False) -> None:
        """Read to the end of the log, riding out an outage as a write does, or `forever`."""
        await self.patiently(self.reader.catch_up, forever=forever)

    async def patiently(self, read: Callable[[], Awaitable[T]], *, forever: bool = False) -> T:
        """Call `read` until the log answers, for as long as a write would wait, or `forever`."""
        give_up_at = inf if forever or self.timeout is None else self.loop.time() + self.timeout
        while True:
            try:
                return await read()
            except LogUnreachable:
                if self.reader.error is not None or self.loop.time() >= give_up_at:
                    raise
            await asyncio.sleep(_REREAD_SECONDS)

    async def view(self, show: Callable[..., object], find: Callable[[], object]) -> Fields:
        """Catch up, and return `show`'s view of what `find` gives, as plain JSON values."""
        await self.catch_up()
        view: Fields = copy_of(await self.filled(show(self.state, find(), self.reader.now())))
        return view

    async def filled(self, thing: T, *, lenient: bool = False) -> T:
        """`thing` with its large values, riding out an outage. Raises `ValueLost`."""
        return await self.patiently(lambda: with_values(self.reader.log, thing, lenient=lenient))

    async def wait_for_entries(self) -> None:
        """Wait for more entries, or for this agent to leave."""
        try:
            await self.watcher.changed()
        except LogUnreachable:
            if not self.leaving:
                raise

    async def start(self, settings: Fields, *, present: bool) -> None:
        """Catch up, open the room if it is empty, and, if `present`, join it as a member."""
        reader = self.reader
        await reader.start()
        reader.listen(self.outbox, self.leases, self.watcher)
        if not self.state.position:  # of several who find the room empty, the first one opens it
            first = opening(settings["protocol"], self.new_id(""))
            await self.outbox.request(first | settings, self.timeout)
        if present:
            await self.send(self.presence.message(wire.MemberJoin))
            self._present = True
            self._heartbeats.spawn(self.presence.beat())
            reader.listen(self.acker)
            self.acker.review()
        ticker = Ticker(reader, self._tick, self.background, self.rng)
        reader.listen(ticker, DailyCollection(reader, self.agent), self._compactor)
        ticker.on_batch()

    async def _tick(self) -> None:
        await self.outbox.request(compose(wire.RoomTick), None)

    async def close(self) -> None:
        """Stop the workers, release every lease and leave. Closing twice is harmless."""
        if self.leaving:
            return
        self.leaving = True
        self.reader.ignore(self._compactor)
        try:
            await self._heartbeats.stop()
            for pool in tuple(self.pools):
                await pool.stop()
            with suppress(TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                    await self._release_and_leave()
            await self._compactor.finish()
        finally:
            try:
                self._compactor.cancel()
                await self.reader.close()
            finally:
                await self.background.stop()

    async def _release_and_leave(self) -> None:
        releases = self.leases.interrupt_all()
        await asyncio.sleep(0)  # so that holders stop before their leases are given back
        for release in releases:
            self.outbox.send_nowait(release)
        if self.leases.gave_up:  # reading this back reveals any grant that must be released
            self.outbox.send_nowait(compose(wire.RoomTick))
        await self.outbox.flush()
        if self._present:
            self.outbox.send_nowait(compose(wire.MemberLeave))
        await self.outbox.flush()
