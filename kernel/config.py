"""Turns a plugin's raw config into the type that its `config` parameter names."""

from typing import Any

from snaffle.kernel.errors import ConfigError


def structure_config(plugin: str, config_type: Any, raw: object) -> object:
    if config_type is None:
        if raw:
            raise ConfigError(f"{plugin} takes no config.")
        return None
    if isinstance(config_type, type) and isinstance(raw, config_type):
        return raw
    import cattrs

    return cattrs.Converter(forbid_extra_keys=True).structure(raw or {}, config_type)
