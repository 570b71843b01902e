"""The `web` service: lets a plugin add routes to the web UI's server, behind its access checks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import attrs

from snaffle.kernel import Context, Handle, PluginError, Service

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    Handler = Callable[[Request], Awaitable[Response]]


@attrs.frozen
class OwnedRoute:
    route: Route
    owner: Context


class Web(Service):
    def __init__(self, ctx: Context, origin: str, token: str, ticket: Callable[[], str]) -> None:
        super().__init__(ctx)
        self.origin = origin
        """Such as `http://127.0.0.1:3080`."""
        self.token = token
        self.routes: dict[tuple[str, str], OwnedRoute] = {}
        """By method and path, in the order in which they are tried."""
        self._ticket = ticket

    @property
    def url(self) -> str:
        """The address that signs a browser in."""
        return f"{self.origin}/?token={self.token}"

    def single_use_url(self) -> str:
        """Like `url`, for where others may read it afterwards, such as a browser's command line."""
        return f"{self.origin}/?token={self._ticket()}"

    def route(self, path: str, handler: Handler, *, method: str = "GET") -> Handle:
        """Serve a Starlette path such as `/notes/{id}`. A GET must change nothing.

        Unloading the plugin takes the route away, and cancels the requests that are in it.
        """
        from starlette.routing import Route

        key = method.upper(), path
        if not path.startswith("/"):
            raise PluginError(f'{self.owner.name}: a route starts with a slash, unlike "{path}".')
        if taken := self.routes.get(key):
            raise PluginError(f"{self.owner.name} and {taken.owner.name} both serve {' '.join(key)}.")
        entry = OwnedRoute(Route(path, handler, methods=[method]), self.owner)
        handle = self.owner.register(lambda: self.routes.pop(key), "route", " ".join(key))
        self.routes[key] = entry
        return handle
