"""This process's leases: their state machine, and the manager that runs it (rules A2, A3, A7)."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from math import inf
from typing import Literal

from roomlog.agents._session.outbox import Outbox
from roomlog.agents._session.timer import Timer
from roomlog.agents.errors import Deposed, LeaseLost
from roomlog.agents.values import Fields, compose
from roomlog.bus.errors import LogUnreachable, OutcomeUnknown
from roomlog.bus.reader import Listener, Reader
from roomlog.protocol import messages as wire
from roomlog.protocol.entry import position_of
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Event, Judged, Verdict

# Shares of a lease's length.
RENEW_AFTER = 1 / 3
MARGIN = 0.1  # the holder stops this much early, for clock drift and for the time it takes to stop
_LEAST_USABLE = 0.3  # a grant with less than this left is renewed before the holder gets it

CLOSE_TIMEOUT_SECONDS = 3.0  # how long a release is waited for; then the lease is left to lapse

Phase = Literal["requested", "waiting", "held", "stopping", "release_in_flight", "released", "lost"]
MOVES: dict[Phase, tuple[Phase, ...]] = {
    # The request is sent, and has no verdict yet.
    "requested": ("waiting", "released", "lost"),
    # It is in the queue, or a claim without its ack, or a grant too near its end to be used.
    "waiting": ("held", "released", "lost"),
    # The holder may work.
    "held": ("stopping", "release_in_flight", "released", "lost"),
    # The holder's thread has been told to stop. The lease is renewed until the attempt is reported.
    "stopping": ("release_in_flight", "released", "lost"),
    # The task's result or failure is on its way. The lease is renewed until that ends it.
    "release_in_flight": ("released", "lost"),
    # This process gave it up. The room can still answer that it had ended before.
    "released": ("lost",),
    "lost": (),
}

_LEFT = "this agent left the room"
_GRANTING = (wire.LeaseAcquire, wire.TaskClaim, wire.CoordinatorHeartbeat)

logger = logging.getLogger("roomlog")


class LeaseState:
    """One lease request, from its sending to its end: a lease, a task's claim or the seat.

    `phase` follows `MOVES`. Only `LeaseManager` changes this object, on the room's loop; any thread
    may read it. Holders add callbacks to `on_change`, and blocking ones set `loss_reported`. Times
    are on the loop's monotonic clock.
    """

    def __init__(self, label: str) -> None:
        self.label = label
        self.context = copy_context()  # of the code that asked for it
        self.phase: Phase = "requested"
        self.request = ""  # the id of the entry that asked for it
        self.kind = ""  # as in the room's own record of the lease
        self.resources: tuple[str, ...] = ()
        self.token = self.epoch = 0
        self.length = 0.0
        self.confirmed_at = -inf  # when the last message known to have extended it was first sent
        self.renew_at = self.valid_until = inf
        self.renewed = False  # since it was granted
        self.ending = ""  # the event that ended it, if one did
        self.error: LeaseLost | None = None
        self.loss_reported = False  # a blocking holder has been given `error`
        self.on_change: list[Callable[[], None]] = []

    @property
    def usable(self) -> bool:
        """Whether it has been handed to its holder, and has not ended."""
        return self.phase in ("held", "stopping", "release_in_flight")

    @property
    def ended(self) -> bool:
        """Whether it is released or lost, and so is not renewed."""
        return self.phase in ("released", "lost")

    def release_message(self, *, refund: bool) -> Fields:
        """The message that gives it up. With `refund`, a task is not charged the attempt."""
        if not self.token:
            return compose(wire.LeaseRelease, in_reply_to=self.request, refund=True)
        if self.kind == "seat":
            return compose(wire.CoordinatorResign, epoch=self.epoch, token=self.token)
        if refund and self.kind == "task":
            return compose(wire.LeaseRelease, token=self.token, refund=True)
        return compose(wire.LeaseRelease, token=self.token)

    def stalled_for(self, now: float) -> float:
        """How long this process has failed to run a renewal that was due; 0 if not for long."""
        late = now - self.renew_at
        return late if late > self.length * RENEW_AFTER / 2 else 0

    def loss(self, why: str) -> LeaseLost:
        """The error that says that this lease was lost, and why."""
        return (Deposed if self.kind == "seat" else LeaseLost)(f"lost {self.label}: {why}")

    def expiry(self, now: float) -> LeaseLost:
        """The error for a lease that ran out, which names a blocked event loop if that was why."""
        if stall := self.stalled_for(now):
            return self.loss(
                f"its {self.length:g} s ran out while renewal was held up for {stall:.1f} s: the "
                "event loop was blocked, or the process was suspended; run blocking code in a "
                "plain `def` handler or with asyncio.to_thread"
            )
        return self.loss(f"the log confirmed no renewal within its {self.length:g} s")


class LeaseManager(Listener):
    """Owns every `LeaseState` of one session: requests, renews and releases, and reports losses.

    Its invariant is that a lease ends here before it lapses in the room. So a lease is timed from
    the first send of the last confirmed request or renewal, which is no later than the log's own
    stamp, and counts as lost `MARGIN` early. A grant whose caller has gone is released.
    """

    def __init__(self, reader: Reader, outbox: Outbox, agent: str, session_id: str) -> None:
        self._reader = reader
        self._outbox = outbox
        self._agent = agent
        self._session_id = session_id
        self._loop = asyncio.get_running_loop()
        self._timer = Timer(self._on_timer)
        self.holdings: dict[str, LeaseState] = {}  # by request id: accepted, and not ended
        self.gave_up = False  # a request was cancelled or timed out, and may yet be granted
        self._leaving = False

    async def request(self, holding: LeaseState, fields: Fields, timeout: float | None) -> Verdict:
        """Ask for a lease. Whatever happens next, the caller must release it."""
        if self._leaving:
            raise LogUnreachable(f"room {self._reader.log.room!r} has been left")
        fields["session"] = self._session_id
        bind = partial(self._bind, holding)
        try:
            return await self._outbox.request(fields, timeout, on_verdict=bind)
        except (asyncio.CancelledError, OutcomeUnknown):
            self.gave_up = True
            raise

    async def wait_granted(self, holding: LeaseState) -> bool:
        """Wait until the lease can be used (True), or has ended (False)."""
        while holding.phase in ("requested", "waiting"):
            await self.changed(holding)
        self.check_expiry(holding)
        return not holding.ended

    async def changed(self, holding: LeaseState) -> None:
        """Wait until the lease is handed to its holder, or ends."""
        changed = asyncio.Event()
        holding.on_change.append(changed.set)
        try:
            await changed.wait()
        finally:
            holding.on_change.remove(changed.set)

    def check_expiry(self, holding: LeaseState) -> None:
        """Mark the lease lost if its time has run out, without waiting for the timer."""
        now = self._loop.time()
        if holding.usable and now >= holding.valid_until:
            refund = not holding.stalled_for(now)
            self._mark_lost(holding, holding.expiry(now))
            # Release only at the lease's full length: the margin is the holder's time to stop.
            release = compose(wire.LeaseRelease, token=holding.token, refund=refund)
            ends_at = holding.confirmed_at + holding.length
            self._loop.call_at(ends_at, self._outbox.send_nowait, release)

    async def release(self, holding: LeaseState) -> None:
        """Release, and wait a short while to see it done. Raises if it turns out to be lost."""
        self.check_expiry(holding)
        if (message := self.stop_renewing(holding, refund=False)) is not None:
            # In an outage the lease lapses by itself, and the caller's work is done all the same.
            with suppress(LogUnreachable):
                wait = min(CLOSE_TIMEOUT_SECONDS, holding.length)
                verdict = await self._outbox.request(message, wait, persist=True)
                if not verdict.ok:
                    self.abort(holding, f"it had ended before its release, {verdict.id}")
        if holding.error is not None:
            raise holding.error

    def release_in_background(self, holding: LeaseState, *, refund: bool = True) -> None:
        """Release without waiting. It does nothing to a lease that has ended."""
        if (message := self.stop_renewing(holding, refund=refund)) is not None:
            self._outbox.send_nowait(message)

    def abort(self, holding: LeaseState, why: str) -> None:
        """Declare the lease lost, which interrupts its holder. It sends nothing."""
        self._mark_lost(holding, holding.loss(why))

    def stop_renewing(self, holding: LeaseState, *, refund: bool) -> Fields | None:
        """Mark it released. Returns the message that the caller must send, if one is needed."""
        if holding.ended:
            return None
        self._move(holding, "released")
        return holding.release_message(refund=refund) if holding.request else None

    def stop_holder(self, holding: LeaseState, why: str) -> None:
        """Make `check()` fail for a thread, which cannot be cancelled, but keep the lease."""
        if holding.phase == "held":
            self._move(holding, "stopping", holding.loss(why))

    def expect_release(self, holding: LeaseState) -> None:
        """The caller is about to send a message that ends the lease, so that end is no loss."""
        if holding.usable:
            self._move(holding, "release_in_flight")

    def interrupt_all(self) -> list[Fields]:
        """Tell every holder that the room is being left. Returns the messages that release."""
        self._leaving = True
        messages = [each.release_message(refund=not each.usable) for each in self.holdings.values()]
        for holding in list(self.holdings.values()):
            self._move(holding, "lost", holding.loss(_LEFT))
        return messages

    def _bind(self, holding: LeaseState, verdict: Verdict, sent_at: float) -> None:
        if self._leaving:  # `on_entry` then releases it, like any grant that has no caller
            self.abort(holding, _LEFT)
        elif verdict.ok and not holding.ended:
            holding.request, holding.confirmed_at = verdict.id, sent_at
            holding.epoch = verdict.epoch or 0
            if verdict.task_id is not None:
                holding.label = f"task {verdict.task_id}"
            self.holdings[verdict.id] = holding
            self._move(holding, "waiting")
            self._refresh(holding)

    def _refresh(self, holding: LeaseState) -> None:
        lease = self._reader.state.leases.get(position_of(holding.request))
        if lease is None:
            why = "it ended while this process was behind, and that part of the log is compacted"
            self.abort(holding, why)
            return
        now, length = self._loop.time(), lease.length / SECOND
        newly_granted = lease.token is not None and not holding.token
        if newly_granted or not holding.kind:
            holding.kind, holding.length, holding.resources = lease.kind, length, lease.resources
            holding.token, holding.renewed = lease.token or 0, False
            if holding.token or lease.wait_until is not None:  # a standing claim is not renewed
                holding.renew_at = max(now, holding.confirmed_at + length * RENEW_AFTER)
        if holding.token:
            holding.valid_until = holding.confirmed_at + length * (1 - MARGIN)
            enough = 0 if holding.renewed else length * _LEAST_USABLE
            if holding.phase == "waiting" and holding.valid_until - now > enough:
                self._move(holding, "held")
        self._timer.schedule_by(self._due(holding))

    def _due(self, holding: LeaseState) -> float:
        return min(holding.renew_at, holding.valid_until) if holding.usable else holding.renew_at

    def _on_timer(self) -> None:
        for holding in list(self.holdings.values()):
            self.check_expiry(holding)
        now = self._loop.time()
        together = [each for each in self.holdings.values() if each.token and each.kind != "seat"]
        if any(holding.renew_at <= now for holding in together):
            for start in range(0, len(together), wire.MAX_TOKENS):
                group = together[start : start + wire.MAX_TOKENS]
                self._renew(group, compose(wire.LeaseRenew, tokens=tuple(h.token for h in group)))
        for holding in self.holdings.values():
            if holding.renew_at <= now and holding.kind == "seat":
                beat = compose(wire.CoordinatorHeartbeat, epoch=holding.epoch, token=holding.token)
                self._renew([holding], beat | {"session": self._session_id})
            elif holding.renew_at <= now:
                self._renew([holding], compose(wire.LeaseRenew, in_reply_to=holding.request))
        self._timer.schedule_by(min(map(self._due, self.holdings.values()), default=inf))

    def _renew(self, group: list[LeaseState], fields: Fields) -> None:
        """Each renewal is a new message, so one that hangs holds up none after it."""
        now = self._loop.time()
        for holding in group:
            holding.renew_at = now + holding.length * RENEW_AFTER
        shortest = min(holding.length for holding in group)
        self._outbox.send_nowait(fields, shortest, partial(self._renewed, group))

    def _renewed(self, group: list[LeaseState], verdict: Verdict, sent_at: float) -> None:
        leases = self._reader.state.leases
        for holding in group if verdict.ok else ():
            # A lease that the room has ended is left to `_on_event`, which knows why.
            if not holding.ended and position_of(holding.request) in leases:
                self.check_expiry(holding)
                if not holding.ended:
                    holding.confirmed_at, holding.renewed = max(holding.confirmed_at, sent_at), True
                    self._refresh(holding)

    def on_entry(self, judged: Judged) -> None:
        verdict, message = judged.verdict, judged.message
        if self.holdings:
            for event in verdict.events:
                if (holding := self.holdings.get(event.request or "")) is not None:
                    self._on_event(holding, event, judged)
        if (
            judged.entry.sender == self._agent
            and verdict.id not in self.holdings
            and isinstance(message, _GRANTING)
            and message.session == self._session_id
            and judged.entry.position in self._reader.state.leases
        ):  # a grant or queue place for a call that was cancelled or timed out
            release = compose(wire.LeaseRelease, in_reply_to=verdict.id, refund=True)
            self._outbox.send_nowait(release)

    def _on_event(self, holding: LeaseState, event: Event, judged: Judged) -> None:
        if event.type == "lease.granted":
            if position_of(holding.request) in self._reader.state.leases:
                self._refresh(holding)
            return
        holding.ending = ending = event.type.partition(".")[2]
        now, sender = self._loop.time(), judged.entry.sender
        if ending == "released" and holding.phase == "release_in_flight":
            self._move(holding, "released")
        elif ending == "lapsed":
            stalled = holding.usable and holding.stalled_for(now)
            early = holding.loss("it lapsed early; the log's clock may have jumped forward")
            self._mark_lost(holding, holding.expiry(now) if now >= holding.valid_until else early)
            if event.token and holding.kind == "task" and not stalled:
                # The worker was healthy, so the task should not pay an attempt for this.
                self._outbox.send_nowait(compose(wire.LeaseRelease, token=event.token, refund=True))
        else:
            verb = "cancelled" if isinstance(judged.message, wire.TaskCancel) else ending
            reason = getattr(judged.message, "reason", None)
            why = f"{verb} by {sender} at {judged.entry.id}" + (f" ({reason})" if reason else "")
            self.abort(holding, why)

    def _mark_lost(self, holding: LeaseState, error: LeaseLost) -> None:
        if holding.usable:
            logger.warning("%s %r", self._agent, str(error))
        self._move(holding, "lost", error)

    def _move(self, holding: LeaseState, phase: Phase, error: LeaseLost | None = None) -> None:
        """The only writer of `phase` and `error`. Waiters hear of the grant and of the end."""
        assert phase in MOVES[holding.phase], f"{holding.label}: {holding.phase} to {phase}"
        holding.error = error or holding.error  # first, since other threads read both
        holding.phase = phase
        just_ended = holding.ended and self.holdings.pop(holding.request, None) is not None
        if phase == "held" or just_ended:
            for callback in tuple(holding.on_change):
                callback()

    def on_skip(self) -> None:
        for holding in list(self.holdings.values()):
            self._refresh(holding)

    def on_failure(self, error: Exception) -> None:
        self._timer.stop()
        for holding in list(self.holdings.values()):
            self.abort(holding, str(error))
