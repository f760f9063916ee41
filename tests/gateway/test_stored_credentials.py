"""Credentials that an earlier release stored must mean the same. Never edit the fixture to pass."""

from pathlib import Path

from roomlog.bus.connect import open_system_log
from support.gateway import Client

RECORDS = (Path(__file__).parent / "fixtures" / "credentials_v1.jsonl").read_bytes().splitlines()


async def test_format_1(start, sqlite_url, http):
    async with await open_system_log(sqlite_url, "_auth") as log:
        for record in RECORDS:
            await log.append("roomlog", record)
    gateway = await start(sqlite_url)

    async def who(digit):
        client = Client(http, gateway.url, "main", f"rl_{digit * 12}_{digit * 64}")
        return (await http.get(f"{gateway.url}/v1/rooms", headers=client.headers)).json()

    ann, bob, cy, dee = [await who(digit) for digit in "1234"]
    assert (ann["agent"], ann["role"], ann["scope"]) == ("ann", "operator", ["*"])
    assert (bob["agent"], bob["role"], bob["scope"]) == ("bob", "member", ["main", "team-*"])
    assert cy["detail"] == "cy's credential is expired"
    assert dee["detail"] == "dee's credential is revoked"
