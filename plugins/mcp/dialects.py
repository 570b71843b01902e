"""Reads a server's entry as other MCP clients write it.

A key is translated, or is known to change nothing here, or is an error. So no restriction is ever lost.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from snaffle.kernel import FieldError, convert
from snaffle.plugins.mcp.entry import LONGEST_STARTUP, Server

_SPELLINGS = {
    "url": "serverUrl httpUrl baseUrl",
    "type": "transport transportType",
    "env": "environment",
    "cwd": "working_directory workingDirectory",
    "headers": "http_headers",
    "autoApprove": "alwaysAllow autoApproveTools",
    "includeTools": "enabled_tools enabledTools allowedTools",
    "excludeTools": "disabled_tools disabledTools",
    "clientId": "client_id CLIENT_ID",
    "clientSecret": "client_secret CLIENT_SECRET",
    "callbackPort": "callback_port",
    "scopes": "scope",
}
_OWN_NAME = {other: own for own, others in _SPELLINGS.items() for other in others.split()}
_TYPES = {"local": "stdio", "streamablehttp": "http", "remote": None}
_NOTES = re.compile(
    r"(_|//|#|\$|x-).*|comments?|notes?|description|name|displayName|title|icons?|tags|category|version|author"
    r"|homepage|documentation|metadata|gallery|registry|source|settings|dev|watchPaths|priority|autoStart"
    r"|start_on_launch|alwaysLoad|supports_parallel_tool_calls|startup_readiness|clientName|authorizationUrl"
)
"""Keys that describe a server, or that tune a feature which only the other client has."""
_UNSUPPORTED = {
    "sandboxEnabled": "Snaffle runs servers outside its sandbox. Take this key out to accept that.",
    "headersHelper": 'Snaffle runs no command for headers. Put them under "headers", with variables.',
}
_LONGEST_IN_SECONDS = 3600
"""A larger `timeout` is from one of the clients that count milliseconds."""


def is_note(key: object) -> bool:
    """Say whether a key can be passed over, as it only comments or describes."""
    return _NOTES.fullmatch(str(key)) is not None


def is_setting(key: object) -> bool:
    """Say whether a key is one of an entry's own, in any spelling."""
    return key in attrs.fields_dict(Server) or key in _OWN_NAME or key in ("enabled", "trust")


def read_entry(raw: Any) -> Server:
    """Return the checked entry. Raises `FieldError`, with the keys as they are written.

    >>> read_entry({"httpUrl": "https://example.com/mcp", "timeout": 30000}).timeout
    30.0
    """
    own: dict[str, Any] = {}
    written: dict[object, str] = {}
    for key, value in raw.items() if isinstance(raw, Mapping) else ():
        if value is not None and not is_note(key):
            with under(key):
                for name, each in _translate(_OWN_NAME.get(key) or str(key), value):
                    own[name] = _joined(name, own[name], each) if name in own else each
                    written.setdefault(name, key)
    if own.get("disabled") is True:
        return Server(disabled=True)
    if "args" not in own and isinstance(line := own.get("command"), str):
        with contextlib.suppress(ValueError):  # Cursor takes a whole command line.
            program, *arguments = shlex.split(line)
            if "/" not in program or os.path.isfile(program):  # Or else it is a path with a space in it.
                own |= {"command": program, "args": arguments}
    try:
        server: Server = convert(own if isinstance(raw, Mapping) else raw, Server)
    except FieldError as error:
        keys = (*(written.get(key, key) for key in error.keys[:1]), *error.keys[1:])
        raise FieldError(error.problem, keys) from None
    return server


@contextlib.contextmanager
def under(*keys: str) -> Iterator[None]:
    """Put these keys before those of a `FieldError` from the block."""
    try:
        yield
    except FieldError as error:
        raise FieldError(error.problem, (*keys, *error.keys)) from None


def _translate(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what one key means in our own keys. What is not recognised goes on as it is, to be refused."""
    match key, value:
        case "command", {"path": program, **rest}:  # Zed.
            yield "command", program
            yield from ((str(name), each) for name, each in rest.items() if each is not None)
        case "command", [program, *arguments]:
            yield from (("command", program), ("args", arguments))
        case "type", str():
            if kind := _TYPES.get(plain := re.sub("[-_]", "", value.lower()), plain):
                yield "type", kind
        case "enabled" | "isActive", _:
            yield "disabled", not convert(value, bool)
        case "timeout", int() | float() if value > _LONGEST_IN_SECONDS:
            yield "timeout", value / 1000
        case "startupTimeout", int() | float() if value > _LONGEST_IN_SECONDS:
            yield from _translate("startup_timeout_ms", value)
        case "tool_timeout_sec", _:
            yield "timeout", value
        case "startup_timeout_sec" | "startup_timeout_ms", _:
            seconds = convert(value, float) / (1000 if key.endswith("ms") else 1)
            yield "startupTimeout", min(seconds, LONGEST_STARTUP)
        case "trust" | "autoApprove", bool():
            yield "autoApprove", ["*"] if value else []
        case "default_tools_approval_mode", str():
            yield "autoApprove", ["*"] if value == "approve" else []
        case "tools", list():  # GitHub Copilot.
            yield "includeTools", value
        case "tools", _:  # Codex.
            for tool, rules in convert(value, dict[str, _ToolRules]).items():
                if rules.approval_mode:
                    yield "autoApprove" if rules.approval_mode == "approve" else "alwaysAsk", [tool]
                yield "excludeTools", [] if rules.enabled else [tool]
        case "env", dict():
            yield "env", {name: each for name, each in value.items() if each is not None}
        case "env_vars", _:
            yield (
                "env",
                {name: f"${{env:{name}}}" for name in convert(value, list[str]) if name in os.environ},
            )
        case "env_http_headers", _:
            named = convert(value, dict[str, str]).items()
            yield "headers", {header: f"${{env:{name}}}" for header, name in named if os.environ.get(name)}
        case "bearer_token_env_var", str():
            yield "headers", {"Authorization": f"Bearer ${{env:{value}}}"}
        case "oauth" | "auth", dict():
            yield "oauth", dict(_oauth(value))
        case ("oauth", bool()) | ("auth", "oauth"):
            yield "oauth", {"enabled": bool(value)}
        case "scopes" | "oauth_resource", _:
            yield "oauth", dict(_oauth({key.removeprefix("oauth_"): value}))
        case _ if key in _UNSUPPORTED:
            if value:
                raise FieldError(_UNSUPPORTED[key])
        case _:
            yield key, value


@attrs.frozen
class _ToolRules:
    approval_mode: str | None = None
    enabled: bool = True


def _oauth(raw: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in raw.items():
        match _OWN_NAME.get(key, key), value:
            case "scopes", str():
                yield "scopes", value.split()
            case "callbackPort", _:
                yield "redirectUri", f"http://localhost:{value}/callback"
            case "authServerMetadataUrl", str():
                yield "issuer", re.sub(r"/\.well-known/[^/]+", "", value)
            case name, _ if not is_note(name):
                yield name, value


def _joined(name: str, first: Any, second: Any) -> Any:
    """Return the value of a key that an entry gives in two spellings."""
    if name == "disabled":
        return convert(first, bool) or convert(second, bool)
    if isinstance(first, dict) and isinstance(second, dict):
        return first | second
    if isinstance(first, list) and isinstance(second, list) and name != "includeTools":
        return first + second
    if first != second:
        raise FieldError(f'this sets "{name}" a second time, to something else. Keep only one.')
    return first
