"""A room's state: a pure function of its log. Only the rules change it."""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Final

from roomlog.protocol.indexes.idempotency import Keys
from roomlog.protocol.indexes.links import Links
from roomlog.protocol.indexes.priority_queue import PriorityQueue
from roomlog.protocol.indexes.ready_tasks import ReadyTasks
from roomlog.protocol.indexes.resources import ResourceIndex
from roomlog.protocol.messages import DEFAULT_MAX_BYTES, PROTOCOL, RoomOpen
from roomlog.protocol.model import (
    FINISHED_STATES,
    Barrier,
    Decision,
    Lease,
    Limit,
    Member,
    Record,
    Seat,
    Settings,
    Task,
)
from roomlog.protocol.times import micros, parse_time
from roomlog.protocol.verdicts import Code, Event, Verdict

if TYPE_CHECKING:
    from roomlog.protocol.finished_tasks import Pages

# Kinds of deadline. Snapshots store the numbers, and their order breaks the last ties (rule J1).
LEASE_END: Final = 0
TASK_EXPIRY: Final = 1
TASK_BACKOFF: Final = 2
DECISION_END: Final = 3
BARRIER_END: Final = 4
FORGET_TASK: Final = 5
FORGET_DECISION: Final = 6
FORGET_BARRIER: Final = 7
FORGET_RECORD: Final = 8
FORGET_MEMBER: Final = 9
TASK_WAKE: Final = 10
TASK_TURN: Final = 11
LIMIT_PERIOD: Final = 12
OPEN_PAGE: Final = -1  # opens a page of finished tasks; not in the spec, and never stored
Deadline = tuple[int, Any]  # a kind, and the request or id that it concerns


def settings_of(message: RoomOpen) -> Settings:
    heartbeat, remember = micros(message.heartbeat_seconds), micros(message.remember_seconds)
    return Settings(message.room_id, heartbeat, remember, message.limits)


class RoomState:
    """All that a room remembers after the entry at `position`, and indexes over it.

    Two readers of one log hold the same state at the same position, whether they replayed it or
    loaded a snapshot. `newest` makes this a reader that knows no later protocol than that.
    """

    def __init__(self, newest: int = PROTOCOL) -> None:
        self.newest = newest
        self.protocol = 1  # unless the first entry says otherwise
        self.settings = settings_of(RoomOpen(protocol=1))
        self.upgraded_at: int | None = None
        self.max_bytes = DEFAULT_MAX_BYTES
        self.position = 0
        self.ts = 0
        self.clock = 0
        self.last_token = 0
        self.members: dict[str, Member] = {}
        self.tasks: MutableMapping[str, Task] = {}
        self.leases: dict[int, Lease] = {}  # by request, with standing claims and queue places
        self.records: dict[str, Record] = {}
        self.version_floor = 0  # no forgotten record had a higher version
        self.limits: dict[str, Limit] = {}
        self.seat = Seat()
        self.decisions: dict[str, Decision] = {}
        self.barriers: dict[str, Barrier] = {}
        self.deadlines: PriorityQueue[Deadline] = PriorityQueue()
        self.forgetting: PriorityQueue[Deadline] = (
            PriorityQueue()
        )  # apart, since nobody waits for these
        self.keys = Keys()
        self.hops: dict[int, int] = {}
        self.hops_order: deque[int] = deque()  # an OrderedDict is three times as slow to load
        self.hops_forgotten = 0

        # Indexes, which a snapshot leaves out.
        self.by_token: dict[int, Lease] = {}
        self.held = ResourceIndex()
        self.queue = ResourceIndex()
        self.ready = ReadyTasks()
        self.task_of_token: MutableMapping[int, Task] = {}  # past attempts too
        self.candidates: set[str] = set()
        self.blockers = Links[int, int]()  # from each queue place to one request in its way
        self.waits = Links[str, tuple[str, str]]()  # from each task to what it last waited for
        self.limit_queues: dict[str, PriorityQueue[int]] = {}
        self.size = 0

        # Where finished tasks are kept, which changes no verdict.
        self.pages: Pages | None = None
        self.on_finished: Callable[[Task], None] | None = None  # it may move their values out

        # About the entry being judged.
        self.entry_id = ""
        self.events: list[Event] = []
        self.entry_size = 0  # it stays 0 in protocol 1, which counts no bytes
        self.unblocked: list[int] = []  # queue places whose blocker has gone
        self.limits_to_serve: set[str] = set()

    @property
    def next_deadline(self) -> int | None:
        """When a `room.tick` would next change something that an agent can be waiting for."""
        return self.deadlines.heap[0][0] if self.deadlines.heap else None

    def is_overdue(self, now: int) -> bool:
        """Whether a deadline has passed by `now` that only another entry can fire."""
        return (due := self.next_deadline) is not None and due <= now

    @property
    def coordinator(self) -> Lease | None:
        return None if self.seat.request is None else self.leases[self.seat.request]

    @property
    def decoded_tasks(self) -> Mapping[str, Task]:
        """`tasks` less the finished ones in closed pages, in no order. Reading it opens none."""
        return self.tasks if self.pages is None else self.pages.tasks

    def unfinished_tasks(self) -> list[Task]:
        """In the order of their announcements."""
        found = (task for task in self.decoded_tasks.values() if task.state not in FINISHED_STATES)
        return sorted(found, key=lambda task: task.position)

    def coordinates(self, agent: str) -> bool:
        lease = self.coordinator
        return lease is not None and lease.holder == agent

    def is_live(self, agent: str, clock: int) -> bool:
        member = self.members.get(agent)
        if member is None or member.left:
            return False
        return clock < member.heard + self.settings.liveness_timeout

    def unknown_agents(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(names) if name not in self.members)

    def deadline_of(self, expires_at: str) -> int:
        return self.clock + parse_time(expires_at) - self.ts

    def set_deadline(self, kind: int, subject: int | str, deadline: int) -> None:
        self.deadlines.put((kind, subject), deadline, self.position)

    def forget_later(self, kind: int, subject: str) -> None:
        self.forgetting.put((kind, subject), self.clock + self.settings.remember, self.position)

    def open_page(self, number: int) -> None:
        assert self.pages is not None
        self.pages.open(number)

    def charge(self, thing: Task | Lease | Decision | Barrier) -> None:
        """Count the entry's bytes for as long as `thing` is remembered (rule O5)."""
        thing.size += self.entry_size
        self.size += self.entry_size

    def accept(self, **fields: Any) -> Verdict:
        """The commonest rules make their `Verdict` themselves: passing keywords on is slow."""
        return Verdict(self.entry_id, True, "applied", **fields)

    def refuse(self, code: Code, detail: str, **fields: Any) -> Verdict:
        return Verdict(self.entry_id, False, code, detail=detail, **fields)

    def refuse_full(self, what: str, limit: int) -> Verdict:
        return self.refuse("limit_exceeded", f"the limit of {limit:,} {what} is reached")
