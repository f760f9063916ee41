import os
import random
import signal
from collections import Counter

import pytest

from roomlog.agents import TaskFailed
from support.waiting import eventually_sync

MAILER = """
import asyncio, os, sys
from pathlib import Path
from one_email_per_ticket import Mail, main

class Audited(Mail):
    async def send(self, reply, key):
        with open("requests", "a") as requests:
            print(reply.to, key, file=requests)
        receipt = await super().send(reply, key)
        try:
            os.symlink(str(os.getpid()), "first-victim")
        except FileExistsError:
            return receipt
        await asyncio.Future()  # so that one kill is sure to fall between a send and its report

    def find(self, key):
        return super().find(key) if sys.argv[1] == "reconcile" else None

asyncio.run(main(200, Audited(Path("outbox")), 2))
"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("log_url", "recovery"), [("sqlite", "reconcile"), ("nats", "resend")], indirect=["log_url"]
)
def test_200_tickets_with_workers_killed_at_random_give_200_emails(
    start, observer, tmp_path, recovery
):
    rng = random.Random(3)
    workers = [start("-c", MAILER, recovery) for _ in range(3)]

    def emails():
        return list(tmp_path.glob("outbox/*.eml"))

    eventually_sync((tmp_path / "first-victim").is_symlink, timeout=90)
    first = [worker.pid for worker in workers].index(int(os.readlink(tmp_path / "first-victim")))
    workers[first].kill()
    workers[first] = start("-c", MAILER, recovery)
    kills = 1
    for mark in sorted(rng.sample(range(1, 170), 10)):
        eventually_sync(lambda mark=mark: len(emails()) >= mark, timeout=90)
        victim = workers.pop(rng.randrange(3))
        victim.kill()
        kills += victim.wait() == -signal.SIGKILL
        workers.append(start("-c", MAILER, recovery))
    for worker in workers:
        assert worker.communicate(timeout=120)[0] == "200 tickets, 200 emails in outbox\n"

    recipients = Counter(email.read_text().splitlines()[0] for email in emails())
    assert recipients == {f"To: customer-{n}@example.com": 1 for n in range(200)}
    requests = (tmp_path / "requests").read_text().splitlines()
    assert len(set(requests)) == 200  # one key for each customer, on every attempt
    tasks = observer.status()["tasks"].values()
    interrupted = sum(len(task["history"]) > 1 for task in tasks)
    print(f"{kills} kills, {interrupted} tasks interrupted, {len(requests)} requests to send")
    assert interrupted
    assert recovery == "reconcile" or len(requests) > 200


WORKER = """
import os, signal, sys, time
from roomlog.agents import join_sync

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def handler(task):
    if task.payload == "once":
        return task.step("pay", die, once=True)
    time.sleep(0.3)
    if task.payload == "poison":
        die()
    time.sleep(0.3)
    return task.payload

with join_sync(agent="worker") as room:
    room.work(handler, concurrency=int(sys.argv[1]), lease_seconds=1.5)
"""


def work_until(start, done, concurrency=1):
    """Keeps one worker running, as a process manager would. Returns how often it died."""
    workers = [start("-c", WORKER, concurrency)]

    def restart_until_done():
        ended = done()  # first, so that the death which ended it is counted
        if workers[-1].poll() is not None:
            workers.append(start("-c", WORKER, concurrency))
        return ended

    eventually_sync(restart_until_done, timeout=120, interval=0.05)
    return len(workers) - 1


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("log_url", "concurrency"), [("sqlite", 4), ("nats", 1)], indirect=["log_url"]
)
def test_a_task_that_kills_its_workers_dies_and_the_rest_go_on(start, observer, concurrency):
    poison = observer.announce("poison")
    others = [observer.announce(n) for n in range(3)]

    def finished():
        return all(t["state"] in ("completed", "dead") for t in observer.status()["tasks"].values())

    assert work_until(start, finished, concurrency) == 3
    with pytest.raises(TaskFailed, match="attempt 3 of 3 ended with its lease lapsed"):
        poison.result()
    history = poison.status()["history"]
    assert [(each["holder"], each["outcome"]) for each in history] == [("worker", "lapsed")] * 3
    assert [task.result() for task in others] == [0, 1, 2]


def test_a_once_only_step_that_was_cut_off_waits_for_a_person(start, observer):
    task = observer.announce("once")
    assert work_until(start, lambda: task.status()["state"] == "parked") == 1
    assert task.status()["error"] == "step pay was started by worker and may have happened"
    task.retry("the bank shows it", succeeded=["pay"])
    assert task.result(timeout_seconds=60) is None
