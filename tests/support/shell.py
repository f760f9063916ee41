"""Runs `roomlog` as a user would: in this process where that will do, else for real."""

import io
import json
import os
import pty
import select
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from roomlog.bus.devtools.children import Child
from roomlog.cli.main import main
from roomlog.protocol.times import format_time
from support.waiting import eventually_sync

BIN = Path(sys.executable).parent
ROOMLOG = str(BIN / "roomlog")
TIMEOUT = 90


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def json_lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def complains(self, code, *words):
        """One line on standard error, with these words in it."""
        assert self.code == code, self
        assert self.err.startswith("roomlog: ") and self.err.count("\n") == 1, self
        assert all(word in self.err for word in words), self


class Shell(ExitStack):
    def __init__(self, capsys, monkeypatch):
        super().__init__()
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def __call__(self, *words, stdin=b""):
        self._capsys.readouterr()
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Ran(code, *self._capsys.readouterr())

    def ok(self, *words, **options):
        ran = self(*words, **options)
        assert ran.code == 0, ran
        return ran

    def post(self, agent, type, **fields):
        return self.ok("post", json.dumps({"type": type, **fields}), "--as", agent).json

    def state(self):
        return self.ok("status", "--json").json

    def task(self, name):
        return self.state()["tasks"][name]

    def until(self, found):
        """The first true value that `found` gives for the room's state."""

        def look():
            ran = self("status", "--json")
            return ran.code == 0 and found(ran.json)

        return eventually_sync(look, TIMEOUT, 0.1)

    def log(self):
        return self.ok("tail", "--after", "msg_0", "--json").json_lines

    def start(self, *words, program=ROOMLOG, **options):
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, **options}
        return self.enter_context(Child([program, *words], **options))

    def run(self, *words, stdin="", **options):
        return finish(self.start(*words, **options), stdin)

    def terminal(self, *words, program=ROOMLOG):
        terminal = Terminal(self, [program, *map(str, words)])
        self.callback(os.close, terminal.fd)
        return terminal


class Terminal:
    """A program that leads a session on a new terminal."""

    _LOGIN = "import os, sys; os.login_tty(os.dup(0)); os.execvp(sys.argv[1], sys.argv[1:])"

    def __init__(self, shell, words):
        self.fd, theirs = pty.openpty()
        options = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "start_new_session": False}
        env = os.environ | {"TERM": "xterm", "PS1": "ready> ", "HISTFILE": os.devnull}
        self.process = shell.start(
            "-Sc", self._LOGIN, *words, program=sys.executable, env=env, **options
        )
        os.close(theirs)
        self.shown = ""
        self._seen = 0

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def shows(self, text):
        """Wait for `text` to appear after whatever was last waited for."""

        def there():
            self._read()
            return text in self.shown[self._seen :]

        try:
            eventually_sync(there, TIMEOUT)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in {self.shown!r}") from None
        self._seen = self.shown.index(text, self._seen) + len(text)

    def exit_code(self):
        eventually_sync(lambda: self._read() or self.process.poll() is not None, TIMEOUT)
        self._read()
        return self.process.returncode

    def _read(self):
        with suppress(OSError):
            while select.select([self.fd], [], [], 0)[0] and (data := os.read(self.fd, 65536)):
                self.shown += data.decode(errors="replace")


def finish(process, stdin=None):
    out, err = process.communicate(stdin, timeout=TIMEOUT)
    return Ran(process.returncode, out, err)


def state_of(pid):
    listing = subprocess.run(["ps", "-o", "state=", "-p", str(pid)], capture_output=True, text=True)
    return listing.stdout.strip()[:1]


def alive(pid):
    return state_of(pid) not in ("", "Z")


def await_death(*pids):
    eventually_sync(lambda: not any(map(alive, pids)), TIMEOUT, 0.05)


def in_seconds(seconds):
    return format_time(int((time.time() + seconds) * 1_000_000))
