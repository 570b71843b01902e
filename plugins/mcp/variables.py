"""Fills in the variables that other clients allow in an entry, such as `${workspaceFolder}`."""

import os
import re
from pathlib import Path
from typing import Any

import attrs

from snaffle.kernel import ConfigError
from snaffle.plugins.mcp.entry import Server
from snaffle.services.tools import map_text

_REFERENCE = re.compile(r"\$\{(?:(?P<source>env|input):(?!-))?(?P<name>[^{}]+?)(?::-(?P<default>[^{}]*))?\}")
_WITHOUT_BRACES = re.compile(r"(Bearer )?\$([A-Z_][A-Z0-9_]*)")


class Variables:
    """The values for one row's entries. `file` is the other client's file, if they come from one."""

    def __init__(self, workspace: Path, file: Path | None, inputs: list[dict[str, Any]]) -> None:
        self._workspace, self._file = workspace, file
        self._inputs = {each.get("id"): each for each in inputs}
        self._known: dict[str, object] = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "workspacePath"), workspace),
            **dict.fromkeys(("CLAUDE_PLUGIN_ROOT", "extensionPath") if file else (), file and file.parent),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "CLAUDE_PROJECT_DIR": workspace,
            "workspaceFolderBasename": workspace.name,
            "userHome": Path.home(),
        }
        self.passwords: list[str] = []

    def fill(self, server: Server) -> Server:
        """Return the entry as it is to be used. Raises `ConfigError` for a variable that has no value."""
        if server.disabled:
            return server
        env_file = self._path(server.envFile)
        return attrs.evolve(
            server,
            command=server.command and self._text(server.command),
            args=tuple(map_text(list(server.args), self._text)),
            env=_read_env(env_file) | map_text(server.env, self._setting),
            envFile=env_file,
            cwd=self._path(server.cwd),
            url=self._text(server.url),
            headers=map_text(server.headers, self._setting),
            oauth=attrs.evolve(server.oauth, **map_text(attrs.asdict(server.oauth), self._setting)),
        )

    def _path(self, path: Path | None) -> Path | None:
        if path is None:
            return None
        return (self._workspace if self._file else Path()) / self._text(str(path))

    def _setting(self, text: str) -> str:
        """Gemini CLI writes `$NAME`. A password may look like that, so the variable has to exist."""
        if (bare := _WITHOUT_BRACES.fullmatch(text)) and bare[2] in os.environ:
            return (bare[1] or "") + os.environ[bare[2]]
        return self._text(text)

    def _text(self, text: str) -> str:
        return _REFERENCE.sub(self._value, text)

    def _value(self, reference: re.Match[str]) -> str:
        source, name, default = reference.groups()
        if not source and name in self._known:
            return str(self._known[name])
        if not source and not self._file:  # A patch has filled in its own, and what is left is literal.
            return reference[0]
        declared = self._inputs.get(name, {}) if source == "input" else {}
        variable = re.sub(r"\W", "_", name).upper() if source == "input" else name
        value = os.environ.get(variable) or declared.get("default", default)
        if value is None and variable not in os.environ:
            raise ConfigError(f"set the environment variable {variable}, which it needs for {reference[0]}.")
        if value and declared.get("password"):
            self.passwords.append(str(value))
        return str(value or "")


def _read_env(file: Path | None) -> dict[str, str]:
    if file is None:
        return {}
    import dotenv

    try:
        with file.open(encoding="utf-8-sig") as lines:
            return {name: value for name, value in dotenv.dotenv_values(stream=lines).items() if value}
    except (OSError, UnicodeError):
        raise ConfigError(f'its "envFile", {file}, is missing or is not UTF-8 text.') from None
