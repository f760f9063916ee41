"""JSON Schemas of the gateway's answers. Tests hold them to what the gateway really sends."""

from typing import Any

from roomlog.gateway import subjects
from roomlog.gateway.credentials import ROLES
from roomlog.gateway.problems import STATUS

Schema = dict[str, Any]

TEXT: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
FLAG: Schema = {"type": "boolean"}
ANY: Schema = {}
TIME: Schema = {"type": "string", "format": "date-time"}
ID: Schema = {"type": "string", "pattern": "^msg_(0|[1-9a-f][0-9a-f]{0,12})$"}


def ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_of(*words: str) -> Schema:
    return {"type": "string", "enum": list(words)}


def _by_name(item: Schema) -> Schema:
    return {"type": "object", "additionalProperties": item}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _fields(**fields: Schema) -> Schema:
    return {"type": "object", "properties": fields, "required": list(fields)}


_TEXTS = list_of(TEXT)
_LEASE = {
    "request": ID,
    "kind": one_of("resource", "task", "seat"),
    "state": one_of("claimed", "queued", "held"),
    "holder": TEXT,
    "token": _or_null(INTEGER),
    "resources": _TEXTS,
    "mode": one_of("exclusive", "shared"),
    "note": _or_null(TEXT),
    "task_id": _or_null(TEXT),
    "lease_seconds": NUMBER,
    "remaining_seconds": INTEGER,
}

SCHEMAS: dict[str, Schema] = {
    "Problem": {
        "description": "Why there is no verdict. Nothing was stored, unless `outcome_unknown`.",
        "type": "object",
        "properties": {
            "ok": {"const": False},
            "code": one_of(*STATUS),
            "detail": TEXT,
            "id": ID,
            "first": ID,
            "retry_seconds": INTEGER,
        },
        "required": ["ok", "code", "detail"],
    },
    "Health": _fields(ok={"const": True}),
    "Rooms": _fields(agent=TEXT, role=one_of(*ROLES), scope=_TEXTS, rooms=_TEXTS),
    "StampedMessage": {
        "description": "The sender's own fields stand beside these; or `raw`, if it is no message.",
        **_fields(**{"id": ID, "from": TEXT, "ts": TIME, "verdict": ref("Verdict")}),
    },
    "Page": _fields(
        messages=list_of(ref("StampedMessage")), next=ID, fingerprint=_or_null(TEXT), more=FLAG
    ),
    "Member": _fields(
        live=FLAG, left=FLAG, candidate=FLAG, capabilities=_TEXTS, silent_seconds=INTEGER
    ),
    "Coordinator": _fields(
        epoch=INTEGER,
        holder=_or_null(TEXT),
        request=_or_null(ID),
        remaining_seconds=_or_null(INTEGER),
    ),
    "Lease": _fields(**_LEASE),
    "LeaseWithTask": _fields(**_LEASE, task=_or_null(ref("Task"))),
    "Leases": _fields(leases=list_of(ref("Lease")), queue=list_of(ref("Lease"))),
    "Record": _fields(value=ANY, version=INTEGER, by=_or_null(TEXT)),
    "Attempt": _fields(holder=TEXT, token=INTEGER, outcome=TEXT, error=_or_null(TEXT)),
    "Task": _fields(
        task_id=TEXT,
        state=one_of(*subjects.TASK.states),
        producer=TEXT,
        announcement=ID,
        age_seconds=INTEGER,
        payload=ANY,
        capabilities=_TEXTS,
        required_steps=_TEXTS,
        depends_on=_TEXTS,
        waiting_on=_TEXTS,
        resources=_TEXTS,
        ack=one_of("producer", "auto"),
        holder=_or_null(TEXT),
        request=_or_null(ID),
        token=_or_null(INTEGER),
        remaining_seconds=_or_null(INTEGER),
        attempts=INTEGER,
        max_attempts=INTEGER,
        history=list_of(ref("Attempt")),
        steps=_by_name(ref("Step")),
        late_results=list_of(ref("LateResult")),
        result=ANY,
        error=_or_null(TEXT),
    ),
    "Decision": _fields(
        proposal_id=TEXT,
        state=one_of(*subjects.DECISION.states),
        proposer=TEXT,
        question=TEXT,
        voters=_TEXTS,
        quorum=INTEGER,
        options=_TEXTS,
        commit=one_of("proposer", "auto"),
        votes=_by_name(TEXT),
        choice=_or_null(TEXT),
        remaining_seconds=INTEGER,
    ),
    "Barrier": _fields(
        phase=TEXT,
        state=one_of(*subjects.BARRIER.states),
        opener=TEXT,
        roster=_TEXTS,
        fallback=one_of("quorum", "escalate"),
        quorum=INTEGER,
        arrived=_by_name(ANY),
        missing=_TEXTS,
        remaining_seconds=INTEGER,
    ),
    "State": _fields(
        protocol=INTEGER,
        room_id=_or_null(TEXT),
        last_id=ID,
        ts=_or_null(TIME),
        heartbeat_seconds=NUMBER,
        remember_seconds=NUMBER,
        members=_by_name(ref("Member")),
        coordinator=ref("Coordinator"),
        tasks=_by_name(ref("Task")),
        leases=list_of(ref("Lease")),
        queue=list_of(ref("Lease")),
        records=_by_name(ref("Record")),
        decisions=_by_name(ref("Decision")),
        barriers=_by_name(ref("Barrier")),
    ),
}
