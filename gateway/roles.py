"""What a role may post. The rules let anyone post anything, so every road in comes through here."""

from roomlog.gateway.credentials import Credential
from roomlog.gateway.problems import Problem
from roomlog.protocol.codec import InvalidMessage, decode
from roomlog.protocol.entry import Entry
from roomlog.protocol.messages import BarrierResolve, LeaseRevoke, TaskCancel, TaskRetry
from roomlog.protocol.rules import UnsupportedProtocol, judge
from roomlog.protocol.state import RoomState

OPERATORS_ONLY = (TaskCancel, TaskRetry, LeaseRevoke, BarrierResolve)


def check_may_write(credential: Credential) -> None:
    if credential.role == "observer":
        detail = f"{credential.agent} is an observer, and posting takes a member's credential"
        raise Problem("forbidden", detail)


def check_post(credential: Credential, body: bytes, *, must_be_valid: bool = True) -> None:
    """It reads `body` with the rules' own decoder, so no spelling means one thing here and
    another there. What that rejects can do nothing in a room."""
    check_may_write(credential)
    try:
        message = decode(body)
    except InvalidMessage as error:
        if must_be_valid:
            raise Problem(error.code, f"the message was not stored: {error}") from None
    else:
        if isinstance(message, OPERATORS_ONLY) and credential.role != "operator":
            kind = message.__struct_config__.tag
            detail = f"{credential.agent} is a member, and {kind} takes an operator's credential"
            raise Problem("forbidden", detail)


def check_first(body: bytes) -> None:
    """A first entry that pins another protocol would leave a room that nobody here can read."""
    try:
        judge(RoomState(), Entry(1, "anyone", 0, body))
    except UnsupportedProtocol:
        detail = "the message was not stored: this gateway cannot serve a room of that protocol"
        raise Problem("malformed", detail) from None


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Problem("too_large", f"a message may have {limit:,} bytes; nothing was stored")
