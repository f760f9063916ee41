"""The conformance vectors that ship with the spec: short logs, and the verdicts they must get."""

import re
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec

RuleId = Annotated[str, msgspec.Meta(pattern="^[A-Z][0-9]+$")]
Json = dict[str, Any]


class VectorStep(msgspec.Struct, forbid_unknown_fields=True):
    """One line of an export and its verdict. With a null verdict, a reader stops at this line."""

    entry: Json
    verdict: Json | None
    comment: str = ""


class Vector(msgspec.Struct, forbid_unknown_fields=True):
    """A log from its first entry, and the rules that it tests."""

    name: str
    rules: Annotated[list[RuleId], msgspec.Meta(min_length=1)]
    steps: Annotated[list[VectorStep], msgspec.Meta(min_length=1)]


class VectorFile(msgspec.Struct, forbid_unknown_fields=True):
    """The vectors on one topic."""

    protocol: int
    vectors: list[Vector]


@dataclass(frozen=True)
class Case:
    """An input, and a verdict for each line. One verdict fewer means that a reader must stop."""

    group: str
    name: str
    rules: tuple[str, ...]
    lines: list[bytes]  # with their line endings
    verdicts: list[Json]
    hold_input: bool = False


def specs_folder() -> Path:
    return Path(str(files("roomlog.specs")))


def load_vectors(protocol: int = 1) -> dict[str, list[Vector]]:
    """Those that came with this protocol, by topic."""
    paths = sorted((specs_folder() / "vectors" / f"v{protocol}").glob("*.json"))
    if not paths:
        raise FileNotFoundError(f"{specs_folder()} has no vectors; install roomlog again")
    return {
        path.stem: msgspec.json.decode(path.read_bytes(), type=VectorFile).vectors for path in paths
    }


def rule_titles() -> dict[str, str]:
    """Each numbered rule of the spec and its heading, in the spec's order."""
    text = (specs_folder() / "PROTOCOL.md").read_text(encoding="utf-8")
    return dict(re.findall(r"^\*\*([A-Z]\d+)\. (.+?)\.?\*\*", text, re.MULTILINE))
