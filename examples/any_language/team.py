"""The Python side of a team in three languages: a lead, and one more worker.

The lead hands out texts to count, gathers everyone at a barrier, and holds a vote.
"""

import asyncio
import os

from roomlog.agents import join

ROOM = os.environ.get("ROOMLOG_ROOM", "words")
TEAM = {"bash-1": "bash", "node-1": "node", "python-1": "python"}
TEXTS = 60


async def lead():
    async with join(ROOM, "lead") as room:
        # One text that only each language can take shows that all are here. The rest are a race.
        needs = [[language] for language in TEAM.values()]
        first = [await room.announce({"text": "hello"}, capabilities=need) for need in needs]
        for task in first:
            await task.result()
        tasks = [
            await room.announce(
                {"text": "word " * n}, task_id=f"text-{n}", required_steps=["count"]
            )
            for n in range(1, TEXTS + 1)
        ]
        words = sum([await task.result() for task in tasks])
        print(f"{words} words in {TEXTS} texts")

        barrier = await room.open_barrier("counted", TEAM, within_seconds=120)
        print("checked in:", *sorted((await barrier.result()).arrived))
        vote = await room.propose(
            f"Publish {words}?", TEAM, proposal_id="publish", quorum=len(TEAM), within_seconds=120
        )
        print("publish:", await vote.result())


async def count_words(task):
    async def count():
        await asyncio.sleep(0.2)  # as if it asked a model
        return len(task.payload["text"].split())

    return await task.step("count", count)


async def worker():
    async with join(ROOM, "python-1", capabilities=["count", "python"]) as room:
        working = asyncio.create_task(room.work(count_words))
        await room.barrier("counted").checkin()
        async for proposal in room.proposals():
            await proposal.vote("yes")
            break
        working.cancel()


async def main():
    await asyncio.gather(lead(), worker())


asyncio.run(main())
