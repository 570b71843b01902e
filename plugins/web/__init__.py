"""The web UI and the HTTP API.

It needs no service, and looks each one up when a request does. So it stays up, to say what is wrong,
whichever other plugin fails. `app` is a request's way in, and `ROUTES` in each view's module its way on.
"""

import functools

import attrs

from snaffle.kernel import Context
from snaffle.plugins.web import api, chat, composer, feeds, models, plugins, server, tools, trajectory
from snaffle.plugins.web.access import Access
from snaffle.plugins.web.app import App
from snaffle.plugins.web.router import Router
from snaffle.plugins.web.site import Site, static
from snaffle.services.web import Web

name = "web"


@attrs.frozen
class Config:
    """Where the server listens, and how long it keeps sessions open."""

    port: int = attrs.field(default=3080, validator=[attrs.validators.ge(0), attrs.validators.le(65535)])
    idle_seconds: float = attrs.field(default=120, validator=attrs.validators.ge(0))
    """How long a session stays open, and so locked, after its last turn."""


def apply(ctx: Context, config: Config) -> None:
    listening = server.listen(config.port)
    ctx.defer(listening.close)
    access, site = Access(), Site(ctx, config.idle_seconds)
    web = Router(ctx, f"http://{server.ADDRESS}:{listening.getsockname()[1]}", access)
    web.route("/static/{name}", static)
    for view in (chat, composer, trajectory, plugins, tools, models, feeds, api):
        for route, handler in view.ROUTES.items():
            method, path = route.split()
            web.route(path, functools.partial(handler, site), method=method)
    ctx.spawn(server.serve, ctx, listening, App(ctx, access, web, site))
    ctx.provide(Web, web)
