"""The OpenAPI document. Its schemas come from the protocol's JSON Schema and from the views."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec

from roomlog.gateway.credentials import ROLES
from roomlog.gateway.http import query, resources
from roomlog.gateway.http.problems import STATUS
from roomlog.gateway.http.whole_state import TABLES
from roomlog.protocol import listing, views
from roomlog.protocol.messages import PROTOCOL
from roomlog.protocol.names import AGENT_PATTERN, ROOM_PATTERN

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
ID = msgspec.json.schema(views.Id)
_ABOUT = (
    "A room is an ordered log in which every message gets a verdict. Post a message, read its "
    "verdict, and act only on a grant. The WebSocket at /v1/rooms/{room}/stream takes `after`, "
    "`fingerprint`, `type`, `to` and `values`, sends each Page as it fills, and answers posts in "
    "order."
)
_EXAMPLES = {
    "announce": {"type": "task.announce", "task_id": "t-1", "payload": {"n": 1}, "ack": "auto"},
    "claim": {"type": "task.claim", "task_id": "t-1", "idempotency_key": "first-try-at-t-1"},
    "acquire": {"type": "lease.acquire", "resources": ["src/auth"], "wait_seconds": 60},
}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_of(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def _fields(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


def _in_query(name: str, schema: Schema, meaning: str) -> Schema:
    return {"name": name, "in": "query", "schema": schema, "description": meaning}


def _in_path(name: str, schema: Schema) -> Schema:
    return {"name": name, "in": "path", "required": True, "schema": schema}


def _json(meaning: str, schema: Schema) -> Schema:
    return {"description": meaning, "content": {"application/json": {"schema": schema}}}


def _problems(*statuses: int) -> Schema:
    def codes(status: int) -> str:
        return ", ".join(code for code, own in STATUS.items() if own == status)

    return {str(status): _json(codes(status), ref("Problem")) for status in statuses}


_ROOM = _in_path("room", {"type": "string", "pattern": f"^{ROOM_PATTERN}$"})
_LABEL = {"type": "string", "minLength": 1, "maxLength": 256}
_WAIT = _in_query(
    "wait",
    {"type": "number", "minimum": 0, "maximum": query.MAX_WAIT_SECONDS, "default": 0},
    "How many seconds to wait. When they are over, the answer is how things stand.",
)


_LIMIT = _in_query(
    "limit",
    {"type": "integer", "minimum": 1, "default": query.DEFAULT_LIMIT},
    f"A page never has more than {query.MAX_LIMIT}.",
)
_PAGING = (
    _in_query("after", ID, "The last id that you have read; by default, the log's start."),
    _in_query("fingerprint", TEXT, "From the page whose `next` is `after`: detects a rollback."),
    _LIMIT,
)
_VALUES = _in_query(
    "values",
    {**one_of("full", "refs"), "default": "full"},
    "With `refs`, a large value is not sent: `payload_ref`, `result_ref` or `value_ref` names it.",
)


def _reading(name: str, summary: str, answer: str, *parameters: Schema) -> Schema:
    problems = _problems(400, 401, 403, 404, 409, 410, 429, 503)
    return {
        "get": {
            "operationId": name,
            "summary": summary,
            "parameters": [_ROOM, *parameters],
            "responses": {"200": _json(summary, ref(answer)), **problems},
        }
    }


def _messages() -> Schema:
    kind = {"type": "string", "pattern": r"^([^*,]+|[^.*,]+\.\*)$"}
    reading = _reading(
        "listMessages",
        "Messages in order, each with its verdict",
        "Page",
        *_PAGING,
        _in_query(
            "type",
            {**list_of(kind), "maxItems": query.MAX_TYPES},
            "Only messages that have, or set off an event of, one of these types or families.",
        ),
        _in_query(
            "to",
            {"type": "string", "pattern": f"^{AGENT_PATTERN}$"},
            "Only messages that name this agent in `to`, `voters`, `roster` or an event.",
        ),
        _WAIT,
        _VALUES,
    )
    examples = {name: {"value": message} for name, message in _EXAMPLES.items()}
    refused = {"anyOf": [ref("Verdict"), ref("Problem")]}
    posting = {
        "operationId": "postMessage",
        "summary": "Append one message and get its verdict",
        "parameters": [_ROOM, _VALUES],
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": ref("Message"), "examples": examples}},
        },
        "responses": {
            "200": _json("A repeat of an applied message: its verdict again", ref("Verdict")),
            "201": _json("Applied, or queued", ref("Verdict")),
            "409": _json("Refused by the rules; or history_changed", refused),
            **_problems(400, 401, 403, 404, 408, 410, 413, 429, 503),
        },
    }
    return {**reading, "post": posting}


def _subject(kind: resources.Kind) -> Schema:
    lease = kind is resources.LEASE
    settled = ", ".join(sorted(kind.settled))
    return _reading(
        f"get{kind.name.title()}",
        "A claim, queue place or lease, by the id that asked for it" if lease else f"A {kind.name}",
        "LeaseWithTask" if lease else kind.name.title(),
        _in_path(kind.key, ID if lease else _LABEL),
        _WAIT,
        _in_query("until", list_of(one_of(*kind.states)), f"What to wait for; or else {settled}."),
        _VALUES,
    )


def _outside_rooms(name: str, summary: str, answer: Schema, **more: object) -> Schema:
    responses = {"200": answer, **_problems(400, 401, 403, 429, 503)}
    return {"get": {"operationId": name, "summary": summary, "responses": responses, **more}}


def _paths() -> Schema:
    room = "/v1/rooms/{room}"
    metrics = {"description": "Prometheus text", "content": {"text/plain": {"schema": TEXT}}}
    return {
        "/v1/rooms": _outside_rooms(
            "listRooms", "This credential, and the rooms it may see", _json("Rooms", ref("Rooms"))
        ),
        f"{room}/messages": _messages(),
        f"{room}/state": _reading(
            "getState",
            "The room's state",
            "State",
            _in_query("at", ID, "The state as this message left it."),
            _in_query("after", ID, "With `wait`: answer once the log has gone past this message."),
            _in_query("omit", list_of(one_of(*TABLES)), "Leave these tables empty."),
            _WAIT,
            _VALUES,
        ),
        **{f"{room}/{kind.name}s/{{{kind.key}}}": _subject(kind) for kind in resources.KINDS},
        f"{room}/tasks": _reading(
            "listTasks",
            "Tasks in the order of their announcements, without their values",
            "TaskPage",
            _in_query("parent", TEXT, "Only this task's children."),
            _in_query("state", list_of(one_of(*listing.STATES)), "Only those in these states."),
            _in_query("name", TEXT, "Only those with this name."),
            _in_query("search", TEXT, "Only ids that contain this; an exact match comes first."),
            _in_query("newest_first", {"type": "boolean"}, "Instead of the oldest."),
            _in_query("cursor", ID, "The previous page's."),
            _LIMIT,
        ),
        f"{room}/updates/{{task_id}}": _reading(
            "listUpdates",
            "A task's updates in order, and its state",
            "Updates",
            _in_path("task_id", _LABEL),
            *_PAGING,
            _WAIT,
        ),
        f"{room}/limits": _reading("listLimits", "Limits, their holders and queues", "LimitList"),
        f"{room}/limits/{{name}}": _reading(
            "getLimit", "A limit", "Limit", _in_path("name", _LABEL)
        ),
        f"{room}/leases": _reading(
            "listLeases",
            "Who holds and who awaits resources",
            "Leases",
            _in_query("resource", TEXT, "Only those that overlap this path."),
        ),
        f"{room}/records/{{key}}": _reading(
            "getRecord",
            "A shared value and its version",
            "Record",
            _in_path("key", _LABEL),
            _VALUES,
        ),
        f"{room}/values/{{sha256}}/{{size}}": _reading(
            "getValue",
            "The large value that a ref names",
            "Value",
            _in_path("sha256", {"type": "string", "pattern": "^[0-9a-f]{64}$"}),
            _in_path("size", {"type": "integer", "minimum": 1, "maximum": 10**15 - 1}),
        ),
        "/healthz": _outside_rooms(
            "getHealth", "Whether the log answers", _json("It does", ref("Health")), security=[]
        ),
        "/metrics": _outside_rooms(
            "getMetrics", "Metrics of the rooms", metrics, security=[{"bearer": []}, {}]
        ),
    }


def _from_protocol(name: str) -> Schema:
    text = (files("roomlog.specs") / "schema" / f"v{PROTOCOL}" / name).read_text("utf-8")
    schema: Schema = json.loads(text.replace("#/$defs/", "#/components/schemas/"))
    return schema


def _from_views() -> Schema:
    """`TaskView` is published as `Task`, and so on. Client generators want each enum's type."""
    _, schemas = msgspec.json.schema_components(
        [views.StateView, resources.LeaseWithTaskView, listing.TaskPageView],
        ref_template=ref("{name}")["$ref"],
    )
    text = json.dumps(schemas).replace('View"', '"').replace('"enum"', '"type": "string", "enum"')
    return dict(json.loads(text))


def _wrappers() -> Schema:
    """The answers that are no view of the state. Tests hold them to what the gateway sends."""
    problem = _fields(ok={"const": False}, code=one_of(*STATUS), detail=TEXT)
    number = {"type": "integer"}
    problem["properties"] |= {"id": ID, "first": ID}
    problem["properties"] |= {"retry_seconds": number, "needs_protocol": number}
    stamps = {"id": ID, "ts": msgspec.json.schema(views.Time)}
    page: dict[str, Schema] = {
        "messages": list_of(ref("StampedMessage")),
        "next": ID,
        "fingerprint": {"anyOf": [TEXT, {"type": "null"}]},
        "more": {"type": "boolean"},
    }
    stamped = _fields(**stamps, verdict=ref("Verdict"))
    stamped["properties"] |= {"from": TEXT, "upgraded_by": TEXT}
    return {
        "Problem": {
            "description": "Why there is no verdict. Nothing was stored, unless `outcome_unknown`.",
            **problem,
        },
        "Value": {"description": "Any JSON."},
        "Health": _fields(ok={"const": True}),
        "Rooms": _fields(agent=TEXT, role=one_of(*ROLES), scope=list_of(TEXT), rooms=list_of(TEXT)),
        "StampedMessage": {
            "description": "The sender's own fields stand beside these; or `raw`, if it is no "
            "message. Only an upgrade entry has `upgraded_by`, in place of `from`.",
            **stamped,
            "anyOf": [{"required": ["from"]}, {"required": ["upgraded_by"]}],
        },
        "Page": _fields(**page),
        "Updates": _fields(**page, state=one_of(*listing.STATES)),
        "LimitList": _fields(limits=list_of(ref("Limit"))),
        "Leases": _fields(leases=list_of(ref("Lease")), queue=list_of(ref("Lease"))),
    }


@cache
def document() -> Schema:
    message, verdict = _from_protocol("message.json"), _from_protocol("verdict.json")
    schemas = {**_from_views(), **message["$defs"], **verdict["$defs"], **_wrappers()}
    schemas["Message"] = {"description": message["description"], "anyOf": message["anyOf"]}
    return {
        "openapi": "3.1.0",
        "info": {"title": "roomlog gateway", "version": "1", "description": _ABOUT},
        "security": [{"bearer": []}],
        "paths": _paths(),
        "components": {
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
            "schemas": schemas,
        },
    }
