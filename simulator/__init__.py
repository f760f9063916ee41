"""Runs agents, the real harness and the real rules through seeded faults, on virtual time.

Names load on first use.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from roomlog.simulator.actor import Outside as Outside
    from roomlog.simulator.actor import simulated as simulated
    from roomlog.simulator.scenario import SimulationFailed as SimulationFailed
    from roomlog.simulator.scenario import simulate as simulate

_MODULES = {
    "Outside": "actor",
    "simulated": "actor",
    "SimulationFailed": "scenario",
    "simulate": "scenario",
}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(__import__(f"{__name__}.{_MODULES[name]}", fromlist=[name]), name)
