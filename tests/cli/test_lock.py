import os
import signal
import sys

import pytest

from support.processes import freeze, thaw
from support.shell import ROOMLOG, alive, await_death, finish, state_of
from support.waiting import eventually_sync

# Prints the pids of itself, a child, a child that ignores SIGTERM, an orphan and a daemon.
FAMILY = """
    sleep 600 & child=$!
    sh -c 'trap "" TERM; exec sleep 600' & stubborn=$!
    orphan=$(sleep 600 > /dev/null & echo $!)
    daemon=$(setsid sleep 600 > /dev/null & echo $!)
    echo $$ $child $stubborn $orphan $daemon
    wait
"""


def start_family(cli, *options):
    lock = cli.start("lock", "db", *options, "--", "sh", "-c", FAMILY)
    pids = [int(pid) for pid in lock.stdout.readline().split()]
    assert len(pids) == 5
    return lock, pids


def hold(cli, *words):
    """Holds the lease until its input is closed."""
    lock = cli.start("lock", *words, "--", "sh", "-c", "echo $ROOMLOG_FENCE_TOKEN; cat")
    return lock, int(lock.stdout.readline())


def test_the_command_gets_its_words_input_and_token_and_gives_its_exit_code(cli, each_log):
    script = 'cat; echo "$ROOMLOG_FENCE_TOKEN" "$@"; echo oops >&2; exit 7'
    ran = cli.run("lock", "a", "b", "--", "sh", "-c", script, "sh", "--", "--as", "*", stdin="in\n")
    grant = next(entry for entry in cli.log() if entry["type"] == "lease.acquire")
    assert vars(ran) == {
        "code": 7,
        "out": f"in\n{grant['verdict']['token']} -- --as *\n",
        "err": "oops\n",
    }
    assert grant["resources"] == ["a", "b"] and cli.state()["leases"] == []


def test_a_held_resource_names_its_holder_and_a_waiter_gets_it_next(cli):
    first, token = hold(cli, "src", "--as", "ana", "--note", "tidying")
    cli.run("lock", "src/x", "--", "touch", "ran").complains(3, "ana", "tidying", "--wait")
    brief = cli.run("lock", "src", "--wait-seconds", 0.2, "--held-exit-code", 75, "--", "true")
    brief.complains(75, "gave up after 0.2 s")
    second = cli.start("lock", "src", "--wait", "--", "printenv", "ROOMLOG_FENCE_TOKEN")
    cli.until(lambda state: state["queue"])
    assert finish(first).code == 0
    ran = finish(second)
    assert (ran.code, ran.err) == (0, "") and int(ran.out) > token and not os.path.exists("ran")


def test_shared_holders_overlap_and_get_no_token_to_write_with(cli, monkeypatch):
    monkeypatch.setenv("ROOMLOG_FENCE_TOKEN", "7")  # as under an exclusive lock on something else
    reader = ("lock", "src", "--shared", "--", "sh", "-c", "echo ${ROOMLOG_FENCE_TOKEN-none}; cat")
    assert cli.start(*reader).stdout.readline() == "none\n"
    assert vars(cli.run(*reader)) == {"code": 0, "out": "none\n", "err": ""}


def test_a_lock_inside_a_lock_passes_the_waiter_that_the_outer_one_blocks(cli):
    outer = cli.start("lock", "a", "--", "sh", "-c", "echo held; cat; roomlog lock b -- echo inner")
    assert outer.stdout.readline() == "held\n"
    waiter = cli.start("lock", "a", "b", "--wait", "--as", "bo", "--", "true")
    cli.until(lambda state: state["queue"])
    assert vars(finish(outer)) == {"code": 0, "out": "inner\n", "err": ""}
    assert finish(waiter).code == 0


def test_holders_never_overlap(cli, tmp_path):
    (tmp_path / "n").write_text("0")
    add = "n=$(cat n); sleep 0.05; echo $((n + 1)) > n"
    locks = [cli.start("lock", "n", "--wait", "--", "sh", "-c", add) for _ in range(5)]
    assert [finish(lock).code for lock in locks] == [0] * 5
    assert (tmp_path / "n").read_text() == "5\n"


def test_the_command_runs_on_for_longer_than_one_lease(cli):
    lock, _ = hold(cli, "db", "--lease-seconds", 3)
    cli.until(lambda state: int(state["last_id"][4:], 16) >= 6)  # four renewals
    assert vars(finish(lock)) == {"code": 0, "out": "", "err": ""}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_signals_are_passed_on(cli, number):
    script = f"trap 'echo caught; exit 9' {number}; echo ready; while :; do sleep 0.05; done"
    lock = cli.start("lock", "db", "--", "sh", "-c", script, preexec_fn=heed_all_signals)
    lock.stdout.readline()
    lock.send_signal(number)
    assert vars(finish(lock)) == {"code": 9, "out": "caught\n", "err": ""}
    assert cli.state()["leases"] == []


def heed_all_signals():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def test_the_command_starts_with_the_signals_and_files_that_it_would_have_had(cli):
    probe = "sh -c 'cat <&5; grep -E \"^Sig(Ign|Blk)\" /proc/self/status; ls /proc/self/fd'"
    script = f"trap '' HUP; echo five > 5.txt; {probe} 5< 5.txt; roomlog lock a -- {probe} 5< 5.txt"
    lines = cli.run("-c", script, program="sh").out.splitlines()
    assert lines[0] == "five" and lines[: len(lines) // 2] == lines[len(lines) // 2 :]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_command_gives_the_shells_code(cli, number):
    assert cli.run("lock", "db", "--", "sh", "-c", f"kill -{number} $$").code == 128 + number


def test_what_cannot_run_gives_the_shells_codes(cli, tmp_path):
    script = tmp_path / "script"
    script.write_text("echo plain $1")
    cli("lock", "db", "--", "no-such-program").complains(127, "no-such-program")
    cli("lock", "db", "--", script).complains(126, "Permission denied")
    assert list(tmp_path.iterdir()) == [script]
    script.chmod(0o755)
    assert cli.run("lock", "db", "--", script, "sh").out == "plain sh\n"
    script.write_text("#!/no/such/shell\n")
    cli.run("lock", "db", "--", script).complains(127, "cannot run")
    assert cli.state()["leases"] == []


def test_a_signal_while_waiting_gives_up_the_place(cli):
    cli.post("ana", "lease.acquire", resources=["db"], lease_seconds=600)
    lock = cli.start("lock", "db", "--wait", "--", "echo", "ran")
    cli.until(lambda state: state["queue"])
    lock.terminate()
    assert vars(finish(lock)) == {"code": 143, "out": "", "err": ""}
    assert cli.state()["queue"] == []


def test_a_revoked_lease_stops_every_descendant(cli, each_log):
    lock, pids = start_family(cli, "--lease-seconds", 8)
    cli.ok("revoke", "db", "--reason", "my turn")
    finish(lock).complains(1, "revoked by operator", "my turn", "sh was stopped")
    assert not any(map(alive, pids))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_roomlog(cli, kill):
    lock, pids = start_family(cli, "--lease-seconds", 8)
    kill(lock.pid, signal.SIGKILL)
    await_death(*pids)


def test_a_killed_command_takes_its_daemons_with_it(cli):
    lock, pids = start_family(cli, "--lease-seconds", 8)
    os.kill(pids[0], signal.SIGKILL)
    await_death(*pids)
    assert finish(lock).code != 0


def test_the_command_does_not_outlive_a_killed_guard(cli):
    lock = cli.start("lock", "db", "--", "sh", "-c", "echo $$ $PPID; exec sleep 600")
    command, guard = map(int, lock.stdout.readline().split())
    os.kill(guard, signal.SIGKILL)
    finish(lock).complains(1, "was killed")
    await_death(command)


def test_the_command_is_stopped_even_while_roomlog_is_frozen(cli, sqlite_url):
    lock, pids = start_family(cli, "--lease-seconds", 3)
    freeze(lock.pid, sqlite_url)
    await_death(*pids)
    thaw(lock.pid)
    finish(lock).complains(1, "lost the lease on db", "sh was stopped")


def test_the_command_is_stopped_when_renewals_hang(cli, nats_server):
    lock, pids = start_family(cli, "--lease-seconds", 3, "--url", nats_server.url)
    nats_server.freeze()
    finish(lock).complains(1, "lost the lease on db", "sh was stopped")
    nats_server.thaw()
    assert not any(map(alive, pids))


def test_what_the_command_leaves_behind_is_stopped_unless_it_is_a_daemon(cli):
    script = "sleep 600 & echo $!; setsid sleep 600 > /dev/null 2>&1 & echo $!; read go"
    lock = cli.start("lock", "db", "--", "sh", "-c", script)
    stray, daemon = int(lock.stdout.readline()), int(lock.stdout.readline())
    cli.callback(os.kill, daemon, signal.SIGKILL)
    cli.until(lambda _: os.getsid(daemon) == daemon)
    finish(lock, "\n").complains(0, "stopped 1 process")
    assert (alive(stray), alive(daemon)) == (False, True)


def test_on_a_terminal_the_command_reads_it_and_gets_ctrl_c_once(cli):
    program = """if True:
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        print("got", open("/dev/tty").readline().strip().upper())
        while True:
            info = signal.sigwaitinfo([signal.SIGINT, signal.SIGTERM])
            print("signal", info.si_signo, "typed" if info.si_pid == 0 else "sent")
            if info.si_signo == signal.SIGTERM:
                break
    """
    terminal = cli.terminal("lock", "db", "--", sys.executable, "-Sc", program)
    terminal.type("hello\n")
    terminal.shows("got HELLO")
    terminal.type("\x03")
    terminal.shows("signal 2 typed")
    terminal.process.terminate()
    assert terminal.exit_code() == 0
    assert terminal.shown.count("signal 2") == 1 and "signal 15 sent" in terminal.shown


@pytest.mark.parametrize(
    "late", ["sleep(0.5) or take(self)", "(take(self), sleep(0.5))[0]"], ids=["pending", "taken"]
)
def test_it_dies_of_a_ctrl_c_that_it_hears_only_after_the_command_has_ended(cli, late):
    program = f"""if True:
        import sys
        from time import sleep
        from roomlog.cli.child.signals import Signals
        from roomlog.cli.main import main
        take, Signals._next = Signals._next, lambda self: {late}
        sys.exit(main(["lock", "db", "--", "tr", "a-z", "A-Z"]))
    """
    terminal = cli.terminal("-c", program, program=sys.executable)
    terminal.type("ready\n")
    terminal.shows("READY")
    terminal.type("\x03")
    assert terminal.exit_code() == -signal.SIGINT


def test_job_control_works_and_ctrl_c_ends_a_loop(cli, tmp_path):
    terminal = cli.terminal("--norc", "--noprofile", program="bash")
    terminal.shows("ready> ")
    terminal.type(f"{ROOMLOG} lock db -- sh -c 'echo $$ > pid; exec tr a-z A-Z'\n")
    cli.until(lambda state: state["leases"])
    terminal.type("one\n")
    terminal.shows("ONE")
    terminal.type("\x1a")
    terminal.shows("Stopped")
    # The shell speaks only of roomlog. Until `tr` has stopped too, it can read what is typed.
    eventually_sync(lambda: state_of(int((tmp_path / "pid").read_text())) == "T")
    terminal.type("fg\n")
    terminal.shows("A-Z")
    terminal.type("two\n")
    terminal.shows("TWO")
    terminal.type("\x04")
    terminal.shows("ready> ")
    terminal.type("bash -c 'for n in 1 2; do roomlog lock db -- sed s/x/round$n/; done'\n")
    cli.until(lambda state: state["leases"])
    terminal.type("x\n")
    terminal.shows("round1")
    terminal.type("\x03")
    terminal.shows("ready> ")
    assert [entry["type"] for entry in cli.log()].count("lease.acquire") == 2
    assert cli.state()["leases"] == []


def test_a_wait_shows_progress_on_a_terminal_and_wipes_it(cli):
    token = cli.post("ana", "lease.acquire", resources=["db"], lease_seconds=600)["token"]
    terminal = cli.terminal("lock", "db", "--wait", "--", "echo", "mine")
    terminal.shows("waiting: db is held by ana")
    cli.post("ana", "lease.release", token=token)
    assert terminal.exit_code() == 0
    assert terminal.shown.endswith("\r\x1b[Kmine\r\n")
