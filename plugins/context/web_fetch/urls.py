"""Reads a URL once, for the question, the permission rules and the request alike."""

import contextlib
import posixpath
import re
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote

import httpx2

from snaffle.services.tools import Match, ToolError

MAX_URL = 8192

_PORTS = {"http": 80, "https": 443}
_PATTERN = re.compile(
    r"(?:domain:|(?P<scheme>[a-z*]+)://)?(?:\[(?P<ipv6>.*?)\]|(?P<host>[^/:]*))(?::(?P<port>[^/]*))?(?P<path>.*)",
    re.IGNORECASE | re.DOTALL,
)


def parse(text: str) -> httpx2.URL:
    """Return the URL in its one spelling, or raise `ToolError`. With no scheme, it is https."""
    if len(text := text.strip()) > MAX_URL:
        raise ToolError(f"A URL has at most {MAX_URL} characters.")
    try:
        url = httpx2.URL(text if re.match(r"[a-zA-Z][\w+.-]*:(?!\d+(/|$))", text) else f"https://{text}")
        host = url.raw_host.decode().lower().rstrip(".")
        if url.scheme not in _PORTS or not re.fullmatch(r"[\w.:-]+", host) or not 0 < _port(url) < 2**16:
            raise ToolError(f"{text} is not an http or https URL.")
        if url.userinfo:
            raise ToolError("A URL with a user name or a password is not fetched.")
        with contextlib.suppress(OSError):  # Resolvers read 0x7f.1 and 2130706433 as addresses.
            host = socket.inet_ntoa(socket.inet_aton(host))
        return url.copy_with(host=host, fragment=None)
    except (httpx2.InvalidURL, ValueError) as error:
        raise ToolError(f"That is not a valid URL: {error}") from None


def site(url: httpx2.URL) -> str:
    """Return what the user is asked about: the host in ASCII, with its port if that is not the usual one."""
    return url.netloc.decode()


def match(text: str, patterns: Sequence[str]) -> Match:
    """Match a URL against rules such as `example.com`, `*.example.com` and `https://example.com/docs/*`.

    Only a close fit allows. Another scheme, port, case or encoding is still enough to deny or to ask.
    """
    url = parse(text)
    found = {_match_one(url, pattern) for pattern in patterns}
    return "all" if "all" in found else "some" if "some" in found else "none"


def _match_one(url: httpx2.URL, pattern: str) -> Match:
    parts = _PATTERN.fullmatch(pattern)
    assert parts
    host = (parts["ipv6"] or parts["host"]).lower().rstrip(".")
    if not any(fnmatchcase(name, host) for name in (url.raw_host.decode(), url.host)):
        return "none"
    path, mark, query = url.raw_path.decode().partition("?")
    # Servers differ in whether they decode a path before they resolve its dots, so both readings count.
    resolved = posixpath.normpath(re.sub(r"[/\\]+", "/", re.sub(r";[^/]*", "", unquote(path))))
    wanted = unquote(parts["path"])
    readings = [each + (unquote(mark + query) if "?" in wanted else "") for each in (unquote(path), resolved)]
    port = parts["port"] or ("*" if host == "*" else str(_PORTS[url.scheme]))
    if (
        all(_fits(each, wanted) for each in readings)
        and fnmatchcase(url.scheme, (parts["scheme"] or "*").lower())
        and fnmatchcase(str(_port(url)), port)
    ):
        return "all"
    if parts["port"] and not fnmatchcase(str(_port(url)), port):
        return "none"
    return "some" if any(_fits(each.casefold(), wanted.casefold()) for each in readings) else "none"


def _fits(path: str, pattern: str) -> bool:
    """Only `*` is special, and a folder covers all that is in it."""
    pattern = re.sub(r"[?\[]", r"[\g<0>]", pattern).removesuffix("/*").removesuffix("/")
    return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")


def _port(url: httpx2.URL) -> int:
    return _PORTS[url.scheme] if url.port is None else url.port
