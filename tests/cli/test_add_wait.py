import pytest

from support.shell import finish, in_seconds


def payloads(cli):
    return [task["payload"] for task in cli.state()["tasks"].values()]


def complete(cli, name, result):
    token = cli.post("w", "task.claim", task_id=name)["token"]
    cli.post("w", "task.complete", token=token, result=result)


def test_a_payload_is_json_or_text(cli):
    for words in (['{"a": 1}'], ["https://x/y"], ["7"], ["1.10"], ["[x]", "--text"], ["-"]):
        cli.ok("add", *words, stdin=b"two\nlines\n")
    assert payloads(cli) == [{"a": 1}, "https://x/y", 7, "1.10", "[x]", "two\nlines"]


@pytest.mark.parametrize(
    "data",
    [
        b'{"n":1}\n{"n":"\xc3\xa9"}',
        b'\xef\xbb\xbf{"n":1}\r\n\r\n  {"n":"\xc3\xa9"}  \r\n',
        b'{"n":1}\r{"n":"\\u00e9"}\r',
        '{"n":1}\r\n{"n":"é"}\r\n'.encode("utf-16"),
        '[\n  {"n": 1},\n  {"payload": {"n": "é"}}\n]\n'.encode(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(cli, data):
    assert cli.ok("add", "--file", "-", "--id", "t", stdin=data).out == "t-1\nt-2\n"
    assert payloads(cli) == [{"n": 1}, {"n": "é"}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"n":1}\n\n{"n":\n', "line 3"),
        (b'{"n":1}\nn,2\n', "line 2"),
        (b'```jsonl\n{"n":1}\n```\n', "line 1"),
        (b'{"n":1}\n{"payload":1,"depends":["a"]}', "no field 'depends'"),
        (b'{"task_id":"a"}\n{"task_id":"a"}', "line 1 of standard input has the id 'a' too"),
        (b'{"task_id":"a","depends_on":["b"]}\n{"task_id":"b"}', "must come before"),
        (b'{"task_id":"a","type":"task.cancel"}', "not task.announce"),
        (b'[\n{"n":1},\n]', "neither JSON nor"),
        (b"a\ncaf\xe9\n", "line 2 of standard input is not UTF-8"),
    ],
)
def test_one_bad_line_adds_nothing(cli, tmp_path, data, cause):
    cli("add", "--file", "-", stdin=data).complains(2, cause)
    assert list(tmp_path.iterdir()) == []


def test_a_file_with_dependencies_may_be_added_twice(cli, each_log):
    lines = ['{"task_id":"t0"}']
    lines += [f'{{"task_id":"t{n}","depends_on":["t{n // 70}"]}}' for n in range(1, 150)]
    data = "\n".join(lines).encode()
    first = cli.ok("add", "--file", "-", "--capability", "pdf", "--json", stdin=data).json_lines
    assert [task["new"] for task in first] == [True] * 150
    cli("add", "--file", "-", stdin=data).complains(0, "already there", "150 of 150")
    task = cli.task("t149")
    assert (task["state"], task["capabilities"], task["ack"]) == ("blocked", ["pdf"], "auto")


def test_a_refused_task_is_named_and_exits_3(cli):
    cli.ok("add", "a", "--id", "build")
    cli("add", "b", "--id", "build").complains(3, "already_exists")
    cli("add", "b", "--depends-on", "biuld").complains(3, "did you mean 'build'")


def test_wait_prints_results_in_the_order_given_and_is_quiet_in_a_pipe(cli, each_log):
    cli.ok("add", "--file", "-", "--id", "t", stdin=b"a\nb\nc\n")
    complete(cli, "t-1", "first")
    waiter = cli.start("wait", "t-1", "t-2", "t-3")
    assert waiter.stdout.readline() == "first\n"
    complete(cli, "t-3", "third")
    complete(cli, "t-2", {"n": 2})
    assert vars(finish(waiter)) == {"code": 0, "out": '{"n":2}\nthird\n', "err": ""}


def test_wait_says_why_it_gave_up(cli):
    cli.ok("add", "--id", "build")
    cli.ok("add", "--id", "ship", "--depends-on", "build")
    cli("wait", "ship", "--wait-seconds", 0).complains(1, "stopped waiting", "waits for build")
    cli("wait", "shpi").complains(2, "did you mean 'ship'")
    cli.ok("cancel", "build")
    cli("wait", "ship").complains(1, "depends on build, which is cancelled")
    assert cli("wait", "ship", "--json").json["ok"] is False


def test_wait_says_when_a_task_needs_a_person_and_shows_progress_on_a_terminal(cli):
    cli.ok("add", "--id", "t")
    terminal = cli.terminal("wait", "t")
    terminal.shows("no worker is live")
    token = cli.post("w", "task.claim")["token"]
    cli.post("w", "task.fail", token=token, park=True, error="unsure")
    terminal.shows("roomlog: task t is parked until a person has looked: unsure")
    cli.ok("retry", "t")
    complete(cli, "t", "done")
    assert terminal.exit_code() == 0
    assert terminal.shown.endswith("done\r\n")


def propose(cli, name, **fields):
    terms = {"voters": ["ana", "bo", "cy"], "options": ["yes", "no"], "commit": "auto"} | fields
    cli.post("lead", "decision.propose", proposal_id=name, expires_at=in_seconds(3600), **terms)


def test_votes_decide_and_only_a_no_fails_the_wait(cli):
    propose(cli, "ship")
    propose(cli, "drop")
    assert "needs 1 more vote" in cli.ok("approve", "ship", "--as", "ana").out
    cli.ok("approve", "ship", "--as", "ana")
    cli("vote", "ship", "no", "--as", "ana").complains(3, "already_voted")
    cli("vote", "ship", "maybe", "--as", "bo").complains(3, "offers yes, no")
    cli("approve", "ship").complains(3, "not_eligible", "--as may be ana, bo, cy")
    cli("vote", "shp", "yes").complains(2, "did you mean 'ship'")
    assert cli.ok("vote", "ship", "yes", "--as", "bo", "--json").json["state"] == "committed"
    assert cli.ok("wait", "ship").out == "yes\n"
    for voter in ("ana", "bo"):
        cli.ok("vote", "drop", "no", "--as", voter)
    assert vars(cli("wait", "drop")) == {"code": 1, "out": "no\n", "err": ""}


def test_approve_does_not_guess(cli):
    propose(cli, "colour", options=["red", "blue"])
    cli("approve", "colour", "--as", "ana").complains(2, "red, blue")
    cli.post("lead", "barrier.open", phase="colour", roster=["a"], expires_at=in_seconds(3600))
    cli("approve", "colour").complains(2, "--kind")
    cli("approve", "colour", "--kind", "barrier").complains(3, "before its deadline")


def test_checkin_can_wait_for_the_barrier_to_open_and_release(cli):
    early = cli.start("checkin", "built", '{"sha": "abc"}', "--as", "linux", "--wait")
    cli.until(lambda state: state["members"])
    cli("checkin", "built", "--as", "mac").complains(3, "unknown_barrier", "--wait")
    cli("checkin", "built", "--wait-seconds", 0).complains(1, "has not been opened")
    roster = ["linux", "mac"]
    cli.post("lead", "barrier.open", phase="built", roster=roster, expires_at=in_seconds(3600))
    cli.until(lambda state: state["barriers"]["built"]["arrived"] == {"linux": {"sha": "abc"}})
    assert early.poll() is None
    cli("checkin", "built").complains(3, "--as may be linux, mac")
    assert cli.ok("checkin", "built", "--as", "mac").out == "barrier built was released\n"
    assert vars(finish(early)) == {"code": 0, "out": "", "err": ""}
