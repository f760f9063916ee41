"""What can go wrong with the file behind an embedded log."""

import os
import shutil
from contextlib import closing

from roomlog.bus.errors import NoSuchRoom
from roomlog.bus.findings import Finding, size
from roomlog.bus.sqlite_file import FORMAT_VERSION, SqliteFile

MOUNTS = "/proc/self/mounts"
LOW_SPACE = 256 * 2**20
_SHARED = ("nfs", "cifs", "smb", "9p", "fuse.sshfs", "vboxsf", "virtiofs", "ceph", "fuse.gluster")
_VOLATILE = ("tmpfs", "ramfs")


def examine_file(path: str) -> list[Finding]:
    try:
        with closing(SqliteFile(path, create=False)) as file:
            file.write(lambda: None)
            faults = [text for (text,) in file.query("PRAGMA quick_check(1)") if text != "ok"]
            if faults:
                raise file.damaged(" ".join(faults[0].split()))
        detail = f"{path} is sound and writable: format {FORMAT_VERSION}"
        found = Finding("ok", "reachable", f"{detail}, {size(os.path.getsize(path))}")
    except NoSuchRoom:
        found = Finding("ok", "reachable", f"{path} will be made by the first agent to join")
    folder = os.path.dirname(path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        detail = f"{folder} is not a folder that this user may write to"
        return [Finding("problem", "access", detail, "change its permissions, or the URL")]
    return [found, _examine_disk(folder)]


def _examine_disk(folder: str) -> Finding:
    kind, free = _file_system(folder), shutil.disk_usage(folder).free
    if kind.startswith(_SHARED):
        detail = f"{folder} is on {kind}, where SQLite's locks do not hold between machines"
        return Finding("problem", "storage", detail, "use a local disk, or a nats: URL")
    if kind.startswith(_VOLATILE):
        detail = f"{folder} is on {kind}, so a restart of this machine loses its rooms"
        return Finding("warning", "storage", detail, "keep the file on a disk")
    if free < LOW_SPACE:
        detail = f"only {size(free)} is free; on a full disk nothing is granted"
        return Finding("warning", "storage", detail, "free space, or run `roomlog compact`")
    return Finding("ok", "storage", f"{size(free)} is free")


def _file_system(folder: str) -> str:
    """Its type, or nothing where the system does not say."""
    try:
        with open(MOUNTS, errors="replace") as mounts:
            kinds = {row[1].replace("\\040", " "): row[2] for row in map(str.split, mounts)}
    except OSError:
        return ""
    while folder not in kinds and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    return kinds.get(folder, "")
