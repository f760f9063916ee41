"""Every suggestion is run through a real shell, and must free what it says it frees."""

import os

import pytest

from roomlog.agents._session.presence import WORKER
from roomlog.cli.explain import explain
from roomlog.cli.explain.task import explain_task
from roomlog.cli.lookup import names_of
from roomlog.protocol import snapshot
from roomlog.protocol.codec import encode
from roomlog.protocol.entry import Entry, message_id
from roomlog.protocol.rules import judge, space
from roomlog.protocol.state import RoomState
from roomlog.simulator.hostile import hostile_log
from support.shell import in_seconds

AWKWARD = ["it's $(touch owned); `touch owned` *", "--json", "a\nb\x1b[2J\0\u202e"]


def why(cli, *words):
    return cli.ok("why", "--json", *words).json["explanations"]


def follow(cli, found, purpose, **env):
    """Run the suggestion whose purpose starts so."""
    (command,) = [r["command"] for r in found["remedies"] if r["purpose"].startswith(purpose)]
    assert command.isprintable()
    ran = cli.run("-c", command.replace("YOUR_COMMAND", "true"), program="sh", env=os.environ | env)
    assert ran.code == 0 and not os.path.exists("owned"), (command, ran)


def claim(cli, name, **terms):
    cli.post("lead", "task.announce", task_id=name, **{"ack": "auto"} | terms)
    return cli.post("w", "task.claim", task_id=name, lease_seconds=600).get("token")


@pytest.mark.parametrize("name", AWKWARD, ids=["quotes", "dashes", "controls"])
def test_a_parked_task_is_freed_whatever_it_is_called(cli, name):
    token = claim(cli, name)
    cli.post("w", "task.step", token=token, step=name, status="started")
    cli.post("w", "task.fail", token=token, park=True, error="may have happened")
    (found,) = why(cli)
    assert (found["id"], found["state"]) == (name, "parked")
    assert found["remedies"][0]["command"] in cli.ok("why").out
    follow(cli, found, "If " + found["remedies"][0]["purpose"][3:])
    task = cli.task(name)
    assert (task["state"], task["steps"][name]["status"]) == ("open", "succeeded")


def test_a_lease_is_freed_for_its_waiter_and_the_command_spares_the_successor(cli):
    cli.post("ana", "lease.acquire", resources=["src"], lease_seconds=600, note="tidying")
    cli.post("bo", "lease.acquire", resources=["src/x"], lease_seconds=600, wait_seconds=600)
    (held,), (queued,) = why(cli, "./src/x"), why(cli, "msg_3")
    assert held["headline"].startswith("src is held by ana") and "tidying" in held["headline"]
    assert queued["headline"] == "bo is in the queue for src/x"
    assert held["remedies"] == queued["remedies"]
    follow(cli, held, "To take it from ana")
    cli(*held["remedies"][0]["command"].split()[1:]).complains(2, "msg_2")
    assert [lease["holder"] for lease in cli.state()["leases"]] == ["bo"]
    assert why(cli, "msg_2")[0]["headline"] == "msg_2 was applied, and holds nothing now"


def test_suggestions_name_the_log_and_room_that_were_asked_about(cli, sqlite_url, room_name):
    claim(cli, "t")
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setenv("ROOMLOG_ROOM", "other")
        elsewhere.setenv("ROOMLOG_URL", "sqlite:other.db")
        (found,) = why(cli, "t", "--room", room_name, "--url", sqlite_url)
        follow(cli, found, "To take it from w")
    assert (cli.task("t")["state"], cli.task("t")["attempts"]) == ("open", 0)


def test_suggestions_never_show_a_password(cli, nats_url, monkeypatch):
    monkeypatch.setenv("ROOMLOG_URL", nats_url)
    claim(cli, "t")
    shown = cli.ok("why", "t", "--url", nats_url.replace("//", "//ana:secret@")).out
    assert "secret" not in shown and "Add your --url" in shown


def test_a_dead_chain_is_traced_to_its_causes(cli):
    token = claim(cli, "fetch")
    cli.ok("add", "--id", "parse", "--depends-on", "fetch")
    cli.ok("add", "--id", "style", "--depends-on", "parse")
    cli.ok("add", "--id", "print", "--depends-on", "style")
    (blocked,) = why(cli, "print")
    assert "task fetch has been running on w" in blocked["details"][0]
    cli.ok("cancel", "style")
    cli.post("w", "task.fail", token=token, retry=False, error="404")
    cli("retry", "print").complains(3, "dependency_failed")
    (dead,) = why(cli, "print")
    assert "task fetch is dead: 404" in dead["details"]
    follow(cli, dead, "To give it fresh attempts")
    states = [task["state"] for task in cli.state()["tasks"].values()]
    assert states == ["open", "blocked", "blocked", "blocked"]


def test_an_open_task_names_the_lease_or_the_worker_that_it_lacks(cli):
    cli.post("ana", "lease.acquire", resources=["db"], lease_seconds=600)
    needs = ("--resource", "db/users", "--capability", "sql 2", "--required-step", "load")
    cli.ok("add", "--id", "t", *needs)
    (found,) = why(cli, "t")
    assert found["headline"].endswith("it needs db/users, and ana is in the way")
    follow(cli, found, "To take it from ana")
    (found,) = why(cli, "t")
    assert found["headline"].endswith("no worker is live")
    command = found["remedies"][0]["command"].replace("YOUR_COMMAND", "echo done")
    cli.start("-c", f"exec {command}", program="sh")
    assert cli.ok("wait", "t").out == "done\n"


def test_an_open_task_names_the_worker_whose_keys_are_full(monkeypatch):
    monkeypatch.setattr(space, "LEAST_KEY_ALLOWANCE", 1)
    state = RoomState()

    def post(kind, **fields):
        return judge(state, Entry(state.position + 1, "w", 1, encode({"type": kind, **fields})))

    def details():
        return " ".join(explain_task(state, state.tasks["t"], state.clock).details)

    post("room.open", protocol=2, max_bytes=512)
    post("task.announce", task_id="t")
    post("member.join", capabilities=[WORKER], idempotency_key="1")
    assert "keys" not in details()
    post("room.tick", idempotency_key="2")
    assert post("task.claim", idempotency_key="3").verdict.code == "limit_exceeded"
    assert "the idempotency keys of w have reached their limit" in details()


def test_a_backlog_is_explained_once(cli):
    cli.ok("add", "--file", "-", "--id", "t", stdin=b"x\n" * 30)
    cli.ok("add", "--id", "gpu", "--capability", "gpu")
    report = cli.ok("why", "--json").json
    assert ([each["id"] for each in report["explanations"]], report["more"]) == (["t-1", "gpu"], 29)


def test_a_claim_with_no_ack_is_acked(cli):
    cli.post("lead", "room.open", protocol=1, heartbeat_seconds=600)
    claim(cli, "t", ack="producer")
    follow(cli, why(cli, "t")[0], "To ack it")
    assert cli.task("t")["state"] == "running"


@pytest.mark.parametrize(("protocol", "said"), [(1, "can no longer reach"), (2, "no choice could")])
def test_a_decision_is_decided_or_said_to_be_hopeless(cli, protocol, said):
    cli.post("lead", "room.open", protocol=protocol)
    terms = {"voters": ["ana", "bo", "cy"], "expires_at": in_seconds(3600)}
    cli.post("lead", "decision.propose", proposal_id="p", options=["-1", "go on"], **terms)
    cli.post("lead", "decision.propose", proposal_id="split", quorum=3, **terms)
    cli.ok("vote", "p", "go on", "--as", "ana")
    follow(cli, why(cli, "p")[0], "To decide -1")
    decision = cli.state()["decisions"]["p"]
    assert (decision["state"], decision["choice"]) == ("committed", "-1")
    cli.ok("vote", "split", "yes", "--as", "ana")
    cli.ok("vote", "split", "no", "--as", "bo")
    (found,) = why(cli, "split")
    assert said in found["headline"] and found["remedies"] == []


def test_a_barrier_is_completed_released_or_aborted(cli):
    for phase in ("full", "aborted"):
        cli.post("lead", "barrier.open", phase=phase, roster=["a"], expires_at=in_seconds(3600))
    cli.ok("add", "--id", "aborted")
    seconds = 0.1
    while "late" not in cli.state()["barriers"]:  # a short deadline may pass before it is opened
        seconds *= 2
        opening = '{"type":"barrier.open","phase":"late","roster":["a"],"expires_at":"%s"}'
        cli("post", opening % in_seconds(seconds))
    cli.until(lambda state: state["barriers"]["late"]["state"] == "escalated")
    follow(cli, why(cli, "full")[0], "To check in")
    follow(cli, why(cli, "late")[0], "To go on without")
    follow(cli, why(cli, "aborted")[1], "To abort")
    states = {phase: each["state"] for phase, each in cli.state()["barriers"].items()}
    assert states == {"full": "released", "late": "released", "aborted": "aborted"}
    assert cli.task("aborted")["state"] == "open"
    cli("wait", "late").complains(0, "released without a")
    cli("wait", "aborted", "--kind", "barrier").complains(1, "was aborted")


def test_the_coordinator_is_unseated(cli):
    cli.post("lead", "room.open", protocol=1, heartbeat_seconds=600)
    assert "no live agent is a candidate" in why(cli, "coordinator")[0]["headline"]
    cli.post("lead", "member.join", candidate=True)
    cli.post("lead", "coordinator.heartbeat", epoch=1)
    follow(cli, why(cli, "coordinator")[0], "To take it from lead")
    assert cli.state()["coordinator"]["holder"] is None


def test_a_misspelt_id_stops_the_whole_command(cli):
    cli.ok("add", "--id", "report")
    for command in ("why", "cancel report", "retry report", "revoke report"):
        cli(*command.split(), "reprot").complains(2, "did you mean 'report'")
    assert cli.state()["last_id"] == "msg_2"


def test_revoking_a_misspelt_task_spares_a_lease_on_everything(cli):
    cli.post("ana", "lease.acquire", resources=["."], lease_seconds=600)
    cli("revoke", "reprot").complains(2, "msg_2")
    assert cli.state()["leases"]


@pytest.mark.parametrize("protocol", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_in_any_state_the_rules_accept_every_suggestion(seed, protocol):
    state = RoomState()
    for entry in hostile_log(seed, 400, protocol=protocol):
        judge(state, entry)
        if entry.position % 40:
            continue
        subjects = [("lease", message_id(request)) for request in state.leases]
        subjects += [
            (k, name)
            for k in ("task", "limit", "decision", "barrier")
            for name in names_of(state, k)
        ]
        saved = snapshot.dump(state, entry)
        for subject in subjects:
            for remedy in explain(state, *subject, state.clock).remedies:
                copy = snapshot.load(saved, entry)
                for action in (each for each in remedy.actions if each.message):
                    sent = Entry(
                        copy.position + 1, action.agent or "op", copy.ts, encode(action.message)
                    )
                    if not (verdict := judge(copy, sent).verdict).ok:
                        is_full = "bytes of live state" in verdict.detail
                        assert is_full, (entry.id, subject, remedy)
                        break
