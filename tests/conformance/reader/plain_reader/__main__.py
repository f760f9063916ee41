"""A second reader: the spec's sentences in the plainest code, with scans where ours has indexes.

It imports nothing of roomlog, so wherever the two disagree, the spec or one of them is wrong.
"""

import base64
import json
import re
import sys
from datetime import datetime, timedelta

from plain_encoding import need, parse_object, parse_time
from plain_room import Room

sys.setrecursionlimit(10**6)
STAMPS = {"id", "from", "ts", "verdict"}
DECODER = json.JSONDecoder(parse_int=str, parse_constant=lambda _: need(False))
scan_deep = json.scanner.py_make_scanner(DECODER)


def members(line):
    """Each top-level key, with the text of its last value."""
    text, found = line.decode(errors="surrogateescape"), {}
    scan = scan_deep if text.count("[") + text.count("{") > 500 else DECODER.scan_once
    need(text[0] == "{" and scan(text, 0)[1] == len(text))
    at = 0
    while (at := text.find('"', at)) > 0:
        key, at = scan(text, at)
        start = re.compile(r"\s*:\s*").match(text, at).end()
        at = scan(text, start)[1]
        found[key] = text[start:at].encode(errors="surrogateescape")
    return found


def string(text):
    need(text[:1] == b'"')
    return json.loads(text.decode()).encode().decode()


def spelt(text):
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace")


def is_inline(body):
    try:
        fields = parse_object(body)
    except ValueError:
        return False
    return "type" in fields and not STAMPS & fields.keys()


def written(body):
    return body.strip()[1:-1].replace(b"\r", b" ").replace(b"\n", b" ").ljust(len(body) - 2)


room, last = Room(), None
for line in sys.stdin.buffer:
    line = line.removeprefix(b"\xef\xbb\xbf").strip()
    if not line:
        continue
    own = members(line)
    if line.startswith(b'{"stored":') and "id" not in own:
        continue
    by = "from" if "from" in own else "upgraded_by"
    name, sender, time = (string(own.pop(key)) for key in ("id", by, "ts"))
    verdict, ts = own.pop("verdict", None), parse_time(time)
    need(0 <= ts < 2**53)
    time = (datetime(1970, 1, 1) + timedelta(microseconds=ts)).isoformat(timespec="microseconds")
    head = b'{"id":%b,"%b":%b,"ts":"%bZ",' % (
        spelt(name),
        by.encode(),
        spelt(sender),
        time.encode(),
    )
    rest, tail = b"{" + line.removeprefix(head), b',"verdict":%b}' % (verdict or b"")
    if own.keys() in ({"raw"}, {"raw", "snapshot"}):
        decoded = {key: base64.b64decode(string(own[key]), validate=True) for key in own}
        body = decoded["raw"]
    elif line.startswith(head) and verdict is None:
        body = rest
    elif line.startswith(head) and rest.endswith(tail) and is_inline(rest[: -len(tail)] + b"}"):
        body = rest[: -len(tail)] + b"}"
    else:
        body = b"{%b}" % b",".join(spelt(key) + b":" + value for key, value in own.items())
    if own.keys() == {"raw", "snapshot"}:
        need(last and head == last[0])
        need(body == last[1] or (is_inline(body) and written(body) == written(last[1])))
        continue
    need(name == f"msg_{room.position + 1:x}")
    last = head, body
    print(json.dumps(room.judge(sender, ts, body, marked=by != "from")), flush=True)
