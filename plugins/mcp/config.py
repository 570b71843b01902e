"""A server's entry, in the spellings that other MCP clients use."""

import re
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import attrs

Value = str | int | bool
Kind = Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http", "sse"]

_HEADER = re.compile(r"[!#-'*+.^-`|~\w-]+: [ -~]*", re.ASCII)


def as_text(value: Value) -> str:
    """Return a config value as a process or a header gets it, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


@attrs.frozen(kw_only=True)
class _Entry:
    command: str | None = None
    args: tuple[Value, ...] = ()
    env: dict[str, Value] = attrs.Factory(dict)
    cwd: Path | None = None

    url: str | None = None
    serverUrl: str | None = None
    httpUrl: str | None = None
    headers: dict[str, Value] = attrs.Factory(dict)

    type: Kind | None = None
    transport: Kind | None = None
    transportType: Kind | None = None

    timeout: float | None = None
    """Seconds for a call. None takes the default of all tools."""
    startupTimeout: float = attrs.field(
        default=30, validator=[attrs.validators.gt(0), attrs.validators.le(50)]
    )
    """Seconds to start and list its tools in. A change of config is rolled back if it takes 60."""
    autoApprove: tuple[str, ...] = ()
    alwaysAllow: tuple[str, ...] = ()
    includeTools: tuple[str, ...] | None = None
    excludeTools: tuple[str, ...] = ()
    disabledTools: tuple[str, ...] = ()
    disabled: bool = False
    description: str = ""


@attrs.frozen(kw_only=True)
class Server(_Entry):
    """One server's entry, checked, with its alternative spellings brought together."""

    def __attrs_post_init__(self) -> None:
        if problem := None if self.disabled else self._problem():
            raise ValueError(problem)

    @property
    def address(self) -> str:
        return (self.url or self.serverUrl or self.httpUrl or "").strip()

    @property
    def kind(self) -> Kind:
        if named := self.type or self.transport or self.transportType:
            return named
        if self.command:
            return "stdio"
        return "sse" if urlsplit(self.address).path.rstrip("/").endswith("/sse") else "http"

    def offers(self, tool: str) -> bool:
        included = self.includeTools is None or tool in self.includeTools
        return included and tool not in self.excludeTools and tool not in self.disabledTools

    def trusts(self, tool: str) -> bool:
        return tool in self.autoApprove or tool in self.alwaysAllow

    def _problem(self) -> str | None:
        if sum(map(bool, (self.command, self.url, self.serverUrl, self.httpUrl))) != 1:
            return 'a server needs either a "command" to run or a "url", and only one.'
        if (self.kind == "stdio") != bool(self.command):
            return f'its "type" does not go with a "{"command" if self.command else "url"}". Take "type" out.'
        if self.timeout is not None and not 0 < self.timeout <= 3600:
            return '"timeout" is in seconds, above 0 and at most 3600. Some clients count milliseconds.'
        if self.command:
            return '"headers" are for a "url". A "command" takes "env".' if self.headers else None
        if self.args or self.env or self.cwd:
            return '"args", "env" and "cwd" are for a "command". A "url" takes "headers".'
        if not re.match(r"(?i)https?://[^/\s]\S*$", self.address):
            return '"url" must be an HTTP or HTTPS address, with its scheme and without spaces.'
        for name, value in self.headers.items():
            if not _HEADER.fullmatch(f"{name}: {as_text(value).strip()}"):
                return f'the header "{name}" must be one line of ASCII, under a name without spaces.'
        return None


@attrs.frozen(kw_only=True)
class Config(_Entry):
    """Either one server's entry, which goes by the row's id, or several under `mcpServers`."""

    mcpServers: dict[str, Server] | None = None
    servers: dict[str, Server] | None = None

    def __attrs_post_init__(self) -> None:
        self.entries("")

    def entries(self, row: str) -> dict[str, Server]:
        own = {field.name: getattr(self, field.name) for field in attrs.fields(_Entry)}
        if self.mcpServers is None and self.servers is None:
            return {row: Server(**own)}
        if _Entry(**own) != _Entry() or (self.mcpServers and self.servers):
            raise ValueError('beside "mcpServers" nothing else can be set. Move it into a server\'s entry.')
        return self.mcpServers or self.servers or {}
