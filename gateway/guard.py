"""Turns away requests that a web page elsewhere made a browser send."""

import re
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from roomlog.gateway.answers import problem_response
from roomlog.gateway.problems import Problem
from roomlog.gateway.settings import Settings

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._names = {"localhost", settings.host.lower(), *settings.allow_hosts}
        self._origins = settings.allow_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._answers_to(host):
            detail = "the gateway does not answer to that Host; `serve --allow-host` adds a name"
            app: ASGIApp = problem_response(Problem("bad_host", detail))
        elif origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            detail = (
                "pages from that Origin may not call the gateway; `serve --allow-origin` adds one"
            )
            app = problem_response(Problem("bad_origin", detail))
        else:
            app = self._app
        await app(scope, receive, send)

    def _answers_to(self, host: str) -> bool:
        """DNS rebinding needs a name, so any address will do."""
        if (match := _HOST.fullmatch(host)) is None:
            return False
        name = match[1] or match[2]
        if name.rstrip(".") in self._names:
            return True
        try:
            ip_address(name)
        except ValueError:
            return False
        return True
