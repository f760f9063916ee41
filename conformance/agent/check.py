"""What a check of a live agent is, and which checks a call runs."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from roomlog.conformance.agent.room import TestRoom
from roomlog.conformance.reader.runner import select

Play = Callable[[TestRoom], Awaitable[None]]


@dataclass(frozen=True)
class Check:
    group: str  # the role that the agent is told to play
    name: str
    rules: tuple[str, ...]
    play: Play
    short_seat: bool = (
        False  # the seat's 3N is the kit's lease length; else the seat outlasts the check
    )
    extended: bool = False  # not in the basic set, which is fixed: see `choose`
    protocol: int = 1  # the lowest that it can be played on
    gateway: bool = False  # it can be played only through a gateway

    @property
    def basic(self) -> bool:
        return not self.extended and self.protocol == 1 and not self.gateway


def choose(
    checks: Sequence[Check], only: Sequence[str] = (), protocol: int = 1, gateway: bool = False
) -> list[Check]:
    """An agent that passes a call goes on passing it. So on protocol 1 and without a gateway, a
    check outside the basic set runs only if `only` names its role, and that role has no basic one.
    """
    basic_roles = {check.group for check in checks if check.basic}
    named = set(only) - basic_roles
    playable = [
        check
        for check in checks
        if check.protocol <= protocol
        and (gateway or not check.gateway)
        and (check.basic or gateway or protocol > 1 or check.group in named)
    ]
    for word in only:
        matching = select(checks, [word])
        if not set(matching) & set(playable):
            first = matching[0]
            flags = ["--gateway"] if first.gateway and not gateway else []
            if first.protocol > protocol or not flags:
                flags.append("--protocol 2")
            raise ValueError(f"the checks of {word!r} need {' and '.join(flags)}")
    return select(playable, only) if only else playable
