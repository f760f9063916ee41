"""Section 8 of the spec: T1 to T20."""

from itertools import takewhile
from types import SimpleNamespace

from plain_encoding import carried, micros, once, same
from plain_leases import Refusal, overlap, refuse_if

FAILED = ("dead", "cancelled", "expired")
FINISHED = (*FAILED, "completed")


def extent(value):
    if isinstance(value, dict):
        return extent([*value, *value.values()]) - len(value)
    if isinstance(value, list):
        return 1 + sum(map(extent, value))
    return 1 + (len(value) if isinstance(value, str) else 0)


def terms(message, parent):
    """What T1 compares for `differs`, in its order."""
    return {
        "ack": message.get("ack", "producer"),
        "after": set(message.get("after", ())),
        "capabilities": set(message.get("capabilities", ())),
        "depends_on": set(message.get("depends_on", ())),
        "max_attempts": message.get("max_attempts", 3),
        "priority": message.get("priority", parent.priority if parent else 0),
        "required_steps": set(message.get("required_steps", ())),
        "resources": set(message.get("resources", ())),
        "start_at": message.get("start_at"),
    }


class Task:
    def __init__(self, message, producer, position, parent):
        self.id, self.announced, self.producer = message["task_id"], message, producer
        self.name, self.resources = message.get("name"), message.get("resources", ())
        self.terms, self.ancestors = terms(message, parent), []
        if parent:
            self.ancestors = [parent, *parent.ancestors]
        self.meta = message.get("meta", parent and parent.meta)
        self.priority = self.standing = self.terms["priority"]
        self.position = self.joined = position
        self.dependencies, self.after, self.still_after = [], [], []
        self.state = self.cause = self.wait = None
        self.count, self.attempts, self.steps, self.late = 0, [], {}, []
        self.start, self.sequence, self.signals = 0, 0, {}

    def brief(self):
        return {"task_id": self.id, "state": self.state}

    def shown(self):
        return {**carried(self.announced, "payload"), "name": self.name}

    def waits_on(self):
        return [
            other for other in self.dependencies if other.state != "completed"
        ] + self.still_after

    def wait_for_after(self):
        self.still_after = [other for other in self.after if other.state not in FINISHED]

    def cancelled_ancestors(self):
        return [other.id for other in self.ancestors if other.state == "cancelled"]

    def runs_on(self, capabilities, names):
        return self.terms["capabilities"] <= set(capabilities) and self.name in (None, *names)

    def failed_dependencies(self):
        return [other.id for other in self.dependencies if other.state in FAILED]

    def succeeded(self, step):
        return self.steps.get(step, {}).get("status") == "succeeded"


class Tasks:
    def task_named(self, name):
        refuse_if(name not in self.tasks, "unknown_task")
        return self.tasks[name]

    def request_of(self, task):
        return next((each for each in self.requests.values() if each.task is task), None)

    def tree(self, task):
        return [task, *(other for other in self.tasks.values() if task in other.ancestors)]

    def line(self):
        tasks = [task for task in self.tasks.values() if task.state == "open"]
        return sorted(tasks, key=lambda task: (-task.standing, task.joined, task.position))

    def enter(self, task, state, cause=None):
        task.state, task.cause = state, cause
        self.event(f"task.{state}", task_id=task.id)
        for kind in "backoff", "wait", "way":
            self.deadlines.pop((kind, task.id), None)
        self.forgetting.pop(("task", task.id), None)
        if state in (*FINISHED, "running"):
            self.deadlines.pop(("expiry", task.id), None)
        if state not in FINISHED:
            return
        task.wait = None
        if not task.ancestors:
            self.forget_later(("task", task.id), lambda: self.forget_tree(task))
        for other in self.tasks.values():
            other.still_after = [each for each in other.still_after if each is not task]
            if other.wait:
                other.wait.finished.add(task.id)

    def move(self, task, state, cause=None):
        self.enter(task, state, cause)
        if state in FINISHED:
            self.follow()
        return task.brief()

    def follow(self):
        """T10 and W2. One pass will do, since a task is announced after all that it waits on."""
        for task in self.tasks.values():
            if task.state == "blocked" and task.failed_dependencies():
                self.enter(task, "dead", "dependency")
            elif task.state == "blocked" and not task.waits_on():
                self.begin(task)
        self.wake()

    def begin(self, task):
        if task.waits_on():
            self.enter(task, "blocked")
        elif task.start > self.now:
            self.enter(task, "waiting")
            self.at(task.start, ("wait", task.id), lambda: self.move(task, "open"))
        else:
            self.enter(task, "open")

    def revive(self, task):
        if task.state in FAILED:
            task.wait_for_after()
        task.count = 0
        for attempt in task.attempts:
            attempt.refundable = False
        self.begin(task)

    def revive_others(self, task):
        revived = [task]
        for other in self.tasks.values():
            if other.failed_dependencies() or other.cancelled_ancestors():
                continue
            dependant = any(each in revived for each in other.dependencies + other.after)
            if (other.cause == "dependency" and dependant) or (
                other.cause == "ancestor" and task in other.ancestors
            ):
                self.revive(other)
                revived.append(other)

    def forget_tree(self, root):
        tree = self.tree(root)
        unfinished = [task for task in self.tasks.values() if task.state not in FINISHED]
        if any(
            task in (other, *other.dependencies, *other.after)
            for task in tree
            for other in unfinished
        ) or any(self.kept_by_wait(("task", task.id)) for task in tree):
            self.forget_later(("task", root.id), lambda: self.forget_tree(root))
            return
        for task in tree:
            del self.tasks[task.id]
            self.space.pop(("task", task.id), None)
            self.space.pop(("update", task.id), None)
            self.space.pop(("wait", task.id), None)

    def stop(self, tasks, state, named=None):
        for task in tasks:
            if request := self.request_of(task):
                self.end(request, "revoked")
            self.enter(task, state, "ancestor" if named in task.ancestors else None)
        self.follow()

    def task_announce(self, message):
        parent = self.lease_of(message["token"]).task if "parent" in message else None
        refuse_if(message.get("parent") != (parent and parent.id), "stale_token")
        if task := self.tasks.get(message["task_id"]):
            for field in "payload", "payload_ref", "name", "parent":
                other = not same(task.announced.get(field), message.get(field))
                refuse_if(other, "already_exists", **task.brief())
            differs = [
                key for key, term in terms(message, parent).items() if term != task.terms[key]
            ]
            return task.brief() | {"differs": differs if self.protocol > 1 else None}
        needed = once(message.get("depends_on", ()))
        names = once([*needed, *message.get("after", ())])
        unknown = [name for name in names if name not in self.tasks]
        refuse_if(unknown, "unknown_task", missing=unknown)
        refuse_if(parent and len(parent.ancestors) == 32, "limit_exceeded")
        self.need_room("tasks", self.tasks)
        task = self.tasks[message["task_id"]] = Task(message, self.sender, self.position, parent)
        task.dependencies = [self.tasks[name] for name in needed]
        task.after = [self.tasks[name] for name in names if name not in needed]
        task.wait_for_after()
        self.count(("task", task.id))
        if "meta" not in message and task.meta is not None:
            self.space["task", task.id] += extent(task.meta)
        if "start_at" in message:
            task.start = self.expiry(message, "start_at")
        if "expires_at" in message:
            self.at(self.expiry(message), ("expiry", task.id), lambda: self.stop([task], "expired"))
        if task.failed_dependencies():
            return self.move(task, "dead", "dependency")
        self.begin(task)
        return task.brief()

    def offered(self, message):
        return message.get("capabilities", self.members[self.sender].capabilities)

    def claim_for(self, task, message):
        if holding := self.request_of(task):
            left = self.remaining(holding.deadline)
            raise Refusal("taken", **task.brief(), holder=holding.holder, **left)
        refuse_if(task.state == "completed", "taken", **task.brief())
        refuse_if(task.state != "open", "not_open", **task.brief())
        refuse_if(task.name not in (message.get("names") or [None]), "not_eligible", name=task.name)
        offered = self.offered(message)
        lacking = [name for name in task.announced.get("capabilities", ()) if name not in offered]
        refuse_if(lacking, "not_eligible", missing=lacking)
        length = micros(message.get("lease_seconds", 30))
        request = self.new_request(length, task.resources, task=task)
        if blocker := self.blocker(request):
            raise Refusal("held", **self.about(blocker))
        for other in takewhile(lambda other: other is not task, self.rivals(task)):
            refuse_if(("way", other.id) in self.deadlines, "not_your_turn", missing=[other.id])
        return request

    def rivals(self, task):
        if not task.resources:
            return []
        return [other for other in self.line() if overlap(other.resources, task.resources)]

    def give_way(self, task):
        def reach_deadline():
            if self.blocker(self.new_request(0, task.resources)):
                self.give_way(task)

        self.at(self.now + 3 * self.n, ("way", task.id), reach_deadline)

    def claim_any(self, message):
        for task in self.line():
            try:
                return self.claim_for(task, message)
            except Refusal:
                continue
        raise Refusal("no_task")

    def task_claim(self, message):
        if "task_id" in message:
            request = self.claim_for(self.task_named(message["task_id"]), message)
        else:
            request = self.claim_any(message)
        self.need_room("leases", self.requests)
        task = request.task
        first = next(iter(self.rivals(task)), task)
        offers = [
            (each.capabilities, each.names) for each in self.members.values() if self.is_live(each)
        ]
        offers.append((self.offered(message), message.get("names", ())))
        if self.protocol > 1 and first is not task and any(first.runs_on(*each) for each in offers):
            self.give_way(first)
        if task.terms["ack"] == "auto":
            return self.start(request)
        self.extend(request, 3 * self.n)
        return self.move(task, "claimed") | task.shown()

    def task_ack(self, message):
        request = self.requests.get(message["in_reply_to"])
        task = request and request.task
        if "task_id" in message:
            task = self.task_named(message["task_id"])
        refuse_if(not task, "not_first_claim")
        refuse_if(self.sender not in (task.producer, self.coordinator()), "not_allowed")
        refuse_if(not request or request.task is not task or request.token, "not_first_claim")
        if "lease_seconds" in message:
            request.length = micros(message["lease_seconds"])
        return self.start(request)

    def start(self, request):
        task = request.task
        task.count, task.standing = task.count + 1, task.priority
        task.attempts = [*task.attempts[-99:], SimpleNamespace(lease=request, refundable=False)]
        return {
            **self.grant(request),
            **self.move(task, "running"),
            "holder": request.holder,
            "attempt": task.count,
            **task.shown(),
            "parent": task.announced.get("parent"),
            "meta": task.meta,
            "required_steps": task.announced.get("required_steps"),
            "steps": dict(task.steps),
            "late_results": list(task.late),
        }

    def task_closed(self, message):
        pass

    def held_task(self, message):
        task = self.lease_of(message["token"]).task
        refuse_if(not task or message.get("task_id", task.id) != task.id, "stale_token")
        return task

    def stepping_task(self, message):
        task, step = self.held_task(message), message["step"]
        refuse_if(task.succeeded(step), "already_succeeded")
        most = 1000 if self.protocol == 1 else 10_000
        refuse_if(step not in task.steps and len(task.steps) == most, "limit_exceeded")
        return task

    def log_step(self, task, step, logged):
        task.steps[step] = logged
        self.count(("task", task.id))
        if task.succeeded(step):
            task.late = [late for late in task.late if late["step"] != step]
        return task.brief()

    def task_step(self, message):
        logged = {
            "status": message["status"],
            "by": self.sender,
            "usage": message.get("usage") or None,
        }
        task = self.stepping_task(message)
        return self.log_step(task, message["step"], logged | carried(message, "result"))

    def task_update(self, message):
        task = self.held_task(message)
        if "sequence" in message:
            refuse_if(message["sequence"] <= task.sequence, "already_exists", **task.brief())
            task.sequence = message["sequence"]
        self.space.pop(("update", task.id), None)
        self.count(("update", task.id))
        return task.brief()

    def task_dismiss(self, message):
        task = self.task_named(message["task_id"])
        refuse_if(task.state not in FAILED, "wrong_state", **task.brief())
        return task.brief()

    def task_complete(self, message):
        task = self.held_task(message)
        required = task.announced.get("required_steps", ())
        missing = [step for step in required if not task.succeeded(step)]
        refuse_if(missing, "missing_evidence", missing=missing)
        self.end(self.request_of(task), "released")
        self.count(("task", task.id))
        return self.move(task, "completed")

    def task_fail(self, message):
        task = self.held_task(message)
        self.end(self.request_of(task), "released")
        self.count(("task", task.id))
        if message.get("park"):
            return self.move(task, "parked")
        if not message.get("retry", True):
            return self.move(task, "dead")
        if task.count >= task.terms["max_attempts"]:
            return self.move(task, "dead", "attempts")
        self.move(task, "backoff")
        wait = min(2 ** (task.count - 1), 60) * 10**6
        self.at(self.now + wait, ("backoff", task.id), lambda: self.move(task, "open"))
        return task.brief()

    def task_lost(self, request, ending, refund):
        task = request.task
        if request.token:
            task.attempts[-1].refundable = ending == "lapsed"
            task.count -= bool(refund)
        elif ending == "lapsed" and self.protocol > 1:
            task.standing = min([task.priority, *(other.standing for other in self.line())])
            task.joined = self.position
        if not request.token or task.count < task.terms["max_attempts"]:
            self.move(task, "open")
        elif ending == "lapsed" and self.protocol > 1:
            self.move(task, "backoff", "lapse")
            key = "backoff", task.id
            self.at(self.now + 3 * self.n, key, lambda: self.move(task, "dead", "attempts"))
        else:
            self.move(task, "dead", "attempts")

    def task_cancel(self, message):
        task = self.task_named(message["task_id"])
        unfinished = [each for each in self.tree(task) if each.state not in FINISHED]
        refuse_if(not unfinished, "wrong_state", **task.brief())
        self.stop(unfinished, "cancelled", task)
        self.count(("task", task.id))
        return task.brief()

    def task_retry(self, message):
        task, vouched = self.task_named(message["task_id"]), message.get("succeeded", ())
        results, redo = message.get("results", {}), message.get("redo", ())
        refuse_if(task.state not in (*FAILED, "parked", "backoff"), "wrong_state", **task.brief())
        last = task.attempts[-1].lease.token if task.attempts else 0
        refuse_if(message.get("last_token", last) != last, "stale_attempt", **task.brief())
        failed = task.failed_dependencies() or task.cancelled_ancestors()[:1]
        refuse_if(failed, "dependency_failed", missing=failed)
        unknown = [step for step in (*vouched, *sorted(results), *redo) if step not in task.steps]
        refuse_if(unknown, "missing_evidence", missing=unknown)
        for name, step in task.steps.items():
            if name in results or (name in vouched and not task.succeeded(name)):
                result = results.get(name)
                task.steps[name] = {"status": "succeeded", "by": self.sender, "result": result}
            elif task.state == "parked" and step["status"] == "started":
                task.steps[name] = {"status": "failed", "by": self.sender}
        if redo:
            task.steps = {name: step for name, step in task.steps.items() if name not in redo}
            task.late = [late for late in task.late if late["step"] not in (None, *redo)]
        self.count(("task", task.id))
        self.revive(task)
        self.revive_others(task)
        return task.brief()

    def keep_late(self, message):
        return any(
            self.keep_late_for(task, attempt, message)
            for task in self.tasks.values()
            for attempt in task.attempts
            if (attempt.lease.token, attempt.lease.holder) == (message["token"], self.sender)
            and message.get("task_id", task.id) == task.id
            and task.state != "completed"
        )

    def keep_late_for(self, task, attempt, message):
        if (
            message.get("refund")
            and attempt.refundable
            and (self.protocol == 1 or task.state != "dead")
        ):
            attempt.refundable = False
            task.count -= 1
            if task.cause == "lapse":
                self.move(task, "open")
            elif task.cause == "attempts":
                self.move(task, "open")
                self.revive_others(task)
            return True
        step = message.get("step")
        new_success = message.get("status") == "succeeded" and not task.succeeded(step)
        has_room = len(task.late) < 1000 and all(late["step"] != step for late in task.late)
        if has_room and not self.is_over(2) and (new_success or message["type"] == "task.complete"):
            task.late.append({"by": self.sender, "step": step, **carried(message, "result")})
            self.count(("task", task.id))
            return True
        return False
