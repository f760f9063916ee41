"""The guide's commands, typed into one shell, against a real gateway."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.gateway import gateway_process

PAGE = (Path(__file__).parents[2] / "docs/how-to/write-an-agent.md").read_text()


@pytest.mark.heavy
def test_each_command_prints_what_the_guide_shows(tmp_path):
    script = "".join(re.findall(r"^```sh\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    shown = re.findall(r"^# (.+)", script, re.MULTILINE)
    # A task that is announced in this way must wait for a worker, however long that takes.
    script += "get 'messages?after=msg_1&type=task.announce' | jq -c '[.messages[].expires_at]'"
    shown.append("[null,null]")
    log_url = f"sqlite://{tmp_path}/rooms.db"
    with gateway_process(log_url) as gateway:
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "ROOMLOG_URL": log_url,
            "ROOMLOG_GATEWAY": gateway.url,
            "no_proxy": "127.0.0.1",
        }
        command = ["bash", "-euo", "pipefail", "-c", script]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (0, shown), done.stderr
    assert len(shown) > 10
