"""Sends a message, with the lease's token if there is one. Raises if it is refused."""

import warnings

from roomlog.agents._session.lease_manager import LeaseState
from roomlog.agents._session.session import Session
from roomlog.agents.errors import Refused, UnknownAgentWarning
from roomlog.agents.values import Fields
from roomlog.protocol.verdicts import Verdict


class Sender:
    """With a `holding`, every message carries its token, so the room refuses it after a loss."""

    def __init__(self, session: Session, holding: LeaseState | None = None) -> None:
        self.session = session
        self._holding = holding
        self._seat = holding if holding is not None and holding.kind == "seat" else None

    def fenced_by(self, holding: LeaseState) -> "Sender":
        """A sender with that lease's token. A leader's epoch stays, so that both must be live."""
        sender = Sender(self.session, holding)
        sender._seat = self._seat or sender._seat
        return sender

    async def send(self, fields: Fields) -> Verdict:
        """Send `fields`. Raises `LeaseLost` if its token or epoch is stale, else `Refused`."""
        if self._holding is not None:
            fields["token"] = self._holding.token
        if self._seat is not None:
            fields["epoch"] = self._seat.epoch
        verdict = await self.session.outbox.request(fields, self.session.timeout)
        fences = {"stale_token": self._holding, "stale_epoch": self._seat}
        if (lost := fences.get(verdict.code)) is not None:
            raise lost.loss(f"the room refused its {fields['type']}, {verdict.id}")
        if not verdict.ok:
            raise Refused(verdict)
        if verdict.unknown_agents:
            self._warn(fields["type"], verdict.unknown_agents)
        return verdict

    def _warn(self, kind: str, unknown_agents: tuple[str, ...]) -> None:
        from difflib import get_close_matches

        members = self.session.state.members
        for name in unknown_agents:
            if name in members:  # it has been heard from since, so its name is right
                continue
            close = get_close_matches(name, members, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            text = f"{kind!r} names {name}, whom this room has not heard from{hint}"
            warnings.warn(text, UnknownAgentWarning, stacklevel=4)
