"""Checks that a vector cannot hold: bytes between the lines, and lines that get no verdict."""

from base64 import b64encode

from roomlog.conformance.reader.vectors import Case, Json

_TICK = b'{"type":"room.tick"}'
_APPLIED: Json = {"ok": True, "code": "applied"}
_MALFORMED: Json = {"ok": False, "code": "malformed"}


def stream_cases(protocol: int) -> list[Case]:
    """Protocol 1's text left open what `_odd_lines` checks, so its readers are not asked."""
    return [*_line_endings(), *_base_lines(), *(_odd_lines() if protocol > 1 else ())]


def _line_endings() -> list[Case]:
    tick = b'{"id":"msg_%d","from":"a","ts":"2030-01-01T00:00:00.000000Z","type":"room.tick"}'
    first, second = tick % 1, tick % 2
    both = [{"id": f"msg_{n}", "ok": True, "code": "applied"} for n in (1, 2)]
    windows = [b"\xef\xbb\xbf" + first + b"\r\n", b"\r\n\n" + second + b"\r\n\n"]
    whole, cut = [first + b"\n", second + b"\n"], [first + b"\n", second[:-9]]
    return [
        Case("streams", "a byte order mark, CRLF and blank lines", ("X2",), windows, both),
        Case("streams", "the last line needs no line feed", ("X2",), [whole[0], second], both),
        Case("streams", "a line that is cut short stops the reader", ("X2", "X4"), cut, both[:1]),
        Case("streams", "an empty log has no verdicts", ("X4",), [], []),
        Case("streams", "verdicts do not wait for the end of input", ("X4",), whole, both, True),
    ]


def _base_lines() -> list[Case]:
    first, second = _line(1, _TICK), _line(2, _TICK)
    return [
        _case(
            "a base line that repeats the entry before it is skipped",
            "X3",
            [first, _base(1) + second, _base(2) + _base(2) + _line(3, _TICK) + _base(3)],
            [_APPLIED] * 3,
        ),
        _case("a base line from further on stops the reader", "X3", [first, _base(3)], [_APPLIED]),
    ]


def _odd_lines() -> list[Case]:
    first, note = _line(1, _TICK), {**_APPLIED, "hops": 8}
    strings = (rb'"\ud800"', rb'"\udc00\ud800"', b'"\xff"')
    values = (*strings, b"1e999", b"9" * 5000, *(b"[" * n + b"]" * n for n in (64, 20_000)))
    bad = [b'{"type":"note","x":%b}' % value for value in values]
    bad += [b'{"type":"note",%b:1}' % key for key in strings]
    repeats = (b'"from":"a"', b'"x":1e999,"x":1')
    twice = [
        b'{"type":"note",%b%b}' % (key, end) for end in (b"", b',"verdict":0') for key in repeats
    ]
    lookalike = b'{"raw":"e30=","snapshot":"eyJmb3JtYXQiOjB9"}'
    stored = b'{"stored":{"sha256":"%b","size":1},"value":1}\n' % (
        b"6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b"
    )
    opening = b'{"type":"room.open","protocol":2,"max_bytes":61}'
    signal = rb'{ "type":"task.signal","task\u005fid":"t","signal":"s","meta":[ %b]}'
    full, fits = ({"ok": False, "code": code} for code in ("limit_exceeded", "unknown_task"))
    to_2 = b'{"type":"room.upgrade","protocol":2}'
    upgrade = _line(2, to_2).replace(b'"from"', b'"upgraded_by"')
    stops = {
        "a control character": _line(2, b'{"type":"note","x":"\t"}'),
        "a NaN": _line(2, rb'{"type":"note","x":"\ud800","y":NaN}'),
        "a stray comma": _line(2, rb'{"type":"note","x":["\ud800",]}'),
        "text after its object": _line(2, rb'{"type":"note","x":"\ud800"}{}'),
        "an array around its object": rb'["\ud800",{}]' + b"\n",
        "half a surrogate pair in a stamp": _line(2, _TICK).replace(b'"a"', rb'"\ud800"'),
        "the start of a stored value and no end": stored[:20] + b"\n",
        "a base line's keys and the next id": _base(2, snapshot=b"e30="),
        "a base line's keys and another body": _base(1, b'{"type":"note"}'),
        "a base line's keys and no base64": _base(1, snapshot=b"?"),
    }
    return [
        _case(
            "a body that breaks E1 or E2 in a line is malformed, and stops nothing",
            "X2",
            _lines(bad + [_spaced(body) for body in bad]),
            [_MALFORMED] * 2 * len(bad),
        ),
        _case(
            "a repeated key stays in the body only in a line as X1 writes it",
            "X2",
            _lines([*twice, _spaced(twice[0]), _spaced(twice[1]), b'{"type":"note","from":"b"}']),
            [_MALFORMED] * 2 + [note] * 5,
        ),
        _case(
            "a line's size is that of the body that it gives",
            "X2",
            # Without its first space and the escape, the signal has 60 bytes and its filler.
            _lines([opening, signal % b"", *(_spaced(signal % each) for each in (b"1", b"10"))]),
            [_APPLIED, full, fits, full],
        ),
        _case(
            "a base line is known by its own keys alone",
            "X3",
            [
                first + _base(1, snapshot=b"AAAA"),
                _line(2, b'{"raw":"%b"}' % b64encode(lookalike)).replace(b'"a"', b'"snapshot"'),
                _line(3, b'{"type":"note",' + lookalike[1:]),
            ],
            [_APPLIED, _MALFORMED, note],
        ),
        _case(
            "a base line that repeats an upgrade entry is skipped",
            "X3",
            [first, upgrade + _base(2, to_2).replace(b'"from"', b'"upgraded_by"'), _line(3, _TICK)],
            [_APPLIED] * 3,
        ),
        _case(
            "a stored value is skipped, and an entry that starts like one is not",
            "X2",
            [stored + first, stored + b'{"stored":1,' + _line(2, b'{"type":"note"}')[1:]],
            [_APPLIED, note],
        ),
        *(
            _case(f"a line with {what} stops the reader", "X2", [first, line], [_APPLIED])
            for what, line in stops.items()
        ),
    ]


def _case(name: str, rule: str, lines: list[bytes], verdicts: list[Json]) -> Case:
    numbered = [{"id": f"msg_{n:x}", **verdict} for n, verdict in enumerate(verdicts, 1)]
    return Case("streams", name, (rule,), lines, numbered)


def _line(position: int, body: bytes) -> bytes:
    """As X1 writes it; but a space before `body` goes before the stamps, which X1 never does."""
    space, _, rest = body.partition(b"{")
    stamps = b'"id":"msg_%x","from":"a","ts":"2030-01-01T00:00:00.000000Z"' % position
    return b"{%b%b,%b\n" % (space, stamps, rest)


def _lines(bodies: list[bytes]) -> list[bytes]:
    return [_line(position, body) for position, body in enumerate(bodies, 1)]


def _spaced(body: bytes) -> bytes:
    return b" " + body


def _base(position: int, body: bytes = _TICK, snapshot: bytes = b"eyJmb3JtYXQiOjB9") -> bytes:
    return _line(position, b'{"raw":"%b","snapshot":"%b"}' % (b64encode(body), snapshot))
