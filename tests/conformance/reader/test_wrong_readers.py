"""The kit can fail, and says which rule is broken."""

import runpy
from itertools import product
from pathlib import Path

import pytest

from roomlog.conformance.reader.compare import RULES_OF_TYPE, blame, difference
from roomlog.conformance.reader.runner import check, generated_cases, vector_cases
from roomlog.conformance.report import Report
from roomlog.protocol.messages import TYPES

WRONG = runpy.run_path(str(Path(__file__).with_name("wrong_reader.py")))
APPLIED = {"id": "msg_1", "ok": True, "code": "applied"}
OPEN, DEAD = ({"type": f"task.{state}", "task_id": "t"} for state in ("open", "dead"))


@pytest.fixture(scope="module")
def vectors():
    return [case for case in vector_cases() if case.group != "limits"]


@pytest.fixture(scope="module")
def generated():
    return list(generated_cases(range(1, 21), 500))


@pytest.mark.parametrize("slip", WRONG["SLIPS"])
def test_the_vectors_catch_a_slip_and_suspect_its_rule(slip, vectors, monkeypatch):
    WRONG["plant"](slip, monkeypatch.setattr)
    report = Report(slip, check(vectors))
    assert not report.ok
    assert WRONG["SLIPS"][slip][0] in [suspect.rule for suspect in report.suspects()[:2]]


@pytest.fixture(scope="module")
def pitfalls():
    """By protocol, the checks that it adds."""
    old = [case for case in vector_cases(1) if case.group in ("pitfalls", "streams")]
    new = [case for case in vector_cases(2) if case.group in ("portability", "streams")]
    return {1: old, 2: [case for case in new if case not in old]}


@pytest.mark.parametrize(
    ("slip", "protocol"),
    # Protocol 1 orders only names, which are ASCII.
    [pair for pair in product(WRONG["PITFALLS"], (1, 2)) if pair != ("utf-16-order", 1)],
)
def test_each_protocols_checks_catch_a_pitfall(slip, protocol, pitfalls, monkeypatch):
    cases = [case for case in pitfalls[protocol] if WRONG["PITFALLS"][slip][0] in case.rules]
    assert Report(slip, check(cases)).ok
    WRONG["plant"](slip, monkeypatch.setattr)
    assert {result.status for result in check(cases)} - {"passed"}


@pytest.mark.parametrize("slip", ["borrowed-token", "repeating-tokens", "last-write-wins"])
def test_generated_logs_catch_a_slip_and_suspect_its_rule(slip, generated, monkeypatch):
    WRONG["plant"](slip, monkeypatch.setattr)
    assert Report(slip, check(generated)).suspects()[0].rule == WRONG["SLIPS"][slip][0]


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"detail": "ours"}, {"detail": "theirs"}),
        ({"lease_seconds": 30}, {"lease_seconds": 30.0}),
        ({}, {"token": None, "kept": False, "events": [], "steps": {}}),
        ({"events": [OPEN, DEAD]}, {"events": [DEAD, {**OPEN, "resources": []}]}),
        ({"steps": {"s": {"by": "a"}}}, {"steps": {"s": {"by": "a", "result": None}}}),
    ],
)
def test_what_is_not_normative_may_differ(expected, actual):
    assert difference(APPLIED | expected, APPLIED | actual) is None


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        ({"hops": 0}, {}, "hops is absent, not 0"),
        ({"hops": 0}, {"hops": False}, "hops is absent, not 0"),
        ({}, {"ok": 1}, "ok is 1, not true"),
        ({"payload": False}, {}, "payload is absent, not false"),
        ({"payload": {"a": None}}, {"payload": {}}, 'payload is {}, not {"a":null}'),
        ({"missing": ["a", "b"]}, {"missing": ["b", "a"]}, 'missing is ["b","a"], not ["a","b"]'),
        ({}, {"extra": 1}, "extra is 1, not absent"),
        ({}, {"events": 7}, "events is 7, not absent"),
        ({}, {"events": [7]}, "the event 7 should not be there"),
        ({"events": [OPEN]}, {"events": [OPEN, OPEN]}, "should not be there"),
        ({"events": [OPEN]}, {}, 'the event {"type":"task.open","task_id":"t"} is missing'),
    ],
)
def test_everything_else_is_a_difference(expected, actual, words):
    assert words in difference(APPLIED | expected, APPLIED | actual)
    assert blame(b'{"type":"room.tick"}', APPLIED | expected, APPLIED | actual)


def test_blame_knows_every_type_and_puts_a_missed_deadline_first():
    assert set(RULES_OF_TYPE) == set(TYPES)
    line, held = b'{"type":"lease.acquire"}', {"id": "msg_1", "ok": False, "code": "held"}
    assert blame(line, APPLIED, held) == ("R2", "R3")
    assert blame(line, APPLIED | {"events": [{"type": "lease.lapsed"}]}, held) == ("J1", "L3")
