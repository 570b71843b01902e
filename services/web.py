"""The `web` service: lets a plugin add routes to the web UI's server, behind its access checks."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from snaffle.kernel import Handle

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.responses import Response

    Handler = Callable[[Request], Awaitable[Response]]


class Web(Protocol):
    """The web UI's server, while one runs.

    def apply(web: Web | None) -> None:
        if web:
            web.route("/notes/{id}", note)
    """

    @property
    def origin(self) -> str:
        """Where it listens, such as `http://127.0.0.1:3080`."""

    @property
    def token(self) -> str:
        """What a client of the HTTP API sends as its bearer token."""

    @property
    def url(self) -> str:
        """The address that signs a browser in."""

    def single_use_url(self) -> str:
        """Like `url`, for where others may read it afterwards, such as a browser's command line."""

    def route(self, path: str, handler: Handler, *, method: str = "GET") -> Handle:
        """Serve a Starlette path such as `/notes/{id}`. A GET must change nothing.

        Unloading the plugin takes the route away, and cancels the requests that are in it.
        """
