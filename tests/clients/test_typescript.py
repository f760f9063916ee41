"""The TypeScript client as its users get it: packed, installed elsewhere, and run by Node."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from roomlog.agents import GiveUp, Task, join
from roomlog.bus import Trimmed, open_log
from roomlog.bus.history import history
from roomlog.bus.maintenance.compaction import compact
from roomlog.gateway import Gateway, Settings
from roomlog.protocol.messages import TaskAnnounce, TaskComplete, TaskStep
from support.gateway import gateway_process, issue
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / "tools" / "javascript" / "node_modules"
TSC = [TOOLS / ".bin" / "tsc", "--strict", "--target", "es2022", "--module", "node16"]
PAGES = [ROOT / "docs" / "how-to" / "typescript.md", ROOT / "clients" / "typescript" / "README.md"]
EXAMPLES = [
    code for page in PAGES for code in re.findall(r"```ts\n(.*?)```", page.read_text(), re.S)
]

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="session")
def programs(node_project):
    """The programs and the manual's examples, as JavaScript."""
    for program in (Path(__file__).parent / "programs").iterdir():
        shutil.copy(program, node_project)
    for number, code in enumerate(EXAMPLES):
        (node_project / f"example{number}.ts").write_text(code)
    # Every pytest process does this, so it only strips the types.
    stripping = ["--noCheck", "--noResolve", "--lib", "es5", *node_project.glob("*.ts")]
    subprocess.run([*TSC, *stripping], cwd=node_project, check=True)
    return node_project


@pytest.fixture
async def gateway(memory_url):
    async with Gateway(memory_url, Settings(port=0)) as gateway:
        yield gateway


@pytest.fixture
async def room(memory_url):
    async with join("main", "python", memory_url) as room:
        yield room


@pytest.fixture
async def start(programs):
    """`await start(program, *arguments, **environment)` gives a Node process."""
    async with AsyncExitStack() as stack:

        async def kill(process):
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

        async def start(program, *arguments, stderr=None, **env):
            process = await asyncio.create_subprocess_exec(
                *("node", programs / f"{program}.js", *arguments),
                env=os.environ | {"ROOMLOG_ROOM": "main"} | env,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
            stack.push_async_callback(kill, process)
            return process

        yield start


@pytest.fixture
async def node(start, gateway):
    """As `start`, through the gateway of `room`."""
    env = {"ROOMLOG_GATEWAY": gateway.url, "ROOMLOG_TOKEN": await gateway.issue("node")}
    return lambda *command, **more: start(*command, **env, **more)


def worker(**options):
    return "agent", json.dumps(options)


async def line_with(process, text):
    while text not in (line := (await process.stdout.readline()).decode()):
        assert line, f"it ended before it said {text!r}"
    return line.strip()


async def reaches(task, state):
    async def there():
        return (await task.status())["state"] == state

    await eventually(there, timeout=90)


async def applied(url, kind, room="main"):
    async with await open_log(url, room) as log:
        return [
            judged
            async for judged in history(log)
            if isinstance(judged.message, kind)
            and judged.verdict.ok
            and not judged.verdict.duplicate
        ]


@dataclass
class Done:
    by: str
    key: str


def done(key: str) -> Done:
    return Done("python", key)


def test_the_programs_and_examples_fit_the_installed_types(programs):
    with_node = ["--skipLibCheck", "--lib", "es2022", "--typeRoots", TOOLS / "@types"]
    # The package's own declarations are checked too, and need no types of Node's.
    alone = ["--skipDefaultLibCheck", "--lib", "es2022,webworker", "types.ts"]
    for arguments in ([*with_node, *programs.glob("*.ts")], alone):
        subprocess.run([*TSC, "--noEmit", *arguments], cwd=programs, check=True)


def test_the_compiler_says_why_it_refuses_what_json_cannot_hold(programs):
    marked = (programs / "values.ts").read_text()
    (programs / "unmarked.mts").write_text(marked.replace("// @ts-expect-error", ""))
    command = [*TSC, "--noEmit", "--skipLibCheck", "--lib", "es2022,webworker", "unmarked.mts"]
    ran = subprocess.run(command, cwd=programs, capture_output=True, text=True)
    errors = ran.stdout.split("unmarked.mts(")[1:]
    assert len(errors) == marked.count("// @ts-expect-error")
    assert [error for error in errors if "JSON cannot hold a Date, Map" not in error] == []


async def test_every_role_of_the_agent_kit(programs):
    command = [sys.executable, "-m", "roomlog.cli", "conformance", "--gateway", "--protocol", "2"]
    command += ["--jobs", "6", "--agent", f"node {programs / 'conduct.js'}"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(r": \d+ passed$", ran.stdout)


@pytest.mark.parametrize("protocol", ["1", "2"])
async def test_its_behaviour(node, gateway, protocol):
    other = await gateway.issue("other", role="operator")
    process = await node("behaviour", protocol, OTHER_TOKEN=other)
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()


async def test_what_counts_as_silence(start):
    process = await start("silence")
    output, _ = await process.communicate()
    assert process.returncode == 0, output.decode()


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
async def test_an_example_prints_what_its_comments_say(node, number):
    process = await node(f"example{number}", FORCE_COLOR="0")
    output, _ = await process.communicate()
    assert output.decode().splitlines() == re.findall(r"; // (.*)", EXAMPLES[number]) != []
    assert process.returncode == 0


async def test_python_resumes_a_killed_child_at_its_next_step(room, node):
    async def parent(task):
        payloads = [{}, {"hang": "two"}]
        children = [await task.spawn("child", each, key=n) for n, each in enumerate(payloads)]
        return await task.gather(children)

    async def child(task):
        steps = [await task.step(name, done, task.key(name)) for name in ("one", "two", "three")]
        assert steps[0] == Done("node", task.key("one"))
        return steps

    parents = asyncio.create_task(room.work([parent]))
    run = await room.submit(parent, task_id="r")
    process = await node(*worker(leaseSeconds=4))
    key = (await line_with(process, "r/1 two")).split()[-1]
    process.kill()
    await room.work([child], max_tasks=1, strict_steps=True)
    whole, resumed = await run.result()
    parents.cancel()
    assert [step["by"] for step in whole + resumed] == ["node"] * 4 + ["python"] * 2
    assert resumed[1]["key"] == key


@pytest.mark.parametrize(("first", "last"), [("python", "node"), ("node", "python")])
async def test_a_workflow_changes_language_with_every_kind_of_wait_logged(
    room, node, memory_url, first, last
):
    at_last_step = asyncio.Event()

    async def decline():
        raise ValueError("declined in Python")

    async def two(key: str) -> Done:
        if first == "python":
            at_last_step.set()
            await asyncio.Event().wait()
        return done(key)

    async def flow(task: Task):
        one = await task.step("one", done, task.key("one"))
        await task.emit("begun")
        try:
            await task.step("pay", decline)
        except Exception as error:
            caught = str(error)
        await task.sleep("nap", 0.1)
        go = await task.receive("go")
        try:
            await task.receive("never", within_seconds=0)
        except TimeoutError as error:
            late = type(error).__name__
        kids = [await task.spawn(leaf, 1, key="a/%"), await task.spawn(leaf, 0, key="é" * 300)]
        ends = await task.gather(kids, return_exceptions=True)
        choice = await task.wait_for(room.decision("plan"))
        passage = await task.wait_for(room.barrier("ready"))
        last = await task.step("two", two, task.key("two"))
        await task.emit("done")
        found = {"one": one, "caught": caught, "go": go, "late": late, "choice": choice}
        return found | {"ends": [str(end) for end in ends], "passage": passage, "two": last}

    async def leaf(task):
        if not task.payload:
            raise GiveUp("barren")
        return task.payload

    await (await room.propose("Go?", ["python"], within_seconds=99, proposal_id="plan")).vote("yes")
    await (await room.open_barrier("ready", ["python"], within_seconds=99)).checkin(7)
    leaves = asyncio.create_task(room.work([leaf]))
    run = await room.submit(flow, {"hang": "two"} if first == "node" else {}, task_id="f")
    for payload in (2**63, "one too many"):
        await run.signal("go", payload)
    if first == "node":
        process = await node(*worker(leaseSeconds=4))
        await line_with(process, "f two")
        process.kill()
    working = asyncio.create_task(room.work([flow], strict_steps=True))
    if first == "python":
        await at_last_step.wait()
        working.cancel()
        await node(*worker())
    result = await run.result()
    working.cancel()
    leaves.cancel()

    assert (result.pop("one")["by"], result.pop("two")["by"]) == (first, last)
    assert result.pop("caught").endswith(f"Error: declined in {first.title()}")
    good, bad = result.pop("ends")
    assert good == "1" and bad.endswith("is dead: barren")
    passage = {"arrived": {"python": 7}, "dropped": []}
    assert result == {"go": 2**63, "late": "TimeoutError", "choice": "yes", "passage": passage}
    assert [update.payload async for update in run.updates()] == ["begun", "done"]
    assert len(await applied(memory_url, TaskAnnounce)) == 3
    steps = await applied(memory_url, TaskStep)
    assert {each.message.step for each in steps if each.entry.sender == last} == {"two"}


async def test_big_integers_and_a_large_value_cross_exactly(room, node):
    payload = {"safe": 2**53 - 1, "odd": 2**53 + 1, "low": -(2**63), "float": 1e20}
    payload["text"] = 'é"\\ 12345678901234567890\n😀' * 260_000
    assert len(json.dumps(payload, ensure_ascii=False).encode()) > 8_000_000
    await node(*worker())
    result = await (await room.submit("echo", payload)).result()
    kinds = ["number", "bigint", "bigint", "number", "string"]
    assert result.pop("seen") == payload
    assert result == {"kinds": kinds, "sum": 2**64 - 1}


async def test_a_drain_lets_a_task_end_and_takes_no_other(room, node):
    first, second = await room.submit("gated"), await room.submit("gated")
    process = await node(*worker())
    await line_with(process, "waits")
    process.terminate()
    await line_with(process, "draining")
    process.send_signal(signal.SIGUSR2)
    assert await line_with(process, "started") == "started 1"
    assert await process.wait() == 0
    assert (await first.result(), (await second.status())["history"]) == ("node", [])


async def test_a_drain_hands_back_what_outlasts_its_grace(room, node):
    task = await room.submit("hold", max_attempts=1)
    process = await node(*worker(graceSeconds=0.1))
    await line_with(process, "holds")
    process.terminate()
    await line_with(process, "Suspended: its worker is stopping")
    assert await process.wait() == 0
    await reaches(task, "open")
    assert (await task.status())["attempts"] == 0


async def test_a_frozen_worker_learns_that_its_lease_is_lost(room, node):
    task = await room.submit("hold")
    process = await node(*worker(leaseSeconds=3, maxTasks=1))
    await line_with(process, "holds")
    process.send_signal(signal.SIGSTOP)
    await reaches(task, "open")
    process.send_signal(signal.SIGCONT)
    assert "the process suspended" in await line_with(process, "LeaseLost")
    assert await process.wait() == 0
    status = await task.status()
    assert (status["attempts"], status["late_results"]) == (1, [])


async def test_a_blocked_event_loop_sees_the_loss_before_any_timer(room, node):
    await room.submit("block", task_id="b")
    process = await node(*worker(leaseSeconds=2, maxTasks=1))
    output, _ = await process.communicate()
    assert output.decode().splitlines() == ["b aborted: true", "started 1"]


async def test_https_needs_a_certificate_that_it_trusts(room, start, memory_url, certificate):
    async with Gateway(memory_url, Settings(port=0, **certificate)) as gateway:
        env = {"ROOMLOG_GATEWAY": gateway.url, "ROOMLOG_TOKEN": await gateway.issue("node")}
        task = await room.submit("child", {})
        wary = await start(*worker(maxTasks=1), **env, TIMEOUT_SECONDS="2", stderr=subprocess.PIPE)
        assert "LogUnreachable" in (await wary.communicate())[1].decode()
        await start(*worker(), **env, NODE_EXTRA_CA_CERTS=str(certificate["tls_cert"]))
        assert len(await task.result()) == 3


async def test_a_worker_and_a_voter_outlive_a_compaction_that_overtakes_them(
    room, start, memory_url, tmp_path
):
    async def is_served(name):
        await (await room.submit("child", {})).result()
        return await (await room.propose(name, ["node"], within_seconds=99)).result() == "yes"

    async with Gateway(memory_url, Settings(port=0)) as gateway:
        env = {"ROOMLOG_GATEWAY": gateway.url, "ROOMLOG_TOKEN": await gateway.issue("node")}
        process = await start(*worker(), **env, VOTES="1")
        assert await is_served("before")
        process.send_signal(signal.SIGSTOP)
    missed = await room.propose("meanwhile", ["node"], within_seconds=99)
    for _ in range(5):
        await room.send("chat")
    async with await open_log(memory_url, "main") as log:
        await compact(log, str(tmp_path / "archive.jsonl"), keep=1)
    # A new gateway, since the old one had the entries in its cache.
    async with Gateway(memory_url, Settings(port=urlsplit(env["ROOMLOG_GATEWAY"]).port)):
        process.send_signal(signal.SIGCONT)
        assert await asyncio.wait_for(missed.result(), 30) == "yes"
        assert await is_served("after")


async def test_what_a_compaction_took_is_trimmed(room, start, memory_url, tmp_path):
    loud, quiet = await room.announce(), await room.announce()

    async def handler(task):
        if task.id == loud.id:
            await task.emit("begun")

    await room.work(handler, max_tasks=2)
    async with await open_log(memory_url, "main") as log:
        await compact(log, str(tmp_path / "archive.jsonl"), keep=1)
    with pytest.raises(Trimmed) as trimmed:
        await anext(loud.updates())
    first = trimmed.value.first
    async with Gateway(memory_url, Settings(port=0)) as gateway:
        await start(
            *worker(), ROOMLOG_GATEWAY=gateway.url, ROOMLOG_TOKEN=await gateway.issue("node")
        )
        assert await (await room.submit("lookBack", loud.id)).result() == [first, first]
        assert await (await room.submit("lookBack", quiet.id)).result() == [first, "none"]


async def test_a_task_may_wait_for_more_than_one_message_can_list(room, start, memory_url):
    async with Gateway(memory_url, Settings(port=0, rate=100_000)) as gateway:
        token = await gateway.issue("node")
        await start(*worker(), ROOMLOG_GATEWAY=gateway.url, ROOMLOG_TOKEN=token)
        task = await room.submit("crowd", 1001)
        await reaches(task, "waiting")
        waiting_for = (await task.status())["waiting_for"]
    assert len(waiting_for["signals"]) == 1000 and waiting_for["until"]


async def test_an_idle_worker_says_that_its_gateway_has_gone(room, start, memory_url):
    async with Gateway(memory_url, Settings(port=0)) as gateway:
        env = {"ROOMLOG_GATEWAY": gateway.url, "ROOMLOG_TOKEN": await gateway.issue("node")}
        process = await start(*worker(), stderr=subprocess.STDOUT, **env)
        await (await room.submit("child", {})).result()
    assert env["ROOMLOG_GATEWAY"] in await line_with(process, "still trying")


async def test_it_moves_on_from_a_killed_gateway_and_a_silent_one(start, nats_url, room_name):
    with ExitStack() as stack:
        killed, silent = (stack.enter_context(gateway_process(nats_url)) for _ in range(2))
        async with (
            Gateway(nats_url, Settings(port=0)) as sound,
            join(room_name, "python", nats_url) as room,
        ):
            held = await room.submit("gated")
            process = await start(
                *worker(concurrency=4),
                ROOMLOG_GATEWAY=f"{killed.url},{silent.url},{sound.url}",
                ROOMLOG_ROOM=room_name,
                ROOMLOG_TOKEN=await issue(nats_url, "node"),
            )
            await line_with(process, "waits")
            tasks = [await room.submit("child", {}, task_id=f"t{n}") for n in range(40)]
            await line_with(process, "t10 ")
            killed.process.kill()
            await line_with(process, "t25 ")
            silent.process.send_signal(signal.SIGSTOP)
            process.send_signal(signal.SIGUSR2)
            for task in (held, *tasks):
                await task.result()
                assert len((await task.status())["history"]) == 1
            process.kill()

    steps = await applied(nats_url, TaskStep, room_name)
    assert Counter(each.message.status for each in steps) == {"started": 121, "succeeded": 121}
    assert len(await applied(nats_url, TaskComplete, room_name)) == 41
