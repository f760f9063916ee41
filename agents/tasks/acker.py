"""The producer's side of a claim: acks the standing claim, then announces the task closed."""

import asyncio

from roomlog.agents._session.lease_manager import LeaseManager
from roomlog.agents._session.outbox import Outbox
from roomlog.agents.values import Fields, compose
from roomlog.bus.reader import Listener, Reader
from roomlog.protocol import messages as wire
from roomlog.protocol.entry import message_id
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Judged, Verdict


class ClaimAcker(Listener):
    """Acks the claims on tasks announced under this agent's name, by any of its processes.

    While this agent coordinates, it also acks for producers that are gone or slow. It keeps no
    state of its own: the room accepts one ack for a claim, so a repeat is harmless.
    """

    def __init__(self, reader: Reader, outbox: Outbox, leases: LeaseManager, agent: str) -> None:
        self._reader = reader
        self._outbox = outbox
        self._leases = leases
        self._agent = agent

    def on_entry(self, judged: Judged) -> None:
        verdict = judged.verdict
        if verdict.state == "claimed" and judged.entry.position in self._reader.state.leases:
            self._consider(judged.entry.position)

    def on_skip(self) -> None:
        self.review()

    def review(self) -> None:
        """Consider every claim that still waits for its ack, as after a join or an election."""
        for request, lease in self._reader.state.leases.items():
            if lease.task_id is not None and lease.token is None:
                self._consider(request)

    def _consider(self, request: int, overdue: bool = False) -> None:
        state = self._reader.state
        lease = state.leases.get(request)
        if lease is None or lease.task_id is None or lease.token is not None:
            return
        task = state.tasks[lease.task_id]
        ack = compose(wire.TaskAck, task_id=task.id, in_reply_to=message_id(request))
        patience = state.settings.liveness_timeout / SECOND
        if task.producer == self._agent:
            self._send(ack, patience)
        elif seat := next((h for h in self._leases.holdings.values() if h.kind == "seat"), None):
            if overdue or not state.is_live(task.producer, state.clock):
                ack |= {"epoch": seat.epoch, "token": seat.token}
                self._send(ack, patience)
            else:
                asyncio.get_running_loop().call_later(patience / 3, self._consider, request, True)

    def _send(self, ack: Fields, patience: float) -> None:
        def answered(verdict: Verdict, sent_at: float) -> None:
            if verdict.ok and verdict.task_id is not None:
                closed = compose(wire.TaskClosed, task_id=verdict.task_id)
                self._outbox.send_nowait(closed, patience)
            elif verdict.code == "limit_exceeded" and ack["idempotency_key"] is not None:
                # Its keys are full (rule O6), and every worker would wait. An ack needs none.
                self._send(ack | {"idempotency_key": None, "expires_at": None}, patience)

        self._outbox.send_nowait(ack, patience, answered)
