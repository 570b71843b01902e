"""Who may ask what. The server can run commands, so being on loopback is not enough.

A change needs the token in a header, which the UI keeps in storage of its own origin. Reading takes a cookie,
but a browser sends its cookies to every port of a host. HTTP credentials go to one port only. So the first
page swaps its cookie for one that is of no use without them.
"""

import base64
import re
import secrets

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self';"
        " base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "cache-control": "no-store",
}

_HOST = re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::(\d{1,5}))?", re.ASCII)
_SIGN_IN = "Open the address that snaffle web printed, with its token."


class Access:
    """The server's token, and the checks that each request must pass."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        self._first_cookies: list[str] = []
        """Each reads by itself, until its browser has swapped it."""
        self._paired_cookie = secrets.token_urlsafe(32)
        self._basic = "Basic " + base64.b64encode(f"snaffle:{self.token}".encode()).decode()
        self._tickets: list[str] = []

    def ticket(self) -> str:
        self._tickets.append(ticket := secrets.token_urlsafe(32))
        return ticket

    def check(self, request: Request) -> Response | None:
        """Raise if the request may not go on. Return a response if it signs a browser in."""
        headers, reads = request.headers, request.method in ("GET", "HEAD")
        # Any port, as a tunnel may have another. It is the name that a rebinding page cannot fake.
        if not (host := _HOST.fullmatch(headers.get("host", ""))):
            raise HTTPException(403, "This server answers only to 127.0.0.1 and localhost.")
        own = f"http://{host[0]}"
        foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        follows_link = reads and headers.get("sec-fetch-dest") == "document"
        if headers.get("origin", own) != own or (foreign and not follows_link):
            raise HTTPException(403, "Requests from other sites are refused.")
        cookie = f"snaffle-{host[1] or 80}"
        if reads and request.scope["path"] == "/" and "token" in request.query_params:
            return self._sign_in(request.query_params["token"], cookie)
        authorization, held = headers.get("authorization", ""), request.cookies.get(cookie, "")
        is_first = any(_same(held, first) for first in self._first_cookies)
        has_credentials = _same(authorization, self._basic)
        if reads and request.scope["path"] == "/pair":  # At the top, as credentials cover their folder.
            if not has_credentials:
                return Response(None, 401, {"www-authenticate": 'Basic realm="Snaffle"'})
            if is_first:
                self._first_cookies.remove(held)
            return _with_cookie(Response(None, 204), cookie, self._paired_cookie)
        scheme, _, bearer = authorization.partition(" ")
        if scheme.lower() == "bearer" and _same(bearer.strip(), self.token):
            return None
        public = request.scope["path"].startswith("/static/")
        signed_in = is_first or (has_credentials and _same(held, self._paired_cookie))
        if reads and (public or signed_in):
            return None
        if "sec-fetch-site" in headers:
            raise HTTPException(401, f"{_SIGN_IN} It is a new one each time the server starts.")
        raise HTTPException(401, f"{_SIGN_IN} A program sends it as Authorization: Bearer TOKEN.")

    def _sign_in(self, offered: str, cookie: str) -> Response:
        if any(_same(offered, ticket) for ticket in self._tickets):
            self._tickets.remove(offered)
        elif not _same(offered, self.token):
            raise HTTPException(401, f"This token is not the running server's. {_SIGN_IN}")
        self._first_cookies.append(first := secrets.token_urlsafe(32))
        return _with_cookie(RedirectResponse(f"/#token={self.token}", 303), cookie, first)


def _with_cookie(response: Response, name: str, value: str) -> Response:
    response.set_cookie(name, value, httponly=True, samesite="strict")
    return response


def _same(offered: str, secret: str) -> bool:
    return secrets.compare_digest(offered.encode(errors="replace"), secret.encode())
