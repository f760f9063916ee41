"""Hand-made export lines that the released reader could read get the verdicts that it gave."""

import json
from itertools import product

import pytest

from support.released import THIS_TREE

REPLAY = """
import json, sys
try:
    from roomlog.bus.maintenance.exports import replay
except ImportError:
    from roomlog.bus.exports import replay
for line in json.load(sys.stdin):
    try:
        print(*(judged.verdict.code for judged in replay([line.encode("latin-1")], "it")))
    except ValueError:
        print("stops")
"""
STAMPS = '"id":"msg_1","from":"a","ts":"2030-01-01T00:00:00.000000Z",'
HEADS = ("{" + STAMPS, "{ " + STAMPS, '{"stored":1,' + STAMPS, '{"from":"b",' + STAMPS)
VALUES = (
    r'"\ud800"',
    '"\xff"',
    '"\t"',
    "1e999",
    "NaN",
    *("[" * n + "]" * n for n in (63, 64, 500)),
)
MEMBERS = (
    *(f'"x":{value}{hidden}' for value in VALUES for hidden in ("", ',"x":1')),
    *('"from":"a"', '"from":"b"', '"id":"msg_1"', '"ts":"2030-01-01T00:00:00Z"', '"\xff":1'),
    *('"upgraded_by":"b"', '"raw":"e30=","snapshot":"e30="', '"verdict":1'),
)
ENDS = ("}", " }\r", ',"verdict":{}}', ',"verdict": {}}', ',"verdict":1e999,"y":1}')


@pytest.mark.heavy
def test_odd_lines_replay_as_they_did(released):
    parts = product(HEADS, MEMBERS, ENDS)
    lines = [f'{head}"type":"note",{member}{end}' for head, member, end in parts]
    old, new = (
        each.run_python(REPLAY, input=json.dumps(lines)).split() for each in (released, THIS_TREE)
    )
    assert set(old) == {"applied", "malformed", "stops"}
    pairs = zip(lines, old, new, strict=True)
    assert [line for line, then, now in pairs if then not in ("stops", now)] == []
