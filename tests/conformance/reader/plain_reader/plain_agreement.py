"""Sections 9 and 10 of the spec."""

from types import SimpleNamespace

from plain_leases import Refusal, refuse_if


class Agreement:
    def record_put(self, message):
        key, lease = message["key"], self.lease_of(message.get("token"))
        refuse_if(self.protocol > 1 and lease and lease.shared, "not_allowed")
        version = self.records.get(key, 0)
        refuse_if(message["version"] != version, "version_conflict", version=version)
        if not version:
            self.need_room("records", self.records)
        self.records[key] = (version or self.floor) + 1
        self.forgetting.pop(("record", key), None)
        self.space.pop(("record", key), None)
        if message.keys() & {"value", "value_ref"}:
            self.count(("record", key))
        else:
            self.forget_later(("record", key), lambda: self.forget_record(key))
        return {"version": self.records[key]}

    def forget_record(self, key):
        version = self.records.pop(key)
        if self.protocol > 1:
            self.floor = max(self.floor, version)

    def forget_unless_kept(self, key, table):
        if self.kept_by_wait(key):
            self.forget_later(key, lambda: self.forget_unless_kept(key, table))
        else:
            del table[key[1]]
            self.space.pop(key, None)

    def seat(self):
        return next((each for each in self.requests.values() if each.epoch), None)

    def coordinator(self):
        return self.seat() and self.seat().holder

    def coordinator_heartbeat(self, message):
        if message["epoch"] == self.epoch:
            return self.coordinator_directive(message)
        if seat := self.seat():
            left = self.remaining(seat.deadline)
            raise Refusal("seat_taken", epoch=self.epoch, holder=seat.holder, **left)
        refuse_if(not self.members[self.sender].candidate, "not_eligible")
        turn = self.vacant_since + self.n * sum(
            name < self.sender and member.candidate and self.is_live(member)
            for name, member in self.members.items()
        )
        refuse_if(self.now < turn, "not_your_turn", **self.remaining(turn))
        self.epoch += 1
        bid = self.new_request(3 * self.n, epoch=self.epoch, session=message.get("session"))
        return {"epoch": self.epoch, "elected": True, **self.grant(bid)}

    def coordinator_directive(self, message):
        self.extend(self.seat())
        return {"epoch": self.epoch}

    def coordinator_resign(self, message):
        self.end(self.seat(), "released")
        return {"epoch": self.epoch}

    def decide(self, decision, state, choice=None):
        decision.now, key = {"state": state, "choice": choice}, ("decision", decision.id)
        self.event(f"decision.{state}", proposal_id=decision.id, choice=choice)
        if state != "locked":
            self.deadlines.pop(key, None)
            self.forget_later(key, lambda: self.forget_unless_kept(key, self.decisions))
            self.wake()

    def reach_deadline(self, decision):
        second = decision.deadline + 3 * self.n
        if decision.now["state"] == "locked" and second > self.now:
            self.at(second, ("decision", decision.id), lambda: self.decide(decision, "failed"))
        else:
            self.decide(decision, "failed")

    def decision_propose(self, message):
        name = message["proposal_id"]
        if name in self.decisions:
            raise Refusal("already_exists", **self.decisions[name].now)
        self.need_room("decisions", self.decisions)
        self.decisions[name] = new = SimpleNamespace(id=name, terms=message, by=self.sender)
        new.now, new.votes, new.deadline = {"state": "open"}, {}, self.expiry(message)
        self.at(new.deadline, ("decision", name), lambda: self.reach_deadline(new))
        self.count(("decision", name))
        return new.now | self.strangers(message["voters"])

    def decision_vote(self, message):
        refuse_if(message["proposal_id"] not in self.decisions, "unknown_proposal")
        decision, choice = self.decisions[message["proposal_id"]], message["choice"]
        terms, now = decision.terms, decision.now
        refuse_if(self.sender not in terms["voters"], "not_eligible", **now)
        refuse_if(self.sender in decision.votes, "already_voted", **now)
        refuse_if(self.now >= decision.deadline, "deadline_passed", **now)
        refuse_if(now["state"] in ("committed", "failed"), "already_decided", **now)
        refuse_if(choice not in (terms.get("options") or [choice]), "invalid_choice", **now)
        decision.votes[self.sender] = choice
        quorum = terms.get("quorum", len(terms["voters"]) // 2 + 1)
        if now["state"] == "open" and list(decision.votes.values()).count(choice) == quorum:
            self.decide(
                decision, "committed" if terms.get("commit") == "auto" else "locked", choice
            )
        elif now["state"] == "open" and self.protocol > 1:
            cast = list(decision.votes.values())
            if max(map(cast.count, cast)) + len(terms["voters"]) - len(cast) < quorum:
                self.decide(decision, "failed")
        return decision.now

    def decision_commit(self, message):
        refuse_if(message["proposal_id"] not in self.decisions, "unknown_proposal")
        decision = self.decisions[message["proposal_id"]]
        now, choice = decision.now, decision.now.get("choice")
        refuse_if(self.sender not in (decision.by, self.coordinator()), "not_allowed", **now)
        refuse_if(now["state"] in ("committed", "failed"), "already_decided", **now)
        refuse_if(not choice or message.get("choice", choice) != choice, "no_quorum", **now)
        self.decide(decision, "committed", choice)
        return decision.now

    def settle(self, barrier, state):
        barrier.state, key = state, ("barrier", barrier.phase)
        self.event(f"barrier.{state}", phase=barrier.phase, missing=barrier.missing)
        self.deadlines.pop(key, None)
        if state != "escalated":
            self.forget_later(key, lambda: self.forget_unless_kept(key, self.barriers))
            self.wake()

    def barrier_open(self, message):
        phase, roster = message["phase"], message["roster"]
        if phase in self.barriers:
            raise Refusal("already_exists", state=self.barriers[phase].state)
        self.need_room("barriers", self.barriers)
        barrier = SimpleNamespace(phase=phase, roster=roster, missing=roster, state="open")
        self.barriers[phase] = barrier
        self.count(("barrier", phase))

        def reach_deadline():
            fallback = message.get("fallback", "quorum" if "quorum" in message else "escalate")
            quorum = message.get("quorum", len(roster) // 2 + 1)
            enough = fallback == "quorum" and len(roster) - len(barrier.missing) >= quorum
            self.settle(barrier, "released" if enough else "escalated")

        self.at(self.expiry(message), ("barrier", phase), reach_deadline)
        return {"state": "open", "missing": roster} | self.strangers(roster)

    def barrier_checkin(self, message):
        refuse_if(message["phase"] not in self.barriers, "unknown_barrier")
        barrier = self.barriers[message["phase"]]
        refuse_if(self.sender not in barrier.roster, "not_eligible", state=barrier.state)
        refuse_if(barrier.state == "aborted", "wrong_state", state=barrier.state)
        if self.sender in barrier.missing:
            refuse_if(barrier.state == "released", "dropped", state=barrier.state)
            self.count(("barrier", barrier.phase))
            barrier.missing = [name for name in barrier.missing if name != self.sender]
            if not barrier.missing:
                self.settle(barrier, "released")
        return {"state": barrier.state, "missing": barrier.missing}

    def barrier_resolve(self, message):
        refuse_if(message["phase"] not in self.barriers, "unknown_barrier")
        barrier, abort = self.barriers[message["phase"]], message["outcome"] == "abort"
        allowed = barrier.state == "escalated" or (barrier.state == "open" and abort)
        refuse_if(not allowed, "wrong_state", state=barrier.state)
        self.settle(barrier, "aborted" if abort else "released")
        return {"state": barrier.state, "missing": barrier.missing}
