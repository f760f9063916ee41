import json
import re
import runpy
from hashlib import sha256
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from roomlog.conformance.reader.vectors import load_vectors
from roomlog.protocol.codec import STAMPS
from roomlog.protocol.messages import TYPES
from roomlog.protocol.versions import FIELDS_ADDED_IN_2, PROTOCOLS, TYPES_ADDED_IN_2

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "specs/schema/v2"
# What the schema's description says that it cannot express.
BEYOND_THE_SCHEMA = {
    "a message has at most one reference",
    "a time must be complete and exist",
    "a lease message must name something",
    "a revoke names exactly one target",
    "voters and rosters are distinct and can reach their quorum",
    "a path cannot climb above the root",
    "a path has at most 64 segments and 1,024 code points",
    "a sender must have a valid name",
    "some of the new fields go together",
}


def validator(name, protocol=2):
    return Draft202012Validator(json.loads((ROOT / f"specs/schema/v{protocol}/{name}").read_text()))


def test_the_files_are_what_the_wire_types_generate():
    generated = runpy.run_path(str(ROOT / "tools/generate_schema.py"))["generate"]()
    on_disk = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert on_disk == generated, "the wire types have changed: run `make schema`"


def test_no_pattern_needs_pythons_dialect():
    patterns = re.findall(r'"pattern": (".*")', "".join(map(Path.read_text, FOLDER.iterdir())))
    assert {json.loads(pattern) for pattern in patterns} == {
        "^msg_[1-9a-f][0-9a-f]{0,12}$",
        "^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$",
        r"^(room|member|task|lease|record|coordinator|decision|barrier)\.",
        "^[A-Z][0-9]+$",
        "^[0-9a-f]{64}$",
    }


@pytest.mark.parametrize("name", ["entry.json", "verdict.json", "vectors.json"])
def test_each_is_a_schema_that_can_refuse(name):
    Draft202012Validator.check_schema(validator(name).schema)
    assert not validator(name).is_valid({"id": "msg_1", "ok": True, "code": "fine"})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_vector_files_follow_their_schema(protocol):
    for path in (ROOT / f"specs/vectors/v{protocol}").iterdir():
        validator("vectors.json", protocol).validate(json.loads(path.read_text()))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_message_schema_agrees_with_the_vectors(protocol):
    entries, messages = validator("entry.json", protocol), validator("message.json", protocol)
    disagreeing, seen = set(), set()
    for vectors in load_vectors(protocol).values():
        for vector in vectors:
            if protocol > 1 and vector.steps[0].entry.get("protocol") != protocol:
                continue
            for step in vector.steps:
                stamps = (*STAMPS, "upgraded_by")
                body = {key: value for key, value in step.entry.items() if key not in stamps}
                text = json.dumps(body)
                # Python's `$` lets a final line feed through; JSON Schema's does not.
                if not step.verdict or list(body) == ["raw"] or '\\n"' in text or text in seen:
                    continue
                seen.add(text)
                assert entries.is_valid(step.entry)
                valid = step.verdict["code"] not in ("malformed", "unknown_type")
                if messages.is_valid(body) != valid:
                    assert not valid, f"the schema refuses {text}"
                    disagreeing.add(vector.name)
    assert disagreeing <= BEYOND_THE_SCHEMA


def test_protocol_1s_files_are_frozen():
    """Vectors that 0.1.0 did not have go in files of their own."""
    paths = [path for path in sorted(ROOT.glob("specs/*/v1/*")) if path.stem != "pitfalls"]
    assert sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16] == "4d5517775a6e8bed"


def test_protocol_2s_files_are_frozen():
    paths = sorted(ROOT.glob("specs/*/v2/*"))
    assert sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16] == "f253590acd06898f"


def test_the_schema_less_the_additions_is_protocol_1s():
    old, new = (validator("message.json", protocol).schema["$defs"] for protocol in PROTOCOLS)
    for kind in TYPES.values():
        if kind in TYPES_ADDED_IN_2:
            del new[kind.__name__]
        else:
            for field in FIELDS_ADDED_IN_2[kind]:
                del new[kind.__name__]["properties"][field]
    del new["Ref"], new["meta"], new["Application"]["properties"]["meta"]
    # In protocol 2 a `limit` may stand in for these.
    del (
        old["LeaseAcquire"]["properties"]["resources"],
        new["LeaseAcquire"]["properties"]["resources"],
    )
    old["LeaseAcquire"]["required"].remove("resources")
    for kind in (*old.values(), *new.values()):
        kind.pop("description", None)
    assert new == old
