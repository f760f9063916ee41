from roomlog.simulator import simulated


async def bill(task):
    async def charge():
        await simulated().effect(f"charge {task.id}", key=task.key("charge"))

    await task.step("charge", charge)


async def bill_without_a_key(task):
    await task.step("charge", simulated().effect, f"charge {task.id}")


def charged_once(outside):
    assert len(outside.effects) == 10
    assert set(outside.effects.values()) == {1}, "somebody was charged twice"
