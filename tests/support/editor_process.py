"""Stands in for an editor: the parent of one MCP server and of every hook, started by `sh -c`.

Arguments: a folder with the pipes `requests` and `replies`, then the server's command, if any.
The server inherits standard input and output, so the client talks to it directly.
"""

import json
import os
import subprocess
import sys
import threading

folder, *command = sys.argv[1:]
if command:
    server = subprocess.Popen(command)
    threading.Thread(target=lambda: os._exit(server.wait()), daemon=True).start()
with open(f"{folder}/requests") as requests, open(f"{folder}/replies", "w", 1) as replies:
    print(json.dumps([os.getpid(), server.pid if command else None]), file=replies)
    for line in requests:
        script, given, cwd = json.loads(line)
        done = subprocess.run(
            script, shell=True, input=given, cwd=cwd, capture_output=True, text=True
        )
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=replies)
if command:
    server.wait()
