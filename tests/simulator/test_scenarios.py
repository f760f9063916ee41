import asyncio
import random
import re
import shutil
import sys
from pathlib import Path

import pytest

from roomlog.agents import Park
from roomlog.simulator import SimulationFailed, simulate, simulated

SAMPLE = Path(__file__).parent / "sample"


def edited(tmp_path, old, new):
    shutil.copy(SAMPLE / "billing.py", tmp_path)
    text = (SAMPLE / "billing.toml").read_text()
    assert old in text
    (tmp_path / "billing.toml").write_text(text.replace(old, new))
    return tmp_path / "billing.toml"


def test_a_keyed_effect_happens_once():
    assert len(simulate(SAMPLE / "billing.toml", range(8))) == 8


@pytest.mark.heavy
def test_the_room_that_the_docs_time_passes():
    assert len(simulate(SAMPLE / "five_agents.toml", [1, 2])) == 2


def test_an_unkeyed_effect_is_found_out(tmp_path):
    with pytest.raises(SimulationFailed, match="somebody was charged twice") as failure:
        simulate(edited(tmp_path, "billing:bill", "billing:bill_without_a_key"), range(50))
    report = failure.value.report
    assert f"billing.toml --seed {report['seed']}" in str(failure.value)
    assert 0 < len(report["shrunk"]["faults"]) < len(report["faults"])
    timeline = "\n".join(report["shrunk"]["timeline"])
    assert "lease.lapsed" in timeline and "member.heartbeat -> applied\n" not in timeline


def test_windows_files_are_read(tmp_path):
    path = edited(tmp_path, "\n", "\r\n")
    text = path.read_bytes().decode()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert len(simulate(path, [1])[0].effects) == 10


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("count = 3", "cuont = 3", "agents[0].cuont: there is no such key; did you mean count?"),
        ("count = 3", 'count = "3"', "agents[0].count: input should be a valid integer, not '3'"),
        ("seconds = 60", "seconds = nan", "seconds: input should be a finite number"),
        ('"crash"', '"crush"', "faults[0].kind: there is no fault 'crush'; did you mean crash?"),
        ('"crash"', '"outage"', "faults[0]: outage takes no `agent`"),
        ('"crash"', '"skew"', "faults[0]: skew needs `amount`"),
        ('"worker-1"', '"worker-9"', "faults[0].agent: there is no agent 'worker-9'"),
        (
            "billing:bill",
            "billing:bil",
            "agents[0].handler: billing has no bil; did you mean bill?",
        ),
        ("billing:bill", "nowhere:bill", "agents[0].handler: cannot import nowhere"),
        ("billing:bill", "billing:charged_once", "agents[0].handler: it must be an `async def`"),
        ("billing:charged_once", "billing:bill", "check: it must be a plain `def`"),
        ('"worker"', '"a b"', "agents[0].name: "),
        ("[[agents]]", "[agents]", "agents: it is a list of tables: write [[agents]]"),
        ("count = 10", 'depends_on = ["x"]', "tasks[0].depends_on: no earlier task is 'x'"),
        ("count = 10", 'resources = ["../x"]', "tasks[0]: "),
        ("seconds = 60", "version = 2", "version: input should be 1"),
        ("seconds = 60", "seconds = ", "is not TOML: Invalid value (at line 1"),
    ],
)
def test_an_error_names_the_key(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        simulate(edited(tmp_path, old, new))
    assert "\n" not in str(error.value)


def one_task(handler, **task):
    return {"agents": [{"name": "w", "handler": handler}], "tasks": [{"id": "t", **task}]}


def test_a_task_that_always_fails_is_a_failure_unless_it_may():
    async def broken(task):
        raise KeyError("url")

    with pytest.raises(SimulationFailed, match="task t is dead: KeyError: 'url'"):
        simulate(one_task(broken), [1])
    simulate(one_task(broken, may_fail=True), [1])


def test_a_parked_task_does_not_hold_up_the_end():
    async def unsure(task):
        await simulated().effect(task.id)
        raise Park("ask a person")

    scenario = one_task(unsure)
    scenario["tasks"].append({"id": "next", "depends_on": ["t"]})
    assert simulate(scenario, [1])[0].effects == {"t": 1}


def test_code_that_hangs_or_raises_is_named():
    async def waits_for_ever(room):
        await room.barrier("never").result()

    async def divides(room):
        return 1 / 0

    with pytest.raises(SimulationFailed, match="a#1 is still in waits_for_ever"):
        simulate({"settle_seconds": 30, "agents": [{"name": "a", "run": waits_for_ever}]}, [1])
    with pytest.raises(SimulationFailed, match=r"ZeroDivisionError.*test_scenarios.py"):
        simulate({"agents": [{"name": "a", "run": divides}]}, [1])


@pytest.mark.parametrize("fenced", [True, False])
def test_only_a_fence_stops_a_paused_holder(fenced):
    async def add_name(room):
        me = simulated()
        async with room.lease("list", lease_seconds=5, wait_seconds=60) as lease:
            fence = lease if fenced else None
            await me.write("list", [*await me.read("list", [], fence=fence), me.name], fence=fence)

    (outside,) = simulate(
        {
            "agents": [{"name": "n", "count": 3, "run": add_name}],
            "faults": [{"kind": "pause", "cue": "write", "seconds": 30}],
        },
        [1],
    )
    assert (len(set(outside.values["list"])) == 3) == fenced


def test_the_global_random_repeats_and_is_put_back():
    async def draws(room):
        await asyncio.sleep(random.random())
        await simulated().write("number", random.random())

    before = random.getstate()
    first, again, other = simulate({"agents": [{"name": "a", "run": draws}]}, [1, 1, 2])
    assert first.values == again.values != other.values
    assert random.getstate() == before


@pytest.mark.parametrize("end", [sys.exit, pytest.fail])
@pytest.mark.parametrize("place", ["run", "serve", "handler", "check"])
def test_an_exit_or_a_pytest_failure_fails_the_run(place, end):
    async def fine(task):
        pass

    async def ends(room_or_task):
        end("enough")

    scenario = one_task(fine, may_fail=True)
    if place == "check":
        scenario["check"] = lambda outside: end("enough")
    else:
        scenario["agents"][0][place] = ends
    with pytest.raises(SimulationFailed, match=r"(SystemExit|Failed): enough"):
        simulate(scenario, [1])


def test_an_exit_in_a_task_of_its_own_fails_the_run():
    async def leave():
        sys.exit(0)

    async def main(room):
        await asyncio.wait([asyncio.create_task(leave())])

    with pytest.raises(SimulationFailed, match="SystemExit: 0"):
        simulate({"agents": [{"name": "a", "run": main}]}, [1])


def test_a_module_that_exits_as_it_is_imported_is_named(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(ValueError, match="cannot import script: SystemExit"):
        simulate(edited(tmp_path, "billing:bill", "script:bill"))
