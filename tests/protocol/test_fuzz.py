"""The fuzzer's targets on seeded mutations, with no fuzzer, and the inputs worth keeping."""

import runpy
from pathlib import Path
from random import Random

import pytest

FUZZ = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "fuzz.py"))
SPLINTERS = (b"null", b"1.0", b"-0", b"1e400", b"[]", b"{}", b'"', b"\\u0000", b"\xc3", b"9" * 20)


def mutated(random, inputs):
    data = random.choice(inputs)
    for _ in range(random.randint(1, 2)):
        start = random.randint(0, len(data))
        donor = random.choice(inputs)
        patch = random.choice((random.choice(SPLINTERS), donor[start:][:12], b"", b"7"))
        data = data[:start] + patch + data[start + random.choice((0, 1, len(patch))) :]
    return data


@pytest.mark.parametrize(("target", "runs"), [("codec", 6000), ("bodies", 600), ("logs", 40)])
def test_mutated_inputs_raise_nothing(target, runs):
    random, inputs = Random(1), FUZZ["first_inputs"](target)
    for _ in range(runs):
        FUZZ["TARGETS"][target](mutated(random, inputs))


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"type":"room.open","protocol":1,"limits":{"tasks":null}}', "malformed"),
        (b'{"type":"room.open","protocol":1,"limits":{"tasks":2.0}}', None),
        (b'{"type":"room.open","protocol":1,"limits":null}', None),
    ],
)
def test_awkward_bodies(body, code):
    FUZZ["fuzz_codec"](body)
    outcome = FUZZ["outcome"](body)
    assert (outcome if isinstance(outcome, str) else None) == code
