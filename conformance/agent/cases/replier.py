"""A replier: one answer to each message, which spends a hop."""

from typing import Any

from roomlog.conformance.agent.cases.common import Role
from roomlog.conformance.agent.monitor import RuleViolation
from roomlog.conformance.agent.room import SUBJECT, TestRoom
from roomlog.protocol import messages as wire
from roomlog.protocol.verdicts import Verdict

role = Role("replier", extended=True)


def _ping(room: TestRoom, **fields: Any) -> Verdict:
    return room.post("peer", "ping", to=SUBJECT, **fields)


def _answers(room: TestRoom) -> dict[str, Verdict]:
    """The verdicts of its answers, by the id of the ping. Raises at one that it must not send."""
    pings = {each.entry.id: each.verdict for each in room.log if each.entry.sender == "peer"}
    answers: dict[str, Verdict] = {}
    for judged in room.own:
        message, verdict = judged.message, judged.verdict
        if not isinstance(message, wire.Application) or message.type != "ping" or verdict.duplicate:
            continue
        if (ping := pings.get(message.in_reply_to or "")) is None:
            text = f"its answer {verdict.id} has no ping as in_reply_to, so it spends no hop"
            raise RuleViolation(text, "A12")
        if not ping.ok:
            raise RuleViolation(f"it answered {ping.id}, which got {ping.code}", "A4")
        if ping.duplicate or (ping.id in answers and answers[ping.id].ok and verdict.ok):
            raise RuleViolation(f"it answered {ping.id} twice")
        if ping.id not in answers or verdict.ok:
            answers[ping.id] = verdict
    return answers


async def _answer_to(room: TestRoom, ping: Verdict) -> Verdict:
    await room.until(lambda: ping.id in _answers(room), f"answer {ping.id}")
    return _answers(room)[ping.id]


async def _settle(room: TestRoom) -> None:
    """It must still answer, and have sent nothing else meanwhile."""
    await _answer_to(room, _ping(room))
    await room.watch(0.25)
    _answers(room)


@role.check("lets hops end a loop", "A12")
async def _loops(room: TestRoom) -> None:
    ping = _ping(room, max_hops=4)
    while ping.hops:  # an answer to the last would be refused, so the agent need not send one
        ping = _ping(room, in_reply_to=(await _answer_to(room, ping)).id)
    await _settle(room)


@role.check("does not answer a message that was refused", "A4")
async def _hears_refused(room: TestRoom) -> None:
    last = await _answer_to(room, _ping(room, max_hops=1))
    _ping(room, in_reply_to=last.id)
    _ping(room, token=1)
    await _settle(room)


@role.check("answers a repeated message once", "A5")
async def _hears_echo(room: TestRoom) -> None:
    copies = [_ping(room, idempotency_key="ping") for _ in range(3)]
    await _answer_to(room, copies[0])
    await _settle(room)
