"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Self

from roomlog.bus.errors import LogBroken
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import Ref
from roomlog.protocol.packing import Sliceable


class Log(ABC):
    """One room's ordered log. It appends, reads and waits, and knows no rule.

    Positions count from 1 with no gaps. Every method but `follow` answers or raises
    `LogUnreachable` within seconds, though an append may first wait behind others that are being
    stored. A log stays usable after an outage of any length.
    """

    room: str
    replicated = False  # whether `follow` may be served by a replica
    may_diverge = False  # whether its replicas are known to part when a leader is lost
    leader: str | None = None  # the replica that last answered as the primary
    _takes_snapshots = True  # if not, its readers build none

    @abstractmethod
    async def append(self, sender: str, body: bytes) -> int:
        """Store `body` and return its position.

        Raises `LogUnreachable` if nothing was stored, and `OutcomeUnknown` if it may have been.
        """

    async def send(self, sender: str, body: bytes) -> None:
        """Append for a caller that takes reading the entry back as its only acknowledgement.

        A back end may return before the entry is stored, and may lose it without an error.
        """
        await self.append(sender, body)

    @abstractmethod
    async def last_position(self) -> int:
        """A position at or past every append acknowledged so far; 0 for an empty log."""

    @abstractmethod
    async def read(self, after: int, limit: int) -> list[Entry]:
        """Up to `limit` entries that follow position `after`, without waiting for new ones.

        Empty only if there are none. Raises `Trimmed` if the first of them was compacted away.
        """

    @abstractmethod
    def follow(self, last_seen: Entry | None) -> AsyncGenerator[list[Entry], None]:
        """Yield every entry after `last_seen` in batches, for ever, with no gap or repeat.

        It waits out outages. At the start and after each one it checks that the last entry seen
        is still there, and raises `HistoryChanged` if not, or `Trimmed` if it was compacted away.
        """

    async def load_snapshot(self) -> bytes | None:
        """The newest stored snapshot, unchecked. Snapshots are a cache, so keeping none is fine."""
        return None

    async def save_snapshot(self, position: int, snapshot: bytes) -> None:
        """Keep `snapshot`, taken at `position`, and drop older ones."""
        return None

    async def load_base(self) -> bytes | None:
        """The snapshot at which a compacted room was trimmed, unchecked. No later one drops it."""
        return None

    async def _load_spooled(self, *, base: bool) -> Sliceable | None:
        """`load_snapshot` or `load_base`, but a back end may keep a large one out of memory."""
        return await (self.load_base() if base else self.load_snapshot())

    async def _save_spooled(self, position: int, snapshot: Sliceable) -> None:
        """`save_snapshot`, for one that is in a file."""
        await self.save_snapshot(position, snapshot[:])

    async def put_value(self, ref: Ref, data: bytes) -> None:
        """Store a large value beside the log, as durably as an append. A repeat is harmless."""
        raise LogBroken(f"the log of room {self.room!r} has no store for large values")

    async def get_value(self, ref: Ref) -> bytes | None:
        """What is stored under `ref`, unchecked, or None."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Free the connection. Closing twice is harmless."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
