"""A JSON object's members, found by the grammar alone (rule X2).

A line that breaks only E1 or E2 is still an entry, whose body is malformed. msgspec refuses some
such lines, and how deep it can go depends on the stack, so a slower scanner reads those.
"""

import re

import msgspec

_split = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_TOKEN = (
    rb'[ \t\r\n]*+(?:(?P<s>"(?:[^"\\\0-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")'
    rb"|(?P<v>true|false|null|-?(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?)|([][{}:,]))"
)
# A closed array or object, with `s` for each string in it and `v` for each other value.
_CLOSED = r"\[(?:[sv](?:,[sv])*+)?\]|\{(?:s:[sv](?:,s:[sv])*+)?\}"


def members(text: bytes) -> dict[str, msgspec.Raw]:
    """Each key with the text of its last value, or a `ValueError`."""
    try:
        return _split(text)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if (found := _scan(text.rstrip(b" \t\r\n"))) is None:
            raise ValueError(f"it is not a JSON object: {error}") from None
        return found


def joined(fields: dict[str, msgspec.Raw]) -> bytes:
    """The object again, with no white space. A key that was not Unicode still is not."""
    try:
        return msgspec.json.encode(fields)
    except UnicodeEncodeError:
        import json

        pairs = (json.dumps(key).encode() + b":" + bytes(fields[key]) for key in fields)
        return b"{" + b",".join(pairs) + b"}"


def _scan(text: bytes) -> dict[str, msgspec.Raw] | None:
    import json  # slow to import, and only this scanner needs it

    token, end = re.compile(_TOKEN), 0
    parts: list[tuple[str, int, int]] = []  # a symbol, and where its text starts and ends
    opened: list[int] = []
    while match := token.match(text, end):
        start, end = match.span(match.lastindex or 0)
        symbol = match.lastgroup or chr(text[start])
        parts.append((symbol, start, end))
        if symbol in "[{":
            opened.append(len(parts) - 1)
        elif not opened or parts[0][0] != "{":
            break
        elif symbol in "]}":
            first = opened.pop()
            if not re.fullmatch(_CLOSED, "".join(part[0] for part in parts[first:])):
                break
            if opened:
                parts[first:] = [("v", parts[first][1], end)]
            elif end == len(text):
                texts = [text[start:end] for _, start, end in parts[1:-1:2]]
                keys = (json.loads(key.decode(errors="surrogateescape")) for key in texts[::2])
                return dict(zip(keys, map(msgspec.Raw, texts[1::2]), strict=True))
            else:
                break
    return None
