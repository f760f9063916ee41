"""Which task an idle worker claims and when, so that a new task draws one claim, not forty."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from hashlib import blake2b
from math import log2

from roomlog.agents._session.presence import WORKER
from roomlog.agents._session.session import Session
from roomlog.bus.errors import LogUnreachable
from roomlog.protocol.model import Task
from roomlog.protocol.rules.claims import next_task
from roomlog.protocol.rules.resources import blocker
from roomlog.protocol.times import SECOND

_LEAST_STAGGER_SECONDS = 0.04
_MOST_STAGGER_SECONDS = 0.15
_MAX_DEPRIORITIZED = 1000
_SETTLE_SECONDS = 2.0  # for the results and refunds that an outage held up to land first

# Putting off a claim while the reader is behind.
_TOLERATED_LAG_LEASES = 0.1
_MOST_WAIT_LEASES = 3  # so that a worker which is always behind still works
_MOST_PAUSE_LAGS = 4
_MOST_PAUSE_SECONDS_A_MEMBER = 0.5  # a few workers need little time to take turns


class ClaimBackoff:
    """Picks a pool's next task, and delays its claim by this worker's rank for that task.

    Every worker computes the same ranking, so usually only the first claims. This only saves
    messages: the room grants a task once, however many claim it.
    """

    def __init__(
        self, session: Session, capabilities: Collection[str], names: Collection[str]
    ) -> None:
        self._names = names
        self._session = session
        self._capabilities = capabilities
        self._unfit = 0  # open tasks that were last seen not to fit
        self._unacked: dict[str, None] = {}
        self._seen: tuple[str, int] | None = None
        self._seen_at = 0.0
        self._share = session.rng.random()
        self._rank: int | None = None
        self._has_claimed = False

    def offer(self) -> tuple[Task | None, int]:
        """The task to go for, and about how many there are."""
        state = self._session.state
        if state.protocol > 1:
            self._unacked.clear()  # from before an upgrade
        task = next_task(state, self._capabilities, self._names)
        if task is None:
            self._unfit = state.ready.size
            return None, 0
        if task.id in self._unacked:
            return self._past_unacked(task), 1
        self._unfit = min(self._unfit, state.ready.size - 1)
        return task, state.ready.size - self._unfit

    def deprioritize(self, task_id: str) -> None:
        """Try other tasks first: this one's producer gave no ack. Protocol 2 does it by rule."""
        if self._session.state.protocol > 1:
            return
        self._unacked.pop(task_id, None)
        self._unacked[task_id] = None
        if len(self._unacked) > _MAX_DEPRIORITIZED:
            del self._unacked[next(iter(self._unacked))]

    def first_that(self, allowed: Callable[[Task], bool]) -> Task | None:
        """The first task in line that fits and is `allowed`, when the offer is passed over."""
        state, passed = self._session.state, []
        try:
            while (task := next_task(state, self._capabilities, self._names)) is not None:
                if task.id not in self._unacked and allowed(task):
                    break
                # Out of the index only during this search, which so costs what it skips.
                passed.append((task, task.passed_over))
                state.ready.remove(task)
        finally:
            for skipped, right_of_way in passed:
                skipped.passed_over = right_of_way
                state.ready.add(skipped)
        return task

    def _past_unacked(self, oldest: Task) -> Task:
        state, offered = self._session.state, set(self._capabilities)
        longest_ago = (
            task
            for task in map(state.tasks.get, self._unacked)
            if task is not None
            and task.state == "open"
            and offered.issuperset(task.capabilities)
            and blocker(state, task.resources) is None
        )
        return self.first_that(lambda task: True) or next(longest_ago, oldest)

    def turn(self, task: Task, backlog: int, *, just_freed: bool) -> float:
        """When to claim, on the loop's clock."""
        session = self._session
        if backlog >= len(session.state.members):
            return 0
        stagger = 4 * session.outbox.round_trip
        stagger = min(max(stagger, _LEAST_STAGGER_SECONDS), _MOST_STAGGER_SECONDS)
        if just_freed and session.reader.now() - task.changed > stagger * SECOND:
            return 0  # it has been waiting, so the others are busy
        if self._seen != (task.id, task.changed) or self._rank is None:
            self._seen, self._seen_at = (task.id, task.changed), session.loop.time()
            self._rank = self._rank_for(task)
        # Those ahead may be busy or dead, so the wait grows ever more slowly with the rank.
        return self._seen_at + stagger * log2(1 + max(0, self._rank + 1 - backlog))

    def after_outage(self, task: Task, slot: int, slots: int) -> float:
        """When `slot` may claim work that an outage cut short: spread over one heartbeat period."""
        session = self._session
        if not task.history or task.history[-1].outcome not in ("lapsed", "released"):
            return 0
        if session.outbox.in_outage:
            return session.loop.time() + _SETTLE_SECONDS
        spread = session.state.settings.heartbeat / SECOND
        return session.outbox.recovered_at + _SETTLE_SECONDS + spread * (slot + self._share) / slots

    async def wait_while_behind(self, lease_seconds: float) -> bool:
        """Put off a claim while the reader lags. Returns whether any time may have passed.

        Such a reader confirms its renewals late, and each task gives every reader more to read.
        """
        session, reader = self._session, self._session.reader
        waited, self._has_claimed = not self._has_claimed, True
        if waited:  # workers start together, and the lag shows only once they have read on
            with suppress(LogUnreachable):
                await reader.catch_up()
        give_up_at = session.loop.time() + _MOST_WAIT_LEASES * lease_seconds
        while (lag := session.outbox.lag) > _TOLERATED_LAG_LEASES * lease_seconds:
            position, left = reader.state.position, give_up_at - session.loop.time()
            for_all = _MOST_PAUSE_SECONDS_A_MEMBER * len(reader.state.members)
            pause = session.rng.random() * min(_MOST_PAUSE_LAGS * lag, for_all, lease_seconds)
            await asyncio.sleep(min(pause, left))
            waited = True
            # With nothing more to read it has caught up, though the last entry was an old one.
            if pause >= left or reader.state.position == position:
                break
        return waited

    def _rank_for(self, task: Task) -> int:
        state, me = self._session.state, self._session.agent
        needs = {WORKER, *task.capabilities}

        def draw(name: str) -> bytes:
            return blake2b(
                f"{task.changed} {task.position} {name}".encode(), digest_size=8
            ).digest()

        mine = draw(me)
        return sum(
            needs.issubset(member.capabilities)
            and task.name in (member.names or (None,))
            and state.is_live(name, state.clock)
            and draw(name) < mine
            for name, member in state.members.items()
        )
