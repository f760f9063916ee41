"""A scripted model: each request waits until the scene says what the model does next.

A conversation is named by the last `CONVERSATION:name` that its user wrote. An editor's own
requests, such as for a title, are answered at once.
"""

import json
import re
import threading
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue


@dataclass
class ToolCall:
    """`arguments` is text for a free-form tool. `namespace` is for the Responses API."""

    name: str
    arguments: dict | str
    namespace: str | None = None
    id: str = field(default_factory=lambda: f"toolu_{uuid.uuid4().hex[:12]}")


@dataclass
class Request:
    """`reply` takes one ToolCall, or the text that ends the turn."""

    body: dict
    reply: Queue = field(default_factory=Queue)


class Model(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._requests, self._lock = defaultdict(Queue), threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def requests(self, conversation):
        with self._lock:
            return self._requests[conversation]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(sent) < length:  # the scene has killed the editor
            return None
        body = json.loads(sent)
        if re.search("count_?tokens", self.path, re.IGNORECASE):
            return self._send("application/json", '{"input_tokens": 1, "totalTokens": 1}')
        reply = "ok"
        if conversation := _conversation_of(body):
            self.server.requests(conversation).put(request := Request(body))
            reply = request.reply.get()
        if ":generateContent" in self.path:
            return self._send("application/json", json.dumps(_gemini(reply)))
        if ":streamGenerateContent" in self.path:
            return self._send("text/event-stream", f"data: {json.dumps(_gemini(reply))}\n\n")
        events = _messages(reply, body["model"]) if "/messages" in self.path else _responses(reply)
        lines = [f"event: {k}\ndata: {json.dumps({'type': k, **v})}\n\n" for k, v in events]
        return self._send("text/event-stream", "".join(lines))

    def do_GET(self):
        self.send_error(404)

    def _send(self, content_type, text):
        with suppress(ConnectionError):  # the scene has killed the editor
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _conversation_of(body):
    turns = body.get("messages") or body.get("input") or body.get("contents") or []
    offers_tools = any(each.get("tools") for each in (body, *turns))
    if not offers_tools or "json_schema" in str([body.get("text"), body.get("output_config")]):
        return None
    prompts = [t for t in turns if t.get("role") == "user" or t.get("type") == "agent_message"]
    names = re.findall(r"CONVERSATION:(\w+)", json.dumps(list(map(_without_results, prompts))))
    return names[-1] if names else None


def _without_results(turn):
    """A tool's result may quote a subagent's prompt."""
    parts = turn.get("content") or turn.get("parts") or []
    if isinstance(parts, str):
        return parts
    return [p for p in parts if "tool_use_id" not in p and "functionResponse" not in p]


def _messages(reply, model):
    """Anthropic's Messages API."""
    usage = {"input_tokens": 1, "output_tokens": 1}
    if isinstance(reply, ToolCall):
        block = {"type": "tool_use", "id": reply.id, "name": reply.name, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
        reason = "tool_use"
    else:
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": reply}
        reason = "end_turn"
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
    return [
        ("message_start", {"message": {**message, "model": model, "content": [], "usage": usage}}),
        ("content_block_start", {"index": 0, "content_block": block}),
        ("content_block_delta", {"index": 0, "delta": delta}),
        ("content_block_stop", {"index": 0}),
        ("message_delta", {"delta": {"stop_reason": reason}, "usage": usage}),
        ("message_stop", {}),
    ]


def _responses(reply):
    """OpenAI's Responses API."""
    if not isinstance(reply, ToolCall):
        item = {"type": "message", "role": "assistant", "id": f"msg_{uuid.uuid4().hex}"}
        item["content"] = [{"type": "output_text", "text": reply}]
    else:
        item = {"call_id": reply.id, "name": reply.name}
        if isinstance(reply.arguments, str):
            item |= {"type": "custom_tool_call", "input": reply.arguments}
        else:
            item |= {"type": "function_call", "arguments": json.dumps(reply.arguments)}
        if reply.namespace:
            item["namespace"] = reply.namespace
    response = {"id": f"resp_{uuid.uuid4().hex}"}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        ("response.created", {"response": response}),
        ("response.output_item.done", {"item": item}),
        ("response.completed", {"response": {**response, "usage": usage}}),
    ]


def _gemini(reply):
    part = {"text": reply}
    if isinstance(reply, ToolCall):
        part = {"functionCall": {"id": reply.id, "name": reply.name, "args": reply.arguments}}
    return {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 1, "totalTokenCount": 2},
    }
