"""The things that the checker does to a plugin."""

from typing import Literal

import attrs


@attrs.frozen
class Load:
    """Set the plugin up, after unloading it if it is there."""

    at: int = 0
    """The wait in its setup at which to unload it, from 1. With 0 the setup is left alone."""

    def __str__(self) -> str:
        return f"load it, and unload it at wait {self.at} of its setup" if self.at else "load it"


@attrs.frozen
class Use:
    """Run one of the things that call into the plugin."""

    what: str
    at: int = 0
    upset: Literal["unload it", "swap its providers", "cancel the caller"] = "unload it"

    def __str__(self) -> str:
        return f"{self.what}, and {self.upset} at wait {self.at}" if self.at else self.what


@attrs.frozen
class Swap:
    """Restart a plugin that provides one of its services."""

    provider: str

    def __str__(self) -> str:
        return f"swap its provider {self.provider}"


@attrs.frozen
class Unload:
    """Unload the plugin, and wait until it has gone."""

    def __str__(self) -> str:
        return "unload it"


Step = Load | Use | Swap | Unload
