"""Each example, run as its page says."""


def test_one_email_per_ticket(run, tmp_path):
    for _ in range(2):
        assert run("one_email_per_ticket") == ["10 tickets, 10 emails in example-output/outbox"]
    assert len(list(tmp_path.glob("example-output/outbox/*"))) == 10


def test_fenced_writes(run):
    file, row, *kept = run("fenced_writes")
    assert "report.txt has a later holder" in file
    assert "row 1 of reports has a later holder" in row
    assert kept == ["row: bob", "file: bob"]


def test_guarded_tools(run, tmp_path):
    denied, allowed = run("guarded_tools")
    assert "Denied: a is held by editor" in denied
    assert allowed == '{"write_note":"wrote a"}'
    assert (tmp_path / "example-output/notes/a").read_text() == "a"


def test_a_blocking_handler_keeps_its_lease_for_three_lengths(run, observer):
    assert run("blocking_worker") == ["STILL MINE (attempt 1)"]
    (task,) = observer.status()["tasks"].values()
    assert [attempt["outcome"] for attempt in task["history"]] == ["completed"]


def test_two_supervisors_plan_once_and_take_turns(run):
    planning, *reports = run("supervisor")
    assert planning == "planning"
    assert [line.partition(": ")[2] for line in reports] == ["50 sections; publish: yes"] * 2
    assert reports[0] != reports[1]
