"""Every supervisor here has the same name."""

import signal

import pytest

from support.processes import freeze, thaw
from support.waiting import eventually_sync

HALFWAY = """
import asyncio, os, signal, sys
import supervisor
from roomlog.agents import Leader

announce = Leader.announce

async def announce_half(self, topic, task_id):
    if task_id == "section-25" and self.epoch == 1:
        if sys.argv[1] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        print("halfway", flush=True)
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
    return await announce(self, topic, task_id=task_id)

Leader.announce = announce_half
asyncio.run(supervisor.supervise())
"""


def printed(process):
    return process.communicate(timeout=120)[0].splitlines()


def assert_one_plan_done_once(status):
    plan = status["records"]["plan"]
    assert plan["version"] == 1
    results = {name: task["result"] for name, task in status["tasks"].items()}
    assert results == {f"section-{n}": f"All about topic {t}" for n, t in enumerate(plan["value"])}
    assert [len(task["history"]) for task in status["tasks"].values()] == [1] * 50


@pytest.mark.heavy
def test_one_killed_after_25_of_50_is_succeeded_without_replanning(start, run, observer):
    first = start("-c", HALFWAY, "die")
    assert printed(first) == ["planning"]
    assert first.returncode == -signal.SIGKILL
    assert len(observer.status()["tasks"]) == 25
    start("-m", "supervisor", "work")  # so every one of its results comes after its death
    start("-m", "supervisor", "approve")
    assert run("supervisor", "supervise") == ["epoch 2: 50 sections; publish: yes"]
    assert_one_plan_done_once(observer.status())


@pytest.mark.heavy
def test_a_frozen_twin_wakes_deposed_and_adds_nothing(start, run, observer, log_url, tmp_path):
    first = start("-c", HALFWAY, "wait")
    assert [first.stdout.readline(), first.stdout.readline()] == ["planning\n", "halfway\n"]
    freeze(first.pid, log_url)
    start("-m", "supervisor", "work")
    start("-m", "supervisor", "approve")
    assert run("supervisor", "supervise") == ["epoch 2: 50 sections; publish: yes"]
    (tmp_path / "go").touch()
    thaw(first.pid)
    deposed, report = printed(first)
    assert deposed.startswith("lost the coordinator's seat")
    assert report == "epoch 3: 50 sections; publish: yes"
    assert_one_plan_done_once(observer.status())


@pytest.mark.heavy
def test_an_approval_outlives_the_process_that_asked(start, run, observer):
    asker = start("-m", "supervisor", "supervise")
    start("-m", "supervisor", "work")
    eventually_sync(lambda: observer.status()["decisions"], timeout=90, interval=0.05)
    asker.kill()
    eventually_sync(lambda: not observer.status()["coordinator"]["holder"], interval=0.05)
    assert observer.decision("publish").status()["state"] == "open"
    reviewer = start("-m", "supervisor", "approve")
    assert observer.decision("publish").result(timeout_seconds=60) == "yes"
    reviewer.kill()
    assert run("supervisor", "supervise") == ["epoch 2: 50 sections; publish: yes"]
