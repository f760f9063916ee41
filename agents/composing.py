"""Messages as the JSON objects that are sent. Hooks import this, and not the slower `values`."""

from collections.abc import Callable
from typing import Any, ParamSpec

from roomlog.protocol.messages import TYPES, Reserved

P = ParamSpec("P")
Fields = dict[str, Any]  # a message, as the JSON object that is sent

_TAGS: dict[object, str] = {kind: tag for tag, kind in TYPES.items()}


def compose(kind: Callable[P, Reserved], /, *_: P.args, **fields: P.kwargs) -> Fields:
    """A message of the wire type `kind`. mypy checks `fields` against that struct.

    The struct itself is not encoded, since it would leave out every field that has its default,
    and readers of `Message.fields` index those. The outbox checks the values, as every reader does.
    """
    return {"type": _TAGS[kind], **fields}
