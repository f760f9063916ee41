"""The messages and the pure rules: no I/O, clock or randomness. specs/PROTOCOL.md is their text."""

from roomlog.protocol.entry import Entry
from roomlog.protocol.verdicts import Event, Verdict

__all__ = ["Entry", "Event", "Verdict"]
