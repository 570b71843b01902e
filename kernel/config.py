"""Turns a plugin's raw config into the type that its `config` parameter names."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import attrs

from snaffle.kernel.errors import ConfigError

Keys = tuple[Hashable, ...]
"""The way to a value, through mappings and lists."""


class Text(str):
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


def structure_config(plugin: str, config_type: Any, raw: object) -> object:
    """Raises `FieldError`. What this returns can be passed to it again."""
    subject = f"{plugin}: config"
    if config_type is None:
        if raw:
            keys = tuple(raw)[:1] if isinstance(raw, dict) else ()
            raise FieldError('this plugin takes no config, as its apply has no "config".', keys, subject)
        return None
    if isinstance(config_type, type) and attrs.has(config_type):
        if isinstance(raw, config_type):
            return raw
        if raw in (None, {}) and all(f.default is not attrs.NOTHING for f in attrs.fields(config_type)):
            return config_type()  # Most rows of a profile: not worth importing cattrs for.
    from snaffle.kernel.converter import convert

    try:
        return convert({} if raw is None else raw, config_type)
    except FieldError as error:
        raise FieldError(error.problem, error.keys, subject) from None
