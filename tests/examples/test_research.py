"""The research example with its workers killed."""

import json
import random
import socket
import threading
from collections import Counter
from datetime import datetime
from pathlib import Path
from runpy import run_path

import pytest

from support.waiting import eventually_sync

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TOPICS = [f"topic-{number}" for number in range(50)]
CALLS = 6 * (len(TOPICS) + 1)


@pytest.fixture
def provider(monkeypatch):
    with run_path(str(EXAMPLES / "model_provider.py"))["Provider"](per_second=0) as server:
        monkeypatch.setenv("PROVIDER_URL", server.url)
        monkeypatch.setenv("LEASE_SECONDS", "2")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("unsent", ["plan tides", "tides", ""])
def test_a_request_whose_caller_was_killed_before_its_turn_is_no_call(provider, unsent):
    request = "POST / HTTP/1.1\r\nIdempotency-Key: k\r\nContent-Length: 10\r\n\r\nplan tides"
    provider.per_second = 25
    with socket.create_connection(provider.server_address) as caller:
        with provider._lock:
            caller.sendall(request.removesuffix(unsent).encode())
            caller.shutdown(socket.SHUT_WR)
        assert caller.recv(1) == b""
    with socket.create_connection(provider.server_address) as caller:
        caller.sendall(request.encode())
        assert caller.recv(1)
    assert [call.prompt for call in provider.calls] == ["plan tides"]


def report_on(topic):
    angles = [f"{angle} of <plan {topic}>" for angle in ("history", "future")]
    return f"<draft from {[[f'<argue for {each}>', f'<argue against {each}>'] for each in angles]}>"


@pytest.mark.heavy
@pytest.mark.parametrize("log_url", ["sqlite", "nats"], indirect=True)
def test_50_trees_finish_on_4_slots_with_workers_killed_at_random(
    provider, start, observer, log_url, room_name
):
    rng, script = random.Random(5), EXAMPLES / "research.py"

    def answered():
        return [call for call in provider.calls if call.status == 200]

    reader = start(script, *TOPICS)
    eventually_sync(lambda: len(observer.tasks()["tasks"]) == len(TOPICS), timeout=60)
    workers = [start(script) for _ in range(2)]  # of two slots each
    eventually_sync(lambda: any(call.status == 429 for call in provider.calls), timeout=60)
    provider.per_second = 20  # still stricter than the example's limit
    eventually_sync(lambda: len(answered()) >= 10, timeout=60)
    urgent = observer.submit("research", "urgent", task_id="urgent", priority=5, max_attempts=20)
    urgent.signal("approval", True)  # long before it asks
    marks = sorted(rng.sample(range(15, CALLS - 20), 5))
    for mark in marks:
        eventually_sync(lambda mark=mark: len(answered()) >= mark, timeout=120)
        victim = workers.pop(rng.randrange(2))
        victim.kill()
        assert victim.wait() < 0
        workers.append(start(script))

    def all_await_approval():
        counts = observer.tasks(limit=1)["counts"]
        return (counts.get("completed"), counts.get("waiting")) == (103, 50) and all(
            observer.task(name).status()["steps"].get("draft", {}).get("status") == "succeeded"
            for name in TOPICS
        )

    eventually_sync(all_await_approval, timeout=180, interval=0.25)
    for worker in workers:
        worker.kill()
        worker.wait()
    for name in TOPICS:
        observer.task(name).signal("approval", name != "topic-7")
    start(script), start(script)
    assert reader.communicate(timeout=120)[0].splitlines() == [
        f"{name}: {'rejected' if name == 'topic-7' else report_on(name)}" for name in TOPICS
    ]
    assert urgent.result() == report_on("urgent")

    calls, prompts = provider.calls, [call.prompt for call in answered()]
    assert 2 < max(call.in_flight for call in calls) <= 5
    drafts = [prompt for prompt in dict.fromkeys(prompts) if prompt.startswith("draft")]
    passed = len(TOPICS) - drafts.index(report_on("urgent")[1:-1])
    assert passed >= 30
    # A call that a kill cut off before its result was logged is made again, under the same key.
    assert len(set(prompts)) == len({(call.prompt, call.key) for call in calls}) == CALLS
    log = [
        json.loads(line)
        for line in start("-m", "roomlog.cli", "export").communicate()[0].splitlines()
    ]
    finished = {
        entry["result"][1:-1]: datetime.fromisoformat(entry["ts"]).timestamp()
        for entry in log
        if entry["type"] == "task.step"
        and entry["status"] == "succeeded"
        and ":" not in entry["step"]
    }
    assert [call for call in calls if call.at > finished[call.prompt]] == []
    kinds = Counter(entry["type"] for entry in log)
    print(
        f"{len(marks) + 2} kills, {len(prompts) - CALLS} calls cut off and made again, "
        f"{len(calls) - len(prompts)} answered 429, at most {max(c.in_flight for c in calls)} at "
        f"once; the urgent run passed {passed}; {len(log)} entries: {kinds.most_common()}"
    )
