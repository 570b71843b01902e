"""The `web` service: the server's address, and the routes that plugins have added."""

from collections.abc import Awaitable, Callable

import attrs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from snaffle.kernel import Context, Handle, PluginError, Service
from snaffle.plugins.web.access import Access


@attrs.frozen
class OwnedRoute:
    """A route, and the plugin in whose name its requests run."""

    route: Route
    owner: Context


class Router(Service):
    """The built-in `Web`."""

    gate_methods = ()

    def __init__(self, ctx: Context, origin: str, access: Access) -> None:
        super().__init__(ctx)
        self.origin = origin
        self.token = access.token
        self.url = f"{origin}/?token={access.token}"
        self.routes: dict[tuple[str, str], OwnedRoute] = {}
        """By method and path, in the order in which they are tried."""
        self._access = access

    def single_use_url(self) -> str:
        return f"{self.origin}/?token={self._access.ticket()}"

    def route(
        self, path: str, handler: Callable[[Request], Awaitable[Response]], *, method: str = "GET"
    ) -> Handle:
        key = method.upper(), path
        if not path.startswith("/"):
            raise PluginError(f'{self.owner.name}: a route starts with a slash, unlike "{path}".')
        if taken := self.routes.get(key):
            raise PluginError(f"{self.owner.name} and {taken.owner.name} both serve {' '.join(key)}.")
        entry = OwnedRoute(Route(path, handler, methods=[method]), self.owner)
        handle = self.owner.register(lambda: self.routes.pop(key), "route", " ".join(key))
        self.routes[key] = entry
        return handle
