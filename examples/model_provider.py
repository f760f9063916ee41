"""Stands in for a model provider, on loopback: 5 calls at once, and 429 beyond its rate."""

import json
import socket
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

AT_ONCE = 5
CALL_SECONDS = 0.1


@dataclass
class Call:
    key: str
    prompt: str
    at: float
    status: int
    in_flight: int  # this one too


class Provider(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port: int = 0, per_second: int = 25) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls: list[Call] = []
        self.per_second, self._lock = per_second, threading.Lock()

    def answer(self, key: str, prompt: str, caller: socket.socket) -> int | None:
        """The status, or None for a caller that was killed before its turn came."""
        with self._lock:
            now = time.time()
            if has_hung_up(caller):
                return None
            ages = [now - call.at for call in self.calls if call.status == 200]
            in_flight = sum(age < CALL_SECONDS for age in ages)
            recent = sum(age < 1 for age in ages)
            status = 200 if in_flight < AT_ONCE and recent < self.per_second else 429
            self.calls.append(Call(key, prompt, now, status, in_flight + 1))
        if status == 200:
            time.sleep(CALL_SECONDS)
        return status


def has_hung_up(caller: socket.socket) -> bool:
    try:
        return not caller.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        return not isinstance(error, BlockingIOError)


class Handler(BaseHTTPRequestHandler):
    server: Provider

    def do_POST(self) -> None:
        body = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(body) < length:
            return  # the caller was killed while it sent this
        prompt = body.decode()
        status = self.server.answer(self.headers["Idempotency-Key"], prompt, self.connection)
        if status is None:
            return
        self.send_response(status)
        self.send_header("Retry-After", "1")
        try:
            self.end_headers()
            self.wfile.write(json.dumps(f"<{prompt}>").encode())
        except ConnectionError:
            pass  # the caller was killed

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    with Provider(8400) as provider:
        print(f"listening on {provider.url}", flush=True)
        provider.serve_forever()
