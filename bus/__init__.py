"""The ordered log under a room, and its back ends.

Names load on first use, so that a short-lived process pays only for what it touches.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roomlog.bus.connect import open_log
    from roomlog.bus.errors import (
        Forbidden,
        HistoryChanged,
        LogBroken,
        LogUnreachable,
        NoSuchRoom,
        OutcomeUnknown,
        RoomlogError,
        Trimmed,
    )
    from roomlog.bus.log import Log
    from roomlog.bus.memory import MemoryLog
    from roomlog.bus.urls import redact_url, resolve_url

_MODULES = {
    "Forbidden": "errors",
    "HistoryChanged": "errors",
    "Log": "log",
    "LogBroken": "errors",
    "LogUnreachable": "errors",
    "MemoryLog": "memory",
    "NoSuchRoom": "errors",
    "OutcomeUnknown": "errors",
    "RoomlogError": "errors",
    "Trimmed": "errors",
    "open_log": "connect",
    "redact_url": "urls",
    "resolve_url": "urls",
}

__all__ = [
    "Forbidden",
    "HistoryChanged",
    "Log",
    "LogBroken",
    "LogUnreachable",
    "MemoryLog",
    "NoSuchRoom",
    "OutcomeUnknown",
    "RoomlogError",
    "Trimmed",
    "open_log",
    "redact_url",
    "resolve_url",
]


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)
