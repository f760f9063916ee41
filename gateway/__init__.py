"""Rooms over HTTP and WebSocket. Names load on first use: the web stack is an optional extra."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roomlog.gateway.server import Gateway
    from roomlog.gateway.settings import Settings

__all__ = ["Gateway", "Settings"]

_MODULES = {"Gateway": "server", "Settings": "settings"}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)
