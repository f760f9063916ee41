"""A real PostgreSQL server for tests. It listens only on a socket in a folder of its own."""

import glob
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

from support.waiting import eventually_sync


def find_programs():
    """The folder with `initdb` in it: on PATH, or where Debian's newest package puts it."""
    debian = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    newest = max(debian, key=lambda path: float(Path(path).parts[-3]), default=None)
    initdb = shutil.which("initdb") or newest
    assert initdb, "PostgreSQL is not installed: run `sh tools/install_heavy.sh`"
    return Path(initdb).resolve().parent


class PostgresServer:
    def __enter__(self):
        programs = find_programs()
        with ExitStack() as stack:
            # Not under pytest's folder, which only its owner may enter and whose paths are long.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pg-")))
            options = {"cwd": self.folder, "stderr": subprocess.STDOUT}
            if os.geteuid() == 0:  # PostgreSQL refuses to run as root
                user = pwd.getpwnam("nobody")
                os.chown(self.folder, user.pw_uid, user.pw_gid)
                options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            options["stdout"] = stack.enter_context(open(self.folder / "log", "w"))
            initdb = [programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "--no-sync"]
            made = subprocess.run([*initdb, "--no-locale", "-E", "UTF8"], **options)
            assert made.returncode == 0, self._log()
            serve = [programs / "postgres", "-D", "data", "-F", "-h", "", "-p", "5432"]
            self.process = stack.enter_context(
                subprocess.Popen([*serve, "-k", self.folder], **options)
            )
            stack.callback(self.process.send_signal, signal.SIGQUIT)
            self.dsn = f"host={self.folder} port=5432 user=test dbname=postgres"
            eventually_sync(self._ready, timeout=90, interval=0.05)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def _log(self):
        return (self.folder / "log").read_text()

    def _ready(self):
        assert self.process.poll() is None, self._log()
        return "ready to accept connections" in self._log()

    def new_schema(self):
        """A connection string whose tables go into a new schema."""
        import psycopg

        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.dsn) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{self.dsn} options=-csearch_path={name}"
