"""What a back end that holds the entries itself adds to `Log`."""

from abc import abstractmethod

from roomlog.bus.log import Log


class StoredLog(Log):
    """A log with direct access to its store, unlike one reached through a gateway.

    `save_snapshot` is as durable as an append. It leaves the stored snapshot in place only if
    that one is further on and the entry it was taken at is still in the log: so a slow writer
    cannot displace the snapshot that a trim relies on, and a rolled-back one shadows nothing.
    """

    @abstractmethod
    async def first_position(self) -> int:
        """The oldest position that has not been trimmed; 1 for an empty log."""

    @abstractmethod
    async def trim(self, before: int) -> None:
        """Drop the entries below position `before`, which must exist and is kept."""
