"""The values and errors of a config, which `converter` turns into the type that a plugin asks for."""

from collections.abc import Hashable
from pathlib import Path
from typing import Self

from snaffle.kernel.errors import ConfigError

Keys = tuple[Hashable, ...]
"""The way to a value, through mappings and lists."""


class ConfigText(str):
    """A string from a patch file. Plugins never see one: they get a plain `str`, or what it stands for."""

    folder: Path
    """What it is relative to, if it is a path."""
    template: str | None
    """What the file says, if the text came from the environment. It is shown in the text's place."""

    def __new__(cls, value: str, folder: Path = Path(), template: str | None = None) -> Self:
        text = super().__new__(cls, value)
        text.folder, text.template = folder, template
        return text


class FieldError(ConfigError):
    """One value in a config is wrong. The message never holds the value, which may be a secret."""

    def __init__(self, problem: str, keys: Keys = (), subject: str = "") -> None:
        way = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        place = (subject + way).lstrip(".")
        super().__init__(f"{place}: {problem}" if place else problem)
        self.problem, self.keys = problem, keys
