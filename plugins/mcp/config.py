"""The row's config: one server's entry, the settings of another client, or the path of that client's file."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from snaffle.kernel import ConfigError, FieldError, convert
from snaffle.plugins.mcp.dialects import is_note, is_setting, read_entry, under
from snaffle.plugins.mcp.entry import Server
from snaffle.plugins.mcp.variables import Variables

MAX_FILE = 16 * 2**20
"""Bytes."""

_SERVERS = ("mcpServers", "servers", "mcp_servers", "context_servers", "mcp.servers")
_ONLY = ("mcp.allowed", "allowMCPServers")
_WITHOUT = ("mcp.excluded", "excludeMCPServers", "disabledMcpjsonServers", "disabledMcpServers")
_WITHOUT_TOOLS = ("excludeTools", "tools.exclude")
_INPUTS = ("inputs", "mcp.inputs")
_APPLIED = (*_SERVERS, *_ONLY, *_WITHOUT, *_WITHOUT_TOOLS, *_INPUTS)
_RESTRICTS = re.compile("(?i)(allow|block|den|disable|enable|exclude|include).*(server|tool)")
_ABOUT_SERVERS = re.compile("(?i)mcp|context_server")


@attrs.frozen
class Loaded:
    """The servers of a row, with their variables filled in."""

    servers: dict[str, Server]
    """One that cannot be used is here as a disabled one."""
    warnings: list[str]
    secrets: list[str]
    """The values of the inputs that are marked as passwords."""


@attrs.frozen
class Config:
    """The config of an MCP row, such as `{"mcpServers": {...}}` or `{"file": "~/.cursor/mcp.json"}`."""

    servers: dict[str, Server] = attrs.Factory(dict)
    """An entry that stands alone has no name here, and goes by the row's id."""
    inputs: list[dict[str, Any]] = attrs.Factory(list)
    file: Path | None = None

    @classmethod
    def from_snaffle_config(cls, raw: Mapping[str, Any]) -> Self:
        """Check a row's config in whichever shape it has."""
        if isinstance(raw.get("file"), str | Path):
            if others := [key for key in raw if key != "file"]:
                raise FieldError('beside "file" nothing else can be set.', (others[0],))
            return cls(file=convert(raw["file"], Path))
        settings = _Settings(raw)
        if not settings.lists_servers and (_is_entry("", raw) or not settings.entries):
            return cls({"": read_entry(raw)})
        for key in settings.unapplied():
            problem = "nothing else that concerns the servers can be set beside them. Move it into an entry."
            raise FieldError(problem, tuple(key.split(".")))
        return cls({name: settings.server(name) for name in settings.entries}, settings.inputs)

    def load(self, row: str, workspace: Path) -> Loaded:
        """Read the files that the config names. A server that cannot be used costs only itself."""
        read, names, inputs, warnings = self.servers.__getitem__, [*self.servers], self.inputs, []
        if self.file:
            try:
                settings = _Settings(_parse(self.file))
                read, names, inputs = settings.server, [*settings.entries], settings.inputs
            except ConfigError as error:
                raise ConfigError(f"{self.file}: {error}") from None
            if not names:
                warnings.append(f'{self.file} lists no MCP servers. They go under "mcpServers".')
            if keys := ", ".join(settings.unapplied()):
                warnings.append(f"{self.file} has settings about MCP that Snaffle does not apply: {keys}.")
        elif not names:
            warnings.append(
                f'The row "{row}" lists no MCP servers. Give it a "command", a "url" or a "file".'
            )
        variables, servers = Variables(workspace, self.file, inputs), {}
        for name in names:
            try:
                servers[name or row] = variables.fill(read(name))
            except (ConfigError, ValueError) as error:
                servers[name or row] = Server(disabled=True)
                warnings.append(f'The MCP server "{name or row}" is left out. {self.file or row}: {error}')
        return Loaded(servers, warnings, variables.passwords)


class _Settings:
    """A client's settings, of which the servers may be a small part."""

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self._values = dict(_flat(raw))
        self.lists_servers = any(key in self._values for key in _SERVERS)
        self.inputs: list[dict[str, Any]] = self._all(_INPUTS, dict[str, Any])
        self.entries: dict[str, tuple[tuple[str, ...], Any]] = {}
        """Each server's entry as it is written, after the keys that lead to it."""
        for key, value in self._values.items():
            way = tuple(key.split(".")) if key in _SERVERS or key.startswith("mcp.") else (key,)
            if key in _SERVERS:
                with under(*way):
                    convert(value or {}, dict[str, Any])
                for name, entry in (value or {}).items():
                    if isinstance(entry, Mapping) or not is_note(name):
                        self._add((*way, name), entry)
            elif not self.lists_servers and _is_entry(key, value):
                self._add(way, value)

    def server(self, name: str) -> Server:
        """Return one entry, with the restrictions that the settings put on all of them."""
        only = self._all(_ONLY, str) if any(key in self._values for key in _ONLY) else [name]
        if name not in only or name in self._all(_WITHOUT, str):
            return Server(disabled=True)
        way, entry = self.entries[name]
        with under(*way):
            server = read_entry(entry)
        prefix = re.compile(f"^(mcp_+)?{re.escape(name)}_+")
        hidden = [form for tool in self._all(_WITHOUT_TOOLS, str) for form in (tool, prefix.sub("", tool))]
        return attrs.evolve(server, excludeTools=(*server.excludeTools, *hidden))

    def unapplied(self) -> list[str]:
        """Return the keys that seem to concern the servers, and have no effect here."""
        entries = {".".join(way) for way, _ in self.entries.values()}
        return [
            key
            for key, value in self._values.items()
            if key not in (*_APPLIED, *entries) and not is_note(key)
            if not self.lists_servers or _concerns_servers(key, value)
        ]

    def _add(self, way: tuple[str, ...], entry: Any) -> None:
        if self.entries.setdefault(way[-1], (way, entry))[1] != entry:
            raise FieldError("another server has this name. Rename one.", way)

    def _all(self, keys: tuple[str, ...], kind: Any) -> list[Any]:
        found = []
        for key in keys:
            with under(*key.split(".")):
                found += convert(self._values.get(key) or [], list[kind])
        return found


def _flat(raw: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings, with dotted keys for those in the sections `mcp` and `tools`."""
    for key, value in raw.items():
        if key in ("mcp", "tools") and isinstance(value, Mapping) and not _is_entry(key, value):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield str(key), value


def _concerns_servers(key: str, value: object) -> bool:
    return is_setting(key) or bool(_RESTRICTS.search(key) or _ABOUT_SERVERS.search(f"{key} {value}"))


def _is_entry(key: str, value: object) -> bool:
    """Say whether this is a server under its name, as in a plugin's `.mcp.json`."""
    starts = ("command", "url", "serverUrl", "httpUrl")
    return isinstance(value, Mapping) and not is_setting(key) and any(start in value for start in starts)


def _parse(file: Path) -> Mapping[str, Any]:
    """No message quotes the file, which may hold keys."""
    import json5

    try:
        if file.stat().st_size > MAX_FILE:
            raise ConfigError(f"it is larger than {MAX_FILE >> 20} MiB.")
        data = file.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if file.suffix == ".toml":
            return tomllib.loads(text)
        try:
            settings = json.loads(text)
        except json.JSONDecodeError:  # The reader that allows comments is far slower.
            settings = json5.loads(text)
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        line = re.search(r"(?:<string>:|at line )(\d+)", str(error))
        place = f", at line {line[1]}" if line else ""
        raise ConfigError(f"it is not valid {'TOML' if file.suffix == '.toml' else 'JSON'}{place}.") from None
    return convert(settings, dict[str, Any])  # type: ignore[no-any-return]
