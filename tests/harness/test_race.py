"""Real processes on real logs."""

import json
from contextlib import ExitStack

import msgspec

import roomlog.agents
from roomlog.agents import join
from roomlog.bus import open_log
from roomlog.bus.history import history
from support.processes import python_process
from support.waiting import eventually

ROUNDS, RACERS = 200, 8
RACER = """
import asyncio, sys, msgspec
from roomlog.agents import join

async def main(url, name, agent, rounds):
    verdicts = []
    async with join(name, agent, url) as room:
        async for offer in room.messages("task.announce", after="msg_0"):
            claim = {"type": "task.claim", "task_id": offer["task_id"], "lease_seconds": 900}
            verdicts.append(await room.post(claim))
            await room.send("raced", to="producer")
            if len(verdicts) == int(rounds):
                break
    sys.stdout.buffer.write(msgspec.json.encode(verdicts))

asyncio.run(main(*sys.argv[1:]))
"""


async def test_eight_racers_have_one_winner_a_round_and_agree_with_a_replay(log_url, room_name):
    async with join(room_name, "producer", log_url) as room:
        with ExitStack() as stack:
            racers = [
                stack.enter_context(python_process(RACER, log_url, room_name, f"r{n}", ROUNDS))
                for n in range(RACERS)
            ]
            raced = room.messages("raced")
            for number in range(ROUNDS):
                await room.announce(task_id=f"t{number}")
                for _ in range(RACERS):
                    await anext(raced)
            await raced.aclose()
            seen = [json.loads(racer.stdout.read()) for racer in racers]
            await eventually(lambda: all(racer.poll() == 0 for racer in racers))

    async with await open_log(log_url, room_name) as log:
        replayed = {
            j.entry.id: json.loads(msgspec.json.encode(j.verdict)) async for j in history(log)
        }
    winners = set()
    for verdicts in zip(*seen, strict=True):
        assert sorted(v["code"] for v in verdicts) == ["applied", *["taken"] * (RACERS - 1)]
        assert len({verdict["holder"] for verdict in verdicts}) == 1
        assert all(verdict == replayed[verdict["id"]] for verdict in verdicts)
        winners.add(verdicts[0]["holder"])
    assert len(seen[0]) == ROUNDS
    assert len(winners) > 1, "it was no race"


def test_every_public_name_loads():
    assert all(getattr(roomlog.agents, name) for name in roomlog.agents.__all__)
