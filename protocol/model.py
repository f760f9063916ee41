"""The things that a room remembers. Times are microseconds on the room clock.

The field names are a stored format: snapshots are these structs as JSON. A field that protocol 1
lacks keeps its default in a protocol 1 room, so it is left out there. A `size` is the bytes that
count towards the room's `max_bytes` (rule O5). A user's value is kept packed, and read
through a property with its stored name.
"""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import force_setattr

from roomlog.protocol.messages import Limits, Mode, Ref, StepStatus
from roomlog.protocol.packing import Packed, pack, unpacked
from roomlog.protocol.verdicts import LateResult, Step

TaskState = Literal[
    "blocked",
    "open",
    "claimed",
    "running",
    "waiting",
    "backoff",
    "parked",
    "completed",
    "dead",
    "cancelled",
    "expired",
]
FAILED_STATES = frozenset({"dead", "cancelled", "expired"})
FINISHED_STATES = FAILED_STATES | {"completed"}
DecisionState = Literal["open", "locked", "committed", "failed"]
BarrierState = Literal["open", "escalated", "released", "aborted"]
Ending = Literal["released", "lapsed", "revoked", "timed_out"]


class Settings(Struct, frozen=True):
    room_id: str | None
    heartbeat: int
    remember: int
    limits: Limits

    @property
    def liveness_timeout(self) -> int:
        """3N: how long a silence may last."""
        return 3 * self.heartbeat


class Member(Struct, omit_defaults=True, gc=False):
    heard: int
    left: bool = False
    candidate: bool = False
    capabilities: tuple[str, ...] = ()
    names: tuple[str, ...] = ()


class Lease(Struct, omit_defaults=True, gc=False):
    """What one request holds. With no `token` yet it is a standing claim or a queue place."""

    request: int
    kind: Literal["resource", "task", "seat", "limit"]
    holder: str
    length: int
    session: str | None = None
    resources: tuple[str, ...] = ()
    mode: Mode = "exclusive"
    note: str | None = None
    task_id: str | None = None
    token: int | None = None
    deadline: int = 0
    wait_until: int | None = None  # set only while it is a queue place
    shown_token: int | None = None
    limit: str | None = None
    priority: int = 0
    size: int = 0


class Limit(Struct, omit_defaults=True, gc=False):
    """A bound on the leases that the whole fleet holds at once, or starts in a period."""

    name: str
    position: int
    at_once: int | None = None
    starts: int | None = None
    period: int = 0
    held: int = 0
    counted_until: list[int] = []  # for each recent start, sorted


class Attempt(Struct, omit_defaults=True, gc=False):
    token: int
    holder: str
    started: int
    outcome: str = "running"
    error: str | None = None
    counted: bool = True


class Wait(Struct, omit_defaults=True, gc=False):
    """What a task last waited for. It outlasts the wait, so that the room remembers these."""

    tasks: tuple[str, ...] = ()
    unfinished: dict[str, None] = {}
    needed: int = 0  # how many more of `unfinished` must finish
    signals: tuple[str, ...] = ()
    decisions: tuple[str, ...] = ()
    barriers: tuple[str, ...] = ()
    until: int | None = None

    @property
    def subjects(self) -> list[tuple[str, str]]:
        kinds = (("task", self.tasks), ("decision", self.decisions), ("barrier", self.barriers))
        return [(kind, name) for kind, names in kinds for name in names]


class Signal(Struct, frozen=True, omit_defaults=True, gc=False):
    by: str
    packed_payload: Packed = field(default=None, name="payload")
    payload_ref: Ref | None = None

    payload = unpacked("packed_payload")

    def __post_init__(self) -> None:
        force_setattr(self, "packed_payload", pack(self.packed_payload))


class KeptStep(Struct, frozen=True, omit_defaults=True, gc=False):
    """A `Step` as the state holds it."""

    status: StepStatus
    by: str
    packed_result: Packed = field(default=None, name="result")
    result_ref: Ref | None = None
    usage: dict[str, int] | None = None
    arguments: str | None = None  # protocol 2: the digest that its last start gave

    result = unpacked("packed_result")

    def __post_init__(self) -> None:
        force_setattr(self, "packed_result", pack(self.packed_result))

    def shown(self) -> Step:
        return Step(self.status, self.by, self.result, self.result_ref, self.usage)


class KeptLateResult(Struct, frozen=True, omit_defaults=True, gc=False):
    """A `LateResult` as the state holds it."""

    by: str
    step: str | None = None
    packed_result: Packed = field(default=None, name="result")
    result_ref: Ref | None = None

    result = unpacked("packed_result")

    def __post_init__(self) -> None:
        force_setattr(self, "packed_result", pack(self.packed_result))

    def shown(self) -> LateResult:
        return LateResult(self.by, self.step, self.result, self.result_ref)


class Task(Struct, omit_defaults=True, gc=False):
    id: str
    position: int
    producer: str
    announced: int
    packed_payload: Packed = field(default=None, name="payload")
    capabilities: tuple[str, ...] = ()
    required_steps: tuple[str, ...] = ()
    depends_on: tuple[str, ...] = ()
    resources: tuple[str, ...] = ()
    max_attempts: int = 3
    ack: Literal["producer", "auto"] = "auto"
    state: TaskState = "open"
    changed: int = 0
    request: int | None = None  # of the standing claim or the live lease
    attempts: int = 0
    history: tuple[Attempt, ...] = ()
    steps: dict[str, KeptStep] = {}
    late_results: tuple[KeptLateResult, ...] = ()
    waiting_on: tuple[str, ...] = ()
    dependants: dict[str, None] = {}
    packed_result: Packed = field(default=None, name="result")
    error: str | None = None
    died_of: Literal["attempts", "failure", "dependency", "ancestor"] | None = None
    name: str | None = None
    parent: str | None = None
    children: dict[str, None] = {}
    priority: int = 0
    start_at: int | None = None  # as announced, on the log's clock
    start: int = 0
    after: tuple[str, ...] = ()
    meta: Any = None
    payload_ref: Ref | None = None
    result_ref: Ref | None = None
    wait: Wait | None = None
    wait_size: int = 0
    signals: dict[str, list[Signal]] = {}
    packed_update: Packed = field(default=None, name="update")
    update_sequence: int = 0
    update_size: int = 0
    usage: dict[str, int] = {}  # its descendants' too
    requeued: int | None = None  # the entry at which an unacked claim sent it to the back
    demoted_to: int | None = None  # the priority that it has there, until it is granted
    passed_over: bool = False
    dismissed: bool = False
    size: int = 0

    payload = unpacked("packed_payload")
    result = unpacked("packed_result")
    update = unpacked("packed_update")

    def __post_init__(self) -> None:
        self.packed_payload = pack(self.packed_payload)
        self.packed_result = pack(self.packed_result)
        self.packed_update = pack(self.packed_update)

    def shown_steps(self) -> dict[str, Step]:
        return {name: step.shown() for name, step in self.steps.items()}

    def shown_late_results(self) -> tuple[LateResult, ...]:
        return tuple(map(KeptLateResult.shown, self.late_results))


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    packed_value: Packed = field(name="value")
    version: int
    by: str
    value_ref: Ref | None = None
    size: int = 0

    value = unpacked("packed_value")

    def __post_init__(self) -> None:
        force_setattr(self, "packed_value", pack(self.packed_value))


class Seat(Struct, omit_defaults=True):
    epoch: int = 0
    request: int | None = None
    vacant_since: int | None = None


class Decision(Struct, omit_defaults=True, gc=False):
    id: str
    proposer: str
    question: str
    voters: tuple[str, ...]
    quorum: int
    options: tuple[str, ...]
    commit: Literal["proposer", "auto"]
    deadline: int
    state: DecisionState = "open"
    votes: dict[str, str] = {}
    choice: str | None = None
    packed_payload: Packed = field(default=None, name="payload")
    size: int = 0

    payload = unpacked("packed_payload")

    def __post_init__(self) -> None:
        self.packed_payload = pack(self.packed_payload)


class Barrier(Struct, omit_defaults=True, gc=False):
    phase: str
    opener: str
    roster: tuple[str, ...]
    fallback: Literal["quorum", "escalate"]
    quorum: int
    deadline: int
    state: BarrierState = "open"
    arrived: dict[str, Packed] = {}
    size: int = 0

    def __post_init__(self) -> None:
        self.arrived = {name: pack(payload) for name, payload in self.arrived.items()}

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(name for name in self.roster if name not in self.arrived)
