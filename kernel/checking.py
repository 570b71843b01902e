"""Checks a config against the type that a plugin asks for."""

import typing
from typing import Any

import attrs

from snaffle.kernel.config import FieldError


def convert(raw: object, kind: Any) -> Any:
    """Return plain data as an instance of `kind`, or raise `FieldError` for the first thing that is wrong."""
    from snaffle.kernel import converter  # It imports cattrs, which is slow to load.

    return converter.convert(raw, kind)


def structure_config(plugin: str, config_type: Any, raw: object) -> object:
    """Return `raw` as a plugin's config type, or raise `FieldError`. The result can be passed in again."""
    if config_type is None and not raw:
        return None
    subject = f"{plugin}: config"
    if config_type is None:
        keys = tuple(raw)[:1] if isinstance(raw, dict) else ()
        raise FieldError('this plugin takes no config, as its apply has no "config".', keys, subject)
    is_attrs = isinstance(config_type, type) and attrs.has(config_type)
    if is_attrs and isinstance(raw, config_type):
        return raw
    if raw in (None, {}):  # As in most rows of a profile. There is nothing to convert.
        if typing.get_origin(config_type) is dict:
            return {}
        if is_attrs and all(field.default is not attrs.NOTHING for field in attrs.fields(config_type)):
            return config_type()
    try:
        return convert({} if raw is None else raw, config_type)
    except FieldError as error:
        raise FieldError(error.problem, error.keys, subject) from None
