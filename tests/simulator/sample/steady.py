import asyncio


async def summarize(task):
    await task.step("fetch", asyncio.sleep, 2)
    await task.step("summary", asyncio.sleep, 8)
