"""A request's way in: the access checks, the routes of `Web`, and what an error turns into."""

import attrs
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match
from starlette.types import Message, Receive, Scope, Send

from snaffle.kernel import Context, NotReady, SnaffleError, Unloaded, ungroup
from snaffle.plugins.web.access import HEADERS, Access
from snaffle.plugins.web.messages import json
from snaffle.plugins.web.router import OwnedRoute, Router
from snaffle.plugins.web.site import Site
from snaffle.services.store import Damaged, NoSession, SessionBusy
from snaffle.support.tracebacks import describe

MAX_BODY = 8 * 2**20

_STATUSES = ((NoSession, 404), (SessionBusy, 409), (NotReady, 503), (Unloaded, 503), (SnaffleError, 400))


@attrs.frozen
class App:
    """The ASGI application."""

    ctx: Context
    access: Access
    web: Router
    site: Site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        started, received = False, 0

        async def guarded_send(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, headers = True, MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        request = Request(scope)
        try:
            if signed_in := self.access.check(request):
                return await signed_in(scope, receive, guarded_send)
            _check_size(int(request.headers.get("content-length", 0)))
            found = self._match(scope)
            with found.owner.call(f"request for {found.route.path}"):
                await found.route.handle(scope, limited_receive, guarded_send)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = self._explain(request, ungroup(error))
            if not started:
                await response(scope, receive, guarded_send)

    def _match(self, scope: Scope) -> OwnedRoute:
        known = False
        for entry in self.web.routes.values():
            match, parameters = entry.route.matches(scope)
            if match is Match.FULL:
                scope.update(parameters)
                return entry
            known = known or match is Match.PARTIAL
        if known:
            raise HTTPException(405, f"This address takes no {scope['method']}.")
        raise HTTPException(404, "There is nothing at this address.")

    def _explain(self, request: Request, error: BaseException) -> Response:
        if isinstance(error, HTTPException):
            status, message = error.status_code, self.site.mask(error.detail)
        else:
            status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
            message = self.site.mask(describe(error))
        if status == 500:
            self.ctx.report(error, f"request for {request.scope['path']}")
        if "text/html" not in request.headers.get("accept", ""):
            return json({"error": message}, status)
        if status in (401, 403):
            return self.site.html("locked.html", status, message=message)
        damaged = request.path_params.get("session") if isinstance(error, Damaged) else None
        return self.site.page("error.html", status, message=message, code=status, damaged=damaged)


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise HTTPException(413, f"A request can be at most {MAX_BODY >> 20} MiB.")
