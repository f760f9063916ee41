"""Section 8 of the spec: W1 to W4."""

import math
from types import SimpleNamespace

from plain_encoding import carried, micros, once
from plain_leases import refuse_if
from plain_tasks import FINISHED


class Waits:
    def task_wait(self, message):
        task = self.held_task(message)
        tasks, decisions, barriers, signals = (
            once(message.get(field, ())) for field in ("tasks", "decisions", "barriers", "signals")
        )
        for names, table, code in (
            (tasks, self.tasks, "unknown_task"),
            (decisions, self.decisions, "unknown_proposal"),
            (barriers, self.barriers, "unknown_barrier"),
        ):
            unknown = [name for name in names if name not in table]
            refuse_if(unknown, code, missing=unknown)
        refuse_if(any(each.id in tasks for each in (task, *task.ancestors)), "not_allowed")
        self.end(self.request_of(task), "released")
        task.count -= 1
        self.space.pop(("wait", task.id), None)
        self.count(("wait", task.id))
        task.wait = wait = SimpleNamespace(
            names={"task": tasks, "decision": decisions, "barrier": barriers},
            signals=signals,
            quorum=message.get("quorum", len(tasks) or math.inf),
            finished={name for name in tasks if self.tasks[name].state in FINISHED},
            deadline=math.inf,
        )
        if "until" in message:
            wait.deadline = self.expiry(message, "until")
        if "seconds" in message:
            wait.deadline = self.now + micros(message["seconds"])
        if wait.deadline <= self.now or self.has_happened(task):
            return self.move(task, "open")
        self.move(task, "waiting")
        self.at(wait.deadline, ("wait", task.id), lambda: self.move(task, "open"))
        return task.brief()

    def has_happened(self, task):
        wait = task.wait
        states = [self.decisions[name].now["state"] for name in wait.names["decision"]]
        states += [self.barriers[name].state for name in wait.names["barrier"]]
        return (
            len(wait.finished & set(wait.names["task"])) >= wait.quorum
            or any(task.signals.get(name) for name in wait.signals)
            or {"committed", "failed", "released", "aborted"} & set(states)
        )

    def wake(self):
        for task in self.tasks.values():
            if task.state == "waiting" and task.wait and self.has_happened(task):
                self.move(task, "open")

    def kept_by_wait(self, key):
        kind, name = key
        return any(task.wait and name in task.wait.names[kind] for task in self.tasks.values())

    def task_signal(self, message):
        task = self.task_named(message["task_id"])
        refuse_if(task.state in FINISHED, "wrong_state", **task.brief())
        signals = task.signals.setdefault(message["signal"], [])
        refuse_if(len(signals) == 1000, "limit_exceeded")
        signals.append({"by": self.sender, **carried(message, "payload", "result")})
        self.count(("task", task.id))
        self.wake()
        return task.brief()

    def task_receive(self, message):
        task = self.stepping_task(message)
        signals = task.signals.get(message["signal"])
        refuse_if(not signals, "no_signal")
        logged = {"status": "succeeded", **signals.pop(0)}
        return self.log_step(task, message["step"], logged) | {"steps": {message["step"]: logged}}
