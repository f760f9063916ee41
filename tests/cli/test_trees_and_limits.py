"""The commands on protocol 2: named tasks, trees, waits, signals and limits."""

import json
import os

import pytest

from support.shell import in_seconds


@pytest.fixture(autouse=True)
def protocol_2(monkeypatch):
    monkeypatch.setenv("ROOMLOG_PROTOCOL", "2")


def claim(cli, name, **terms):
    return cli.post("w", "task.claim", task_id=name, lease_seconds=600, **terms)["token"]


@pytest.fixture
def tree(cli):
    """`job` waits for `job/a`, which is open, and for `job/b`, which waits for a signal."""
    cli.ok("add", "--id", "job", "--name", "research", "--priority", "-3")
    token = claim(cli, "job", names=["research"])
    for child, name in (("job/a", "search"), ("job/b", None)):
        fields = {"task_id": child, "name": name, "parent": "job", "ack": "auto"}
        cli.post("w", "task.announce", token=token, **fields)
    cli.post("w", "task.wait", token=token, tasks=["job/a", "job/b"])
    cli.post("w", "task.wait", token=claim(cli, "job/b"), signals=["approval"])


def follow(cli, subject, purpose):
    [found] = cli.ok("why", subject, "--json").json["explanations"]
    [command] = [r["command"] for r in found["remedies"] if r["purpose"].startswith(purpose)]
    return lambda: cli.run("-c", command, program="sh", env=os.environ)


def test_add_sets_name_priority_start_and_after(cli):
    cli.ok("add", "--id", "a", "--start-at", "2200-01-01T09:00+01:00")
    cli.ok("add", "--id", "b", "--name", "n", "--priority", "7", "--after", "a")
    a, b = cli.state()["tasks"].values()
    assert (a["state"], a["start_at"]) == ("waiting", "2200-01-01T08:00:00.000000Z")
    assert (b["state"], b["name"], b["priority"]) == ("blocked", "n", 7)
    assert "waits for its start, at 2200-01-01T08:00:00Z" in cli.ok("why", "b").out
    assert "not changed: after, priority" in cli.ok("add", "--id", "b", "--name", "n").err
    cli.ok("cancel", "a")
    assert cli.task("b")["state"] == "open"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("add x --start-at 2030-01-31T09:00", "no time zone"),
        ("add x --start-at tomorrow", "not a time"),
        ("add x --priority 1001", "-1000 to 1000"),
        ("signal jbo go", "did you mean 'job'"),
        ("signal job go {oops", "not valid JSON"),
        ("limit remove opnai", "did you mean 'openai'"),
        ("limit show opnai", "did you mean 'openai'"),
        ("limit set openai", "--at-once"),
        ("limit set openai --starts 5", "go together"),
        ("limit remove", "name the limit"),
        ("tasks --parent jbo", "did you mean 'job'"),
        ("tasks --cursor 5", "not a message id"),
        ("tasks --limit 1001", "1 to 1,000"),
        ("retry job --result 1", "follows its own --succeeded"),
        ("retry job --succeeded s --redo s", "cannot both"),
        ("dismiss job jbo", "did you mean 'job'"),
    ],
)
def test_bad_input_changes_nothing(cli, words, said):
    cli.ok("add", "--id", "job")
    cli.ok("limit", "set", "openai", "--at-once", 1)
    cli(*words.split()).complains(2, said)
    assert cli.state()["last_id"] == "msg_3"


def test_a_protocol_1_room_names_the_upgrade_and_changes_nothing(cli, tmp_path):
    cli.post("a", "room.open", protocol=1)
    cli.ok("add", "--id", "t")
    cli.ok("cancel", "t")
    (tmp_path / "f").write_text('{"task_id":"a"}\n{"task_id":"b","priority":1}\n')
    (tmp_path / "big").write_text('{"task_id":"a"}\n{"payload":"%s"}\n' % ("x" * 600_000))
    cli("add", "--file", "big").complains(2, "line 2", "roomlog upgrade")
    for words in (
        *("add x --name n", "add --file f", "signal t go", "dismiss t", "retry t --redo s"),
        *("limit", "limit set l --at-once 1", "limit remove l"),
    ):
        cli(*words.split()).complains(2, "roomlog upgrade")
    assert cli.state()["last_id"] == "msg_3"
    assert "1 cancelled" in cli.ok("tasks").out
    cli.ok("retry", "t")


def test_a_signal_wakes_its_task_and_a_misspelt_one_warns(cli, tree):
    assert "another signal: approval" in cli.ok("signal", "job/b", "aproval").err
    assert "approval; see `roomlog why`" in cli("wait", "job/b", "--wait-seconds", 0).err
    assert "which is open" in cli.ok("signal", "job/b", "approval", "-", stdin=b'{"ok":true}').out
    got = cli.post("w", "task.receive", token=claim(cli, "job/b"), signal="approval", step="s")
    assert got["steps"]["s"] == {"status": "succeeded", "by": "operator", "result": {"ok": True}}
    assert "task.receive job/b approval s" in cli.ok("tail").out


def test_tasks_lists_a_page_at_a_time(cli, tree):
    first = cli.ok("tasks", "--limit", 2)
    assert first.out.splitlines()[0] == "Tasks: 2 waiting, 1 open"
    assert "priority -3; waits for job/a, job/b; children: 1 open, 1 waiting" in first.out
    rest = cli.ok("tasks", "--cursor", first.err.split()[-1], "--json").json
    assert ([task["task_id"] for task in rest["tasks"]], rest["cursor"]) == (["job/b"], None)
    found = cli.ok("tasks", "JOB/", "--parent", "job", "--state", "open", "--json").json
    assert [task["name"] for task in found["tasks"]] == ["search"]


def test_why_goes_down_a_tree(cli, tree):
    said = cli.ok("why", "job").out
    assert "no live worker has the name search" in said
    assert "roomlog work --name search -- YOUR_COMMAND" in said
    assert follow(cli, "job", "To send approval")().code == 0
    assert cli.task("job/b")["state"] == "open"
    cli.post("pool", "member.join", names=["search"])
    assert "waiting its turn with pool" in cli.ok("why", "job/a").out


def test_a_tree_is_cancelled_and_retried_whole(cli, tree):
    assert cli.ok("cancel", "job").out.count("cancelled") == 3
    cli("retry", "job/a").complains(3, "retry that")
    assert follow(cli, "job/a", "To give it fresh")().code == 0
    assert cli.ok("tasks", "--json").json["counts"] == {"open": 3}


@pytest.mark.parametrize(("way_out", "stuck"), [({}, True), ({"seconds": 900}, False)])
def test_why_finds_a_wait_that_can_never_end(cli, way_out, stuck):
    cli.ok("add", "--id", "a")
    cli.ok("add", "--id", "b", "--depends-on", "a")
    cli.post("w", "task.wait", token=claim(cli, "a"), tasks=["b"], **way_out)
    assert ("can never end" in cli.ok("why").out) == stuck
    if stuck:
        assert follow(cli, "a", "To break the circle")().code == 0
        assert cli.task("a")["state"] == "open"


def test_why_names_the_task_with_the_right_of_way(cli):
    for name, resource in (("all", "src"), ("x", "src/x"), ("y", "src/y")):
        cli.ok("add", "--id", name, "--resource", resource)
    claim(cli, "x")
    assert "task all was passed over for its resources" in cli.ok("why", "y").out


def test_a_limit_is_set_shown_explained_and_removed(cli):
    set_to = ("limit", "set", "llm", "--at-once", 1, "--starts", 9, "--per-seconds", 600)
    assert "1 at once and 9 starts in 600 s" in cli.ok(*set_to).out
    asked = {"limit": "llm", "lease_seconds": 600, "wait_seconds": 600}
    requests = [cli.post(name, "lease.acquire", **asked)["id"] for name in ("ana", "bo")]
    assert "1 held, 1 queued" in cli.ok("limit").out
    assert "msg_4  queued  bo" in cli.ok("limit", "show", "llm").out
    assert "a place in limit llm is held by ana" in cli.ok("why").out
    assert "with 0 requests ahead of it" in cli.ok("why", requests[1]).out
    assert "a place in limit llm granted to ana" in cli.ok("tail").out
    cli("limit", "remove", "llm").complains(3, "holders or waiters")
    assert follow(cli, "llm", "To allow one more")().code == 0
    limit = cli.ok("limit", "show", "llm", "--json").json
    assert (limit["at_once"], limit["starts"], len(limit["holders"])) == (2, 9, 2)
    cli.ok("revoke", *requests)
    cli.ok("limit", "remove", "llm")
    assert cli.state()["limits"] == {}


def park(cli):
    token = claim(cli, "t")
    for step, status in (("draft", "succeeded"), ("send", "started"), ("bill", "started")):
        cli(
            "post",
            json.dumps({"type": "task.step", "token": token, "step": step, "status": status}),
            "--as",
            "w",
        )
    cli.post("w", "task.fail", token=token, park=True)
    return token


def test_retry_gives_results_and_drops_steps(cli):
    cli.ok("add", "--id", "t")
    token = park(cli)
    vouched = ("--succeeded", "send", "--result", '{"id":7}', "--succeeded", "bill")
    cli.ok("retry", "t", *vouched, "--redo", "draft")
    done = {"status": "succeeded", "by": "operator"}
    assert cli.task("t")["steps"] == {"send": done | {"result": {"id": 7}}, "bill": done}
    assert cli.log()[-1]["last_token"] == token


def test_a_suggested_retry_that_is_run_late_settles_nothing(cli):
    cli.ok("add", "--id", "t")
    park(cli)
    late = follow(cli, "t", "If send")
    cli.ok("retry", "t")
    park(cli)
    late().complains(3, "has run again")
    assert cli.task("t")["state"] == "parked"


def test_a_dismissed_task_asks_for_nobody(cli):
    cli.ok("add", "--id", "t")
    cli("dismiss", "t").complains(3, "only a failure")
    cli.post("w", "task.fail", token=claim(cli, "t"), retry=False)
    assert "roomlog dismiss t" in cli.ok("why").out
    assert cli.ok("dismiss", "t").out == "task t dismissed\n"
    assert "nothing is waiting" in cli.ok("why").out
    assert "Stuck" not in cli.ok("status").out


def test_status_shows_waits_limits_and_names(cli, tree):
    cli.ok("add", "--id", "later", "--start-at", in_seconds(7000))
    cli.ok("limit", "set", "llm", "--at-once", 0)
    cli.post("bo", "lease.acquire", limit="llm", wait_seconds=600)
    cli.post("pool", "member.join", names=["search"])
    said = " ".join(cli.ok("status").out.split())
    for words in (
        *("job/b waiting waits for signal approval", "for search", "runs search"),
        *("llm 0 at once 0 held, 1 queued", "Leases: none", "(in 116 min)"),
    ):
        assert words in said


def test_why_gets_a_task_past_a_signal_of_the_wrong_type(cli, tmp_path, monkeypatch):
    (tmp_path / "asking.py").write_text("async def ask(t):\n    return await t.receive('n', int)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    work = ("work", "--python", "asking:ask", "--max-tasks", "1")
    cli.ok("add", "--id", "t")
    cli.ok("signal", "t", "n", "seven")
    cli(*work)
    retry = follow(cli, "t", "Once another signal")
    cli.ok("signal", "t", "n", "7")
    retry()
    cli.ok(*work)
    assert cli.task("t")["result"] == 7


def test_an_approval_takes_only_an_answer_that_its_task_can_read(cli):
    cli.ok("add", "--id", "t")
    token, asked = claim(cli, "t"), {"status": "succeeded", "result": {"tool": "pay"}}
    cli.post("w", "task.step", token=token, step="question:approval-1", **asked)
    cli.post("w", "task.wait", token=token, signals=["approval-1"])
    for answer in ([], ["maybe"], ['{"ok": true}']):
        cli("signal", "t", "approval-1", *answer).complains(2, "an approval takes yes, no or")
    assert cli.task("t")["state"] == "waiting"
    assert "which is open" in cli.ok("signal", "t", "approval-1", '{"approved": false}').out
