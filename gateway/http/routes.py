"""The HTTP routes under /v1."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from roomlog.bus.errors import HistoryChanged
from roomlog.bus.values import fetch, with_values
from roomlog.gateway.http.problems import Problem, history_changed
from roomlog.gateway.http.query import Query, bearer_token, message_position
from roomlog.gateway.http.resources import KINDS, LEASE, TASK, Kind
from roomlog.gateway.http.responses import json_pieces_response, json_response, json_text_response
from roomlog.gateway.http.whole_state import TABLES, WholeState
from roomlog.gateway.limits.clients import Client
from roomlog.gateway.posting import Post, Poster, check_may_write, check_size
from roomlog.gateway.rooms.cursor import Cursor
from roomlog.gateway.rooms.filters import EVERYTHING, Filter
from roomlog.gateway.rooms.hosted_room import HostedRoom
from roomlog.gateway.service import Service
from roomlog.gateway.ws.value_transfer import ref_of
from roomlog.protocol import views
from roomlog.protocol.entry import message_id
from roomlog.protocol.listing import list_tasks
from roomlog.protocol.messages import MAX_MESSAGE_BYTES
from roomlog.protocol.names import normalise_resource

BODY_SECONDS = 30.0
_UPDATES = frozenset({"task.update"})
_UPDATES_AND_ENDINGS = _UPDATES | {f"task.{state}" for state in TASK.settled}

_Turn = Callable[[], Awaitable[object]]
Handler = Callable[[Service, Client, Request], Awaitable[Response]]


class _Label(PathConvertor):
    regex = "(?s:.+)"  # an id may hold any character, even a line break


register_url_convertor("roomlog_label", _Label())


def routes(service: Service) -> list[Route]:
    def route(path: str, **handlers: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            async with service.client(request, bearer_token(request)) as client:
                handler = handlers["GET" if request.method == "HEAD" else request.method]
                return await handler(service, client, request)

        return Route(f"/v1/rooms{path}", endpoint, methods=list(handlers))

    return [
        route("/{room}/messages", GET=_get_messages, POST=_post_message),
        route("", GET=_get_rooms),
        route("/{room}/state", GET=_get_state),
        route("/{room}/tasks", GET=_get_tasks),
        route("/{room}/updates/{key:roomlog_label}", GET=_get_updates),
        route("/{room}/limits", GET=_get_limits),
        route("/{room}/limits/{key:roomlog_label}", GET=_get_limits),
        route("/{room}/leases", GET=_get_leases),
        route("/{room}/values/{sha256}/{size}", GET=_get_value),
        route("/{room}/records/{key:roomlog_label}", GET=_get_record),
        *(
            route(f"/{{room}}/{k.name}s/{{key:roomlog_label}}", GET=partial(_get_subject, k))
            for k in KINDS
        ),
    ]


async def _post_message(service: Service, client: Client, request: Request) -> Response:
    async with AsyncExitStack() as turn:
        return await _post(
            service, client, request, partial(turn.enter_async_context, service.large_posts)
        )


async def _post(service: Service, client: Client, request: Request, wait_turn: _Turn) -> Response:
    full = Query(request, "values").wants_values()
    check_may_write(client.credential)
    limit = service.settings.max_post_bytes
    async with client.interruptible():
        post = await Post.read(
            client.credential, await _read_body(request, limit, wait_turn), limit
        )
    name = request.path_params["room"]
    try:
        async with service.rooms.use(name, create=True, catch_up=False) as room:
            verdict = await Poster(client, room).post(post, full=full)
    except HistoryChanged:  # nothing was stored, and catching up opens the room afresh
        async with service.rooms.use(name, create=True) as room:
            verdict = await Poster(client, room).post(post, full=full)
    return json_response(verdict, 200 if verdict.duplicate else 201 if verdict.ok else 409)


async def _read_body(request: Request, limit: int, wait_turn: _Turn) -> bytes:
    """It reads past the size of an ordinary message only after `wait_turn`."""
    body = bytearray()
    try:
        check_size(int(request.headers.get("content-length", 0)), limit)
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body), limit)
                if len(body) - len(chunk) <= MAX_MESSAGE_BYTES < len(body):
                    await wait_turn()
    except (TimeoutError, ClientDisconnect):
        raise Problem("too_slow", f"the body did not arrive in {BODY_SECONDS:g} s") from None
    return bytes(body)


@asynccontextmanager
async def reading(
    service: Service, client: Client, request: Request, wait: float = 0
) -> AsyncIterator[tuple[HostedRoom, Callable[[], float]]]:
    """The room, caught up, and how much of `wait` is left. A client that hangs up ends it."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + wait

    async def notice_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        client.end(Problem("hung_up", "the client has gone"))

    noticing = asyncio.create_task(notice_hang_up())
    try:
        name = request.path_params["room"]
        async with client.interruptible(), service.rooms.use(name, wait=wait) as room:
            await room.settle()
            yield room, lambda: max(0, deadline - loop.time())
    finally:
        noticing.cancel()


async def _get_messages(service: Service, client: Client, request: Request) -> Response:
    query = Query(request, "after", "limit", "wait", "type", "to", "fingerprint", "values")
    after, limit, entry_filter = query.position("after") or 0, query.limit(), query.entry_filter()
    fingerprint = query.text("fingerprint")
    try:
        async with reading(service, client, request, query.wait()) as (room, time_left):
            if fingerprint:
                await room.check_history(after, fingerprint)
            if query.text("after") is None:
                after = await room.start_position()
            cursor = await Cursor.open(room, after, entry_filter, full=query.wants_values())
            lines = await cursor.take_page(limit)
            while not lines and not cursor.behind and time_left():
                await cursor.wait(client.credential.agent, time_left())
                lines = await cursor.take_page(limit)
            return json_text_response(cursor.page(lines))
    except Problem as problem:
        if problem.code != "no_such_room":
            raise
        if fingerprint and after:
            raise history_changed(request.path_params["room"], after) from None
    # Nobody has to create a room before reading it.
    return json_response(
        {"messages": [], "next": message_id(after), "fingerprint": None, "more": False}
    )


async def _get_rooms(service: Service, client: Client, request: Request) -> Response:
    Query(request)
    credential = client.credential
    names = [name for name in await service.room_names() if credential.covers(name)]
    who = {"agent": credential.agent, "role": credential.role, "scope": credential.rooms}
    return json_response({**who, "rooms": names})


async def _get_state(service: Service, client: Client, request: Request) -> Response:
    query = Query(request, "at", "after", "wait", "values", "omit")
    at, after = query.position("at"), query.position("after")
    omitted = query.states("omit", TABLES)
    if at is not None and after is not None:
        raise Problem("bad_request", "give `at` for a past state or `after` to wait, not both")
    async with reading(service, client, request, query.wait()) as (room, time_left):
        if at is None:
            after = room.position if after is None else after
            while room.position <= after and time_left():
                await room.feed.wait(EVERYTHING, client.credential.agent, time_left())
        elif at > room.position:
            raise Problem("not_found", f"the room's last message is {message_id(room.position)}")
        whole, reader = WholeState(omitted), room.reader
        async with reader.paused:
            if live := at in (None, room.position):
                await whole.read(reader.state, reader.now() if at is None else None)
        if at is not None and not live:
            async with room.replay_cache.state_at(at) as state:
                await whole.read(state)
        if query.wants_values():
            await whole.fill(partial(with_values, room.log, raw=True, lenient=True))
        return json_pieces_response(whole.pieces())


async def _view_response(room: HostedRoom, query: Query, view: object) -> Response:
    if query.wants_values():
        view = await with_values(room.log, view, raw=True)
    return json_response(view)


async def _get_subject(kind: Kind, service: Service, client: Client, request: Request) -> Response:
    query, key = Query(request, "wait", "until", "values"), request.path_params["key"]
    until = query.states("until", kind.states) or kind.settled
    if kind is LEASE:
        message_position("request", key)
    async with reading(service, client, request, query.wait()) as (room, time_left):
        view = await room.watches.wait(kind, key, until, time_left())
        if view is None:
            raise _no_such(kind, key)
        return await _view_response(room, query, view)


def _no_such(kind: Kind, key: str) -> Problem:
    why = "it has ended, or was refused" if kind is LEASE else "it is unknown, or forgotten"
    return Problem("not_found", f"there is no {kind.name} {key[:256]!r}: {why}")


async def _get_tasks(service: Service, client: Client, request: Request) -> Response:
    query = Query(request, "parent", "state", "name", "search", "newest_first", "cursor", "limit")
    query.position("cursor")
    listing = partial(
        list_tasks,
        parent=query.text("parent"),
        state=query.states("state", TASK.states),
        name=query.text("name"),
        search=query.text("search"),
        newest_first=query.flag("newest_first"),
        cursor=query.text("cursor"),
        limit=query.limit(),
    )
    async with reading(service, client, request) as (room, _):
        return json_response(listing(room.reader.state, room.reader.now()))


async def _get_updates(service: Service, client: Client, request: Request) -> Response:
    query, key = Query(request, "after", "limit", "wait", "fingerprint"), request.path_params["key"]
    after, limit = query.position("after") or 0, query.limit()
    fingerprint = query.text("fingerprint")
    async with reading(service, client, request, query.wait()) as (room, time_left):
        if fingerprint:
            await room.check_history(after, fingerprint)
        await room.watches.wait(TASK, key, set(TASK.states), time_left())
        if (task := room.reader.state.tasks.get(key)) is None:
            raise _no_such(TASK, key)
        # What came before its announcement belongs to a forgotten task with the same id.
        # If it has sent no update, the past need not be read, and a compaction took none.
        start = task.position if task.update_size else room.position
        cursor = await Cursor.open(room, max(after, start), Filter(_UPDATES, task_id=key))
        lines = await cursor.take_page(limit)
        while True:
            task = room.reader.state.tasks.get(key, task)  # a skip replaces the state
            if lines or cursor.behind or task.state in TASK.settled or not time_left():
                return json_text_response(cursor.page(lines, state=task.state))
            wider = Filter(_UPDATES_AND_ENDINGS, task_id=key)
            await cursor.wait(client.credential.agent, time_left(), wider)
            lines = await cursor.take_page(limit)


async def _get_limits(service: Service, client: Client, request: Request) -> Response:
    Query(request)
    async with reading(service, client, request) as (room, _):
        limits = views.limit_views(room.reader.state, room.reader.now())
    if (key := request.path_params.get("key")) is None:
        return json_response({"limits": list(limits.values())})
    if key not in limits:
        raise Problem("not_found", f"there is no limit {key[:256]!r}: a lease.limit sets one")
    return json_response(limits[key])


async def _get_leases(service: Service, client: Client, request: Request) -> Response:
    try:
        paths = (normalise_resource(Query(request, "resource").text("resource") or ""),)
    except ValueError as error:
        raise Problem("bad_request", str(error)[:400]) from None
    async with reading(service, client, request) as (room, _):
        state, now = room.reader.state, room.reader.now()
        return json_response(
            {
                name: [
                    views.lease_view(state, state.leases[request], now)
                    for request in sorted(set(index.conflicts(paths, "exclusive")))
                ]
                for name, index in (("leases", state.held), ("queue", state.queue))
            }
        )


async def _get_record(service: Service, client: Client, request: Request) -> Response:
    query = Query(request, "values")
    async with reading(service, client, request) as (room, _):
        view = views.record_view(room.reader.state, request.path_params["key"])
        return await _view_response(room, query, view)


async def _get_value(service: Service, client: Client, request: Request) -> Response:
    Query(request)
    size = request.path_params["size"]
    ref = ref_of(
        request.path_params["sha256"], int(size) if re.fullmatch("[0-9]{1,15}", size) else 0
    )
    async with reading(service, client, request) as (room, _):
        return json_text_response(await fetch(room.log, ref))
