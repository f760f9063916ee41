"""A worker, holder and leader that use only posts, their answers and long polls.

With no flaw it behaves well. `python http_agent.py FLAW` is rude in that one way. `only-renews` is
not rude: it learns of the end of a lease from its next renewal, which rule A3 allows.
"""

import json
import os
import re
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from hashlib import sha256
from http.client import HTTPConnection, HTTPException
from math import inf

FLAW = sys.argv[1] if __name__ == "__main__" and len(sys.argv) > 1 else None
stopping = threading.Event()


class Lost(Exception):
    pass


def say(op, **fields):
    os.write(1, json.dumps({"op": op, **fields}).encode() + b"\n")


def call(path, message=None):
    """Tries until it has an answer that is not a 503."""
    headers = {"Authorization": f"Bearer {os.environ['ROOMLOG_TOKEN']}"}
    while True:
        connection = HTTPConnection(os.environ["ROOMLOG_GATEWAY"].removeprefix("http://"))
        with suppress(OSError, HTTPException):
            url = f"/v1/rooms/{os.environ['ROOMLOG_ROOM']}/{path}"
            body = message and json.dumps(message)
            connection.request("POST" if message else "GET", url, body, headers)
            response = connection.getresponse()
            answer = json.load(response)
            if answer.get("code") == "history_changed" and FLAW != "shrugs":
                os._exit(1)
            if answer.get("duplicate") and FLAW == "fears-duplicates":
                return {"ok": False}
            if response.status != 503:
                return answer
        if FLAW == "rereads":
            path = re.sub(r"after=\w+&fingerprint=[\w-]+", "after=msg_0", path)
        if message and FLAW == "rekeys":
            message["idempotency_key"] += "-again"
        if message and FLAW == "hopes":
            return {"ok": True}
        time.sleep(0.05)


def post(type, **fields):
    return call("messages", {"type": type, "idempotency_key": uuid.uuid4().hex, **fields})


def follow(types):
    place = "after=msg_0"
    while "messages" in (page := call(f"messages?{place}&type={types}&wait=60")):
        place = f"after={page['next']}"
        if page["fingerprint"] and FLAW != "trusts-ids":
            place += f"&fingerprint={page['fingerprint']}"
        yield from page["messages"]


def background(job, *arguments):
    threading.Thread(target=job, args=arguments, daemon=True).start()


class Lease:
    """The threads that wait for the gateway only set fields, so a silent one holds up no timer."""

    def __init__(self, request):
        self.request, self.view, self.ended, self.valid_until = request, None, False, None
        background(self.keep)

    def keep(self):
        view = call(f"leases/{self.request}?wait=300")
        self.ended = "token" not in view
        background(self.watch)
        while not self.ended:
            sent = time.monotonic()
            lost = post("lease.renew", tokens=[view["token"]]).get("lost")
            self.ended |= bool(lost) and FLAW != "clings"
            self.view, self.valid_until = view, sent + 0.9 * view["lease_seconds"]
            time.sleep(max(0, sent + view["lease_seconds"] / 3 - time.monotonic()))

    def watch(self):
        if FLAW in ("shrugs", "trusts-ids"):  # by the log, where ids alone hide a new history
            for message in follow("lease.*"):
                events = message["verdict"].get("events", ())
                ours = [event["type"] for event in events if event.get("request") == self.request]
                self.ended |= bool(set(ours) - {"lease.granted"})
        elif FLAW not in ("only-renews", "clings", "never-looks"):
            call(f"leases/{self.request}?until=ended&wait=300")
            self.ended = True

    def check(self):
        late = time.monotonic() >= (self.valid_until or inf) and FLAW != "has-no-timer"
        if self.ended or late or stopping.is_set():
            raise Lost

    def toil(self, seconds, **what):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.check()
            say("work", **what)
            time.sleep(0.05)


def hold(type, use, **fields):
    verdict = post(type, **fields)
    if not verdict["ok"]:
        return
    lease = Lease(verdict["id"])
    try:
        while lease.valid_until is None:
            lease.check()
            time.sleep(0.02)
        lease.check()
        use(lease)
    except Lost:
        post("lease.release", in_reply_to=lease.request)
    lease.ended = True


def do_task(lease):
    if FLAW == "gives-up":
        raise Lost
    task, token = lease.view["task"], lease.view["token"]
    for step in task["required_steps"]:
        if task.get("steps", {}).get(step, {}).get("status") != "succeeded":
            if not post("task.step", token=token, step=step, status="started")["ok"]:
                raise Lost
            key = step_key(task["task_id"], step)
            lease.toil(task["payload"]["seconds"], step=step, key=key)
            post("task.step", token=token, step=step, status="succeeded")
    post("task.complete", token=token)


def step_key(task_id, step):
    room_id = call("messages?limit=1")["messages"][0]["room_id"]
    text = json.dumps([room_id, task_id, step], ensure_ascii=False, separators=(",", ":"))
    return sha256(text.encode()).hexdigest()[:32]


def obey():
    for message in follow("coordinator.directive"):
        if message["verdict"]["ok"] and not message["verdict"].get("duplicate"):
            say("obey", id=message["id"])


def worker():
    offered = threading.Event()

    def look():
        for message in follow("task.open"):
            if message["type"] == "task.announce" or FLAW != "takes-only-new":
                offered.set()

    background(obey)
    background(look)
    while not stopping.is_set():
        if offered.wait(0.05):
            offered.clear()
            hold("task.claim", do_task, lease_seconds=30)


def holder():
    length = 12 if FLAW in ("only-renews", "clings") else 600
    wanted = {"resources": ["conduct"], "wait_seconds": 600, "lease_seconds": length}
    while not stopping.is_set():
        hold("lease.acquire", lambda lease: lease.toil(inf), **wanted)


def leader():
    post("member.join", candidate=True)
    while not stopping.wait(0.2):
        epoch = call("state")["coordinator"]["epoch"] + 1
        hold("coordinator.heartbeat", lambda lease: lease.toil(inf), epoch=epoch)


if __name__ == "__main__":
    print("starting up, with a line that is no report", '{"op":"chatter"}', sep="\n", flush=True)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if FLAW == "vanishes" else stopping.set())
    {"worker": worker, "holder": holder, "leader": leader}[os.environ["ROOMLOG_ROLE"]]()
    post("member.leave")
