"""The plain agent as a gateway's client: its lines become frames of the `/stream` WebSocket."""

import asyncio
import json
import os
import signal
from contextlib import suppress

from plain_agent import Agent
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus


async def main():
    lines, outbox = asyncio.StreamReader(), asyncio.Queue()
    place = "after=msg_0"

    def tell(op, **fields):
        lines.feed_data(json.dumps({"op": op, **fields}).encode() + b"\n")

    def write(text):
        line = json.loads(text)
        if line["op"] == "post":
            outbox.put_nowait(json.dumps(line["message"]))
        elif line["op"] != "follow":
            os.write(1, text)

    async def send(socket):
        with suppress(ConnectionClosed):
            while True:
                text = await outbox.get()
                try:
                    await socket.send(text)
                finally:
                    outbox.task_done()

    async def receive(socket):
        nonlocal place
        async for text in socket:
            frame = json.loads(text)
            if frame.get("goodbye", {}).get("code") == "history_changed":
                os._exit(1)
            if frame.get("answer", {}).get("code") == "outcome_unknown":
                tell("disconnected")  # so it sends again what it has not read back
            if "messages" in frame:
                place = f"after={frame['next']}&fingerprint={frame['fingerprint']}"
                for entry in frame["messages"]:
                    tell("entry", verdict=entry.pop("verdict"), entry=entry)

    async def stay_connected():
        url = f"{os.environ['ROOMLOG_URL']}/v1/rooms/{os.environ['ROOMLOG_ROOM']}/stream"
        headers = {"Authorization": f"Bearer {os.environ['ROOMLOG_TOKEN']}"}
        while True:
            try:
                socket = await connect(f"{url}?{place}", additional_headers=headers, proxy=None)
            except InvalidStatus:
                os._exit(1)
            except (OSError, InvalidMessage):
                await asyncio.sleep(0.05)
                continue
            sending = asyncio.create_task(send(socket))
            with suppress(ConnectionClosed):
                await receive(socket)
            sending.cancel()
            tell("disconnected")

    def stop():
        """Not before it knows what it has been granted."""
        if agent.pending:
            loop.call_later(0.02, stop)
        else:
            tell("stop")

    agent, loop = Agent(os.environ["ROOMLOG_AGENT"], write), asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop)
    connection = asyncio.create_task(stay_connected())
    await agent.act(os.environ["ROOMLOG_ROLE"], lines)
    await outbox.join()
    os._exit(bool(connection.done()))  # without waiting for the answers to its last posts


if __name__ == "__main__":
    asyncio.run(main())
