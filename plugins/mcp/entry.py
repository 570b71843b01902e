"""One server's entry, in Snaffle's own spelling. `dialects` brings other clients' entries into it."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import attrs

Value = str | int | float | bool
Kind = Literal["stdio", "http", "sse"]

LONGEST_STARTUP = 50
"""Seconds. A change of config is rolled back if it takes 60."""

_HEADER = re.compile(r"[!#-'*+.^-`|~\w-]+: [ -~]*", re.ASCII)


class Names(NamedTuple):
    """A tool's two names. An entry's lists of tools take either."""

    own: str
    """What its server calls it."""
    shown: str
    """What the model and `snaffle tools` call it."""


def as_text(value: Value) -> str:
    """Return a config value as a process or a header gets it, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _trimmed(text: str) -> str:
    return text.strip()


@attrs.frozen(kw_only=True)
class OAuth:
    """How to sign in to a server. Most servers need none of it, as they describe themselves."""

    enabled: bool = True
    scopes: tuple[str, ...] | None = None
    resource: str | None = None
    issuer: str | None = None
    tokenUrl: str | None = None
    """The sign-in is refused if the server names a token endpoint on another origin."""
    clientId: str | None = None
    clientSecret: str | None = attrs.field(default=None, repr=False)
    clientMetadataUrl: str | None = None
    redirectUri: str | None = None

    grant: Literal["authorization_code", "client_credentials", "jwt_bearer"] = "authorization_code"
    """The first is a person's sign-in. The others need nobody."""
    privateKey: str | None = attrs.field(default=None, repr=False)
    """In PEM form. It proves who the client is, in place of a secret."""
    signingAlgorithm: str = "RS256"
    assertionFile: Path | None = None
    """The token for `jwt_bearer`, which is read anew each time."""

    def __attrs_post_init__(self) -> None:
        if self.grant != "authorization_code" and not (self.issuer and self.clientId):
            raise ValueError('this "grant" needs an "issuer" and a "clientId".')
        if (self.grant == "jwt_bearer") != bool(self.assertionFile):
            raise ValueError('an "assertionFile" goes with the JWT bearer "grant", and each needs the other.')


@attrs.frozen(kw_only=True)
class Server:
    """One server's entry, checked."""

    command: str | None = None
    args: tuple[Value, ...] = ()
    env: dict[str, Value] = attrs.Factory(dict)
    envFile: Path | None = None
    cwd: Path | None = None

    url: str = attrs.field(default="", converter=_trimmed)
    headers: dict[str, Value] = attrs.Factory(dict)
    oauth: OAuth = OAuth()

    type: Kind | None = None
    timeout: float | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.gt(0))
    )
    """Seconds for a call. None takes the default of all tools."""
    startupTimeout: float = attrs.field(
        default=30, validator=[attrs.validators.gt(0), attrs.validators.le(LONGEST_STARTUP)]
    )
    autoApprove: tuple[str, ...] = ()
    alwaysAsk: tuple[str, ...] = ()
    includeTools: tuple[str, ...] | None = None
    excludeTools: tuple[str, ...] = ()
    disabled: bool = False
    required: bool = False

    def __attrs_post_init__(self) -> None:
        if problem := None if self.disabled else self._problem():
            raise ValueError(problem)

    @property
    def kind(self) -> Kind:
        """The transport that the entry names, or else the one that its other keys suggest."""
        if self.type or self.command:
            return self.type or "stdio"
        return "sse" if urlsplit(self.url).path.rstrip("/").endswith("/sse") else "http"

    @property
    def signs_in(self) -> bool:
        """Whether OAuth applies. An entry with its own Authorization header keeps that."""
        return bool(self.url) and self.oauth.enabled and "authorization" not in map(str.lower, self.headers)

    def offers(self, tool: Names) -> bool:
        """Say whether the model may see a tool."""
        included = self.includeTools is None or _among(tool, self.includeTools)
        return included and not _among(tool, self.excludeTools)

    def trusts(self, tool: Names) -> bool:
        """Say whether a tool runs without asking."""
        return _among(tool, self.autoApprove) and not _among(tool, self.alwaysAsk)

    def misspelt(self, tools: Sequence[Names]) -> Iterator[str]:
        """Describe each restriction that matches none of the server's tools, but nearly names one."""
        for key in ("includeTools", "excludeTools", "alwaysAsk"):
            for pattern in getattr(self, key) or ():
                if not any(_among(tool, [pattern]) for tool in tools):
                    known = {tool.shown.lower(): tool.own for tool in tools if pattern.startswith("mcp__")}
                    known |= {tool.own.lower(): tool.own for tool in tools}
                    for close in difflib.get_close_matches(pattern.lower(), known, 1, 0.8):
                        yield f'has no tool "{pattern}", which "{key}" names. Did you mean "{known[close]}"?'

    def _problem(self) -> str | None:
        if bool(self.command) == bool(self.url):
            return 'a server needs either a "command" to run or a "url", and only one.'
        if (self.kind == "stdio") != bool(self.command):
            return f'its "type" does not go with a "{"command" if self.command else "url"}". Take "type" out.'
        if self.command:
            return '"headers" are for a "url". A "command" takes "env".' if self.headers else None
        if self.args or self.cwd:
            return '"args" and "cwd" are for a "command". A "url" takes "headers".'
        if "${" not in self.url and not re.match(r"(?i)https?://[^/\s]\S*$", self.url):
            return '"url" must be an HTTP or HTTPS address, with its scheme and without spaces.'
        for name, value in self.headers.items():
            if not _HEADER.fullmatch(f"{name}: {as_text(value).strip()}"):
                return f'the header "{name}" must be one line of ASCII, under a name without spaces.'
        return None


def _among(tool: Names, patterns: Iterable[str]) -> bool:
    """Only a pattern that starts as a shown name does is tried on that, or `m*` would match every tool."""
    return any(
        name == pattern or fnmatchcase(name, pattern)
        for pattern in patterns
        for name in (tool if pattern.startswith("mcp__") else [tool.own])
    )
