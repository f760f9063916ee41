"""The lines that an agent under test writes: see docs/reference/agent-conformance.md."""

import msgspec

from roomlog.protocol.codec import decode_object
from roomlog.protocol.entry import position_of


class _Line(msgspec.Struct, tag_field="op", forbid_unknown_fields=True):
    pass


class Follow(_Line, tag="follow"):
    after: str


class Post(_Line, tag="post"):
    message: msgspec.Raw


class Work(_Line, tag="work"):
    step: str | None = None
    key: str | None = None


class Obey(_Line, tag="obey"):
    id: str


class Act(_Line, tag="act"):
    proposal_id: str
    choice: str


class Pass(_Line, tag="pass"):
    phase: str


Report = Work | Obey | Act | Pass  # what the agent says that it does outside the room
_decode = msgspec.json.Decoder(Follow | Post | Report).decode


def read_line(text: bytes) -> Follow | Post | Report:
    """Raises `ValueError` with what is wrong."""
    try:
        line: Follow | Post | Report = _decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if isinstance(line, Follow):
        position_of(line.after)
    elif isinstance(line, Post):
        decode_object(bytes(line.message))
    return line
