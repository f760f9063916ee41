"""Says things to the room as the agent, or as the holder of a lease, and insists on being heard."""

import warnings

from roomlog.agents.errors import Refused, UnknownAgentWarning
from roomlog.agents.keeper import Holding
from roomlog.agents.link import Link
from roomlog.agents.outbox import Fields
from roomlog.protocol.verdicts import Verdict


class Voice:
    """With a `holding`, every message carries its fence, and is refused once that is lost."""

    def __init__(self, link: Link, holding: Holding | None = None) -> None:
        self.link = link
        self._holding = holding

    async def say(self, fields: Fields) -> Verdict:
        holding = self._holding
        if holding is not None:
            fields["token"] = holding.token
            if holding.kind == "seat":
                fields["epoch"] = holding.epoch
        verdict = await self.link.outbox.ask(fields, self.link.timeout)
        if holding is not None and verdict.code in ("stale_token", "stale_epoch"):
            raise holding.loss(f"the room refused its {fields['type']}, {verdict.id}")
        if not verdict.ok:
            raise Refused(verdict)
        if verdict.unknown_agents:
            self._warn(fields["type"], verdict.unknown_agents)
        return verdict

    def _warn(self, kind: str, strangers: tuple[str, ...]) -> None:
        from difflib import get_close_matches

        for name in strangers:
            close = get_close_matches(name, self.link.state.members, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            text = f"{kind!r} names {name}, whom this room has not heard from{hint}"
            warnings.warn(text, UnknownAgentWarning, stacklevel=4)
