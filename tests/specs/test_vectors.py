from typing import get_args

import msgspec
import pytest

from roomlog.conformance.reader.compare import difference
from roomlog.conformance.reader.runner import check, vector_cases
from roomlog.conformance.reader.vectors import load_vectors, rule_titles, specs_folder
from roomlog.conformance.report import Report
from roomlog.protocol import snapshot
from roomlog.protocol.export_format import from_line, to_line
from roomlog.protocol.messages import TYPES
from roomlog.protocol.rules import judge
from roomlog.protocol.rules.task_states import MOVES
from roomlog.protocol.state import RoomState
from roomlog.protocol.verdicts import Code
from roomlog.protocol.versions import UnsupportedProtocol

TOPICS = load_vectors(1) | load_vectors(2)
VECTORS = [vector for vectors in TOPICS.values() for vector in vectors]
STEPS = [step for vector in VECTORS for step in vector.steps if step.verdict]
CASES = vector_cases(2)
# Protocol 1's vectors that go otherwise in protocol 2, and the row of section 15 that says why.
DIFFERENCES = {
    "a proposal may demand everyone": "D3",
    "a duplicate takes no reply, but its original does": "H1",
    "a finished task is forgotten and its id is free": "T1",
    "a full room takes no new task": "T1",
    "an unfinished dependant keeps a task remembered": "T1",
    "announcing again changes nothing": "T1",
    "announcing again does not rerun": "T1",
    "forgetting counts from the entry that finished the task": "T1",
    "a late refund does not undo a final failure": "T16",
    "a late refund revives a task whose last attempt failed": "T16",
    "a lapse on the last attempt kills the task": "T8",
    "a late refund may itself bring the lapse": "T8",
    "a late refund revives a task dead of attempts, and its dependants": "T8",
    "a renewal counts as setting a deadline": "T8",
    "a retry gives fresh attempts and keeps the steps": "T8",
    "a retry leaves nothing to refund": "T8",
    "an equal deadline set earlier comes first": "T8",
}


@pytest.mark.parametrize("group", dict.fromkeys(case.group for case in CASES))
def test_the_rules_give_the_expected_verdicts(group):
    report = Report(group, check([case for case in CASES if case.group == group]))
    assert report.ok, "\n".join(report.as_lines())


def agrees(vector, room):
    for step in filter(lambda step: step.verdict, vector.steps):
        verdict = judge(room, from_line(msgspec.json.encode(step.entry))).verdict
        if difference(step.verdict, msgspec.json.decode(msgspec.json.encode(verdict))):
            return False
    return True


def test_a_reader_of_protocol_1_alone_passes_its_vectors_as_written():
    stopped = 0
    for vectors in load_vectors(1).values():
        for vector in vectors:
            room, last = RoomState(newest=1), vector.steps[-1]
            assert agrees(vector, room), vector.name
            if last.verdict is None and "protocol" in last.entry:
                with pytest.raises(UnsupportedProtocol, match="reads up to 1"):
                    judge(room, from_line(msgspec.json.encode(last.entry)))
                stopped += 1
    assert stopped == 2


def test_protocol_1s_vectors_hold_in_protocol_2_but_for_the_listed_differences():
    differing = set()
    for vectors in load_vectors(1).values():
        for vector in vectors:
            room = RoomState()
            room.protocol = 2  # most have no `room.open` to say so
            if not agrees(vector, room):
                differing.add(vector.name)
    assert differing == set(DIFFERENCES)
    section = (specs_folder() / "PROTOCOL.md").read_text().partition("## 15.")[2]
    assert all(f"| {rule} |" in section for rule in DIFFERENCES.values())


def test_no_topic_of_protocol_2_hides_one_of_protocol_1():
    assert not load_vectors(2).keys() & {*load_vectors(1), "limits"}


def test_there_are_at_least_200_with_distinct_names():
    assert len({vector.name for vector in VECTORS}) == len(VECTORS) >= 200


def test_every_rule_for_readers_has_a_vector_and_no_vector_cites_another():
    rules = {rule for rule in rule_titles() if not rule.startswith("A")}
    assert {rule for vector in VECTORS for rule in vector.rules} == rules
    assert {rule for case in CASES for rule in case.rules} == rules


def test_every_code_has_a_vector():
    assert {step.verdict["code"] for step in STEPS} == set(get_args(Code))


def test_every_type_is_applied_in_a_vector():
    assert {step.entry.get("type") for step in STEPS if step.verdict["ok"]} >= set(TYPES)


def test_every_event_and_verdict_field_has_a_vector():
    schema = msgspec.json.decode((specs_folder() / "schema/v2/verdict.json").read_bytes())["$defs"]
    events = [event for step in STEPS for event in step.verdict.get("events", ())]
    assert {event["type"] for event in events} == set(schema["Event"]["properties"]["type"]["enum"])
    assert {name for event in events for name in event} == set(schema["Event"]["properties"])
    fields = {name for step in STEPS for name in step.verdict}
    assert fields | {"detail"} == set(schema["Verdict"]["properties"])


def test_every_move_of_a_task_has_a_vector():
    seen = set()
    for vector in VECTORS:
        states = {}
        for step in vector.steps:
            for event in (step.verdict or {}).get("events", ()):
                family, _, state = event["type"].partition(".")
                if family == "task":
                    seen.add((states.get(event["task_id"], "[*]"), state))
                    states[event["task_id"]] = state
    first = {("[*]", state) for state in ("open", "waiting", "blocked", "dead")}
    assert first | {(old, new) for old in MOVES for new in MOVES[old]} <= seen


def test_only_a_last_step_stops_the_reader():
    assert all(step.verdict for vector in VECTORS for step in vector.steps[:-1])


@pytest.mark.parametrize("topic", TOPICS)
def test_a_snapshot_and_an_export_at_every_entry_change_no_verdict(topic):
    for vector in TOPICS[topic]:
        straight, restored = RoomState(), RoomState()
        for step in filter(lambda step: step.verdict, vector.steps):
            entry = from_line(msgspec.json.encode(step.entry))
            verdict = judge(straight, entry).verdict
            assert judge(restored, from_line(to_line(entry))).verdict == verdict, vector.name
            data = snapshot.dump(restored, entry)
            assert data == snapshot.dump(straight, entry), vector.name
            restored = snapshot.load(data, entry)


def test_a_snapshot_keeps_the_weight_of_each_key():
    (case,) = [case for case in CASES if case.group == "limits" and "O6" in case.rules]
    room = RoomState()
    for line, expected in zip(case.lines, case.verdicts, strict=True):
        entry = from_line(line)
        verdict = judge(room, entry).verdict
        assert not difference(expected, msgspec.json.decode(msgspec.json.encode(verdict)))
        if verdict.code == "limit_exceeded":
            room = snapshot.load(snapshot.dump(room, entry), entry)
