"""Unpack Debian packages into .cache/, without root and without installing a service.

    python3 tools/unpack_debian.py nats-server
    python3 tools/unpack_debian.py redis-server --packages redis-server redis-tools

Prints the program's path. A program that is already installed is used as it is.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache"
BIN = CACHE / "bin"


def find(program: str) -> str | None:
    folders = [os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin", str(BIN)]
    return shutil.which(program, path=os.pathsep.join(folders))


def unpack(program: str, packages: list[str]) -> str:
    """Fetch `packages` and whatever they need that the system lacks; return `program`'s path."""
    if not shutil.which("apt-get"):
        raise SystemExit(f"{program} is not on PATH: install it with your package manager")
    root = CACHE / "debian" / program
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "archives/partial"):
            Path(scratch, folder).mkdir(parents=True)
        apt = ["apt-get", "-qq", "-y", "-o", "Debug::NoLocking=1"]
        apt += ["-o", f"Dir::State::lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
        apt += ["-o", "APT::Sandbox::User=root"]
        _run([*apt, "update"])
        _run([*apt, "install", "--download-only", "--no-install-recommends", *packages])
        for archive in sorted(Path(scratch, "archives").glob("*.deb")):
            _run(["dpkg", "-x", str(archive), str(root)])
    return _write_launcher(program, root)


def _write_launcher(program: str, root: Path) -> str:
    found = sorted(root.glob(f"**/*bin/{program}"))
    if not found:
        raise SystemExit(f"the packages hold no program called {program}: name them in --packages")
    libraries = os.pathsep.join(str(folder) for folder in root.glob("**/lib/*-linux-*"))
    setting = f"export LD_LIBRARY_PATH={shlex.quote(libraries)}\n" if libraries else ""
    BIN.mkdir(exist_ok=True)
    launcher = BIN / program
    launcher.write_text(f'#!/bin/sh\n{setting}exec {shlex.quote(str(found[0]))} "$@"\n')
    launcher.chmod(0o755)
    return str(launcher)


def _run(command: list[str]) -> None:
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise SystemExit(f"this failed: {shlex.join(command)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Find a program, or unpack it from Debian.")
    parser.add_argument("program")
    parser.add_argument("--packages", nargs="+", help="default: the program's own name")
    args = parser.parse_args()
    print(find(args.program) or unpack(args.program, args.packages or [args.program]))


if __name__ == "__main__":
    main()
