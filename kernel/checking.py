"""Checks a config against the type that a plugin asks for."""

import types
import typing
from typing import Any

import attrs

from snaffle.kernel.config import ConfigText, FieldError


def convert(raw: object, kind: Any) -> Any:
    """Return plain data as an instance of `kind`, or raise `FieldError` for the first thing that is wrong."""
    try:
        return _as_written(raw, kind)
    except Exception:
        pass
    from snaffle.kernel import converter

    return converter.convert(raw, kind)


def structure_config(plugin: str, config_type: Any, raw: object) -> object:
    """Return `raw` as a plugin's config type, or raise `FieldError`. The result can be passed in again."""
    if config_type is None and not raw:
        return None
    subject = f"{plugin}: config"
    if config_type is None:
        keys = tuple(raw)[:1] if isinstance(raw, dict) else ()
        raise FieldError('this plugin takes no config, as its apply has no "config".', keys, subject)
    try:
        return convert({} if raw is None else raw, config_type)
    except FieldError as error:
        raise FieldError(error.problem, error.keys, subject) from None


def _as_written(raw: Any, kind: Any) -> Any:
    """Build a config whose values already have their types, as most do, and raise for any other.

    That spares a start the import of cattrs. `converter` takes all the rest, and words every error.
    """
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is str and type(raw) is ConfigText:
        return str(raw)
    if type(raw) is kind and (kind in (str, int, float, bool) or attrs.has(kind)):
        return raw
    if origin is types.UnionType and arguments[1:] == (types.NoneType,):
        return None if raw is None else _as_written(raw, arguments[0])
    if type(raw) is dict and origin is dict:
        return {_as_written(key, arguments[0]): _as_written(item, arguments[1]) for key, item in raw.items()}
    if type(raw) is dict and not hasattr(kind, "from_snaffle_config"):
        hints = {field.alias: field.type for field in attrs.fields(kind) if not field.converter}
        return kind(**{key: _as_written(item, hints[key]) for key, item in raw.items()})
    raise TypeError(kind)
