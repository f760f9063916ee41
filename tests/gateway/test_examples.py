"""The agents in examples/any_language, as real processes in one NATS room."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from roomlog.bus import open_log
from roomlog.bus.history import history
from roomlog.protocol.messages import TaskComplete, TaskStep
from support.gateway import gateway_process, issue

FOLDER = Path(__file__).parents[2] / "examples" / "any_language"
COMMANDS = {
    "bash-1": ["bash", FOLDER / "worker.sh"],
    "node-1": ["node", "agent.mjs"],
    "lead": [sys.executable, FOLDER / "team.py"],
}

pytestmark = pytest.mark.heavy


async def completions(log, count):
    async for judged in history(log, follow=True):
        count -= isinstance(judged.message, TaskComplete)
        if not count:
            return


async def test_three_languages_share_tasks_a_barrier_and_a_vote_though_a_gateway_dies(
    nats_url, room_name, node_project
):
    shutil.copy(FOLDER / "agent.mjs", node_project)
    with ExitStack() as stack:
        gateways = [stack.enter_context(gateway_process(nats_url)) for _ in range(2)]
        processes = {}
        for agent, command in COMMANDS.items():
            env = os.environ | {
                "ROOMLOG_URL": nats_url if agent == "lead" else "",
                "ROOMLOG_ROOM": room_name,
                "ROOMLOG_GATEWAY": ",".join(gateway.url for gateway in gateways),
                "ROOMLOG_TOKEN": await issue(nats_url, agent, rooms=[room_name]),
                "no_proxy": "127.0.0.1",
            }
            process = subprocess.Popen(
                command, cwd=node_project, env=env, stdout=subprocess.PIPE, text=True
            )
            processes[agent] = stack.enter_context(process)
            stack.callback(process.kill)
        async with await open_log(nats_url, room_name) as log, asyncio.timeout(150):
            await completions(log, 10)
            gateways[0].process.kill()
            output = {
                agent: (await asyncio.to_thread(process.communicate))[0].splitlines()
                for agent, process in processes.items()
            }
            applied = [
                judged
                async for judged in history(log)
                if judged.verdict.ok and not judged.verdict.duplicate
            ]

    assert [process.returncode for process in processes.values()] == [0, 0, 0]
    assert output["lead"] == [
        "1830 words in 60 texts",
        "checked in: bash-1 node-1 python-1",
        "publish: yes",
    ]
    done = [each for each in applied if isinstance(each.message, TaskComplete)]
    assert len(done) == 63
    assert {each.entry.sender for each in done} == {"bash-1", "node-1", "python-1"}
    steps = [each for each in applied if isinstance(each.message, TaskStep)]
    started = Counter(each.verdict.task_id for each in steps if each.message.status == "started")
    assert started == Counter(each.verdict.task_id for each in done)
    for agent in ("bash-1", "node-1"):
        assert output[agent] == [
            f"{json.dumps(each.verdict.task_id)}: {each.message.result} words"
            for each in done
            if each.entry.sender == agent
        ] + ["publish: yes"]
