"""A typed event bus, services, and plugins that can always be unloaded. It knows nothing of models.

Read it in this order: `events`, `context`, `plugin`, `lifecycle`, `bus`.
"""

from snaffle.kernel.config import ConfigText, FieldError, Keys
from snaffle.kernel.context import Context, Failure
from snaffle.kernel.errors import (
    ConfigError,
    NotReady,
    PluginError,
    SnaffleError,
    Stuck,
    Unloaded,
    suggest,
    ungroup,
)
from snaffle.kernel.events import Collect, Emit, Event, Gate, Next, Parallel, Serial, Waterfall
from snaffle.kernel.handles import Effect, Handle
from snaffle.kernel.kernel import Kernel, open_kernel
from snaffle.kernel.manifest import Key, Manifest, Target, convert, key_name, manifest_of, structure_config
from snaffle.kernel.plugin import Plugin, State, StateChanged
from snaffle.kernel.services import Service
from snaffle.kernel.work import Task

__all__ = [
    "Collect",
    "ConfigError",
    "ConfigText",
    "Context",
    "Effect",
    "Emit",
    "Event",
    "Failure",
    "FieldError",
    "Gate",
    "Handle",
    "Kernel",
    "Key",
    "Keys",
    "Manifest",
    "Next",
    "NotReady",
    "Parallel",
    "Plugin",
    "PluginError",
    "Serial",
    "Service",
    "SnaffleError",
    "State",
    "StateChanged",
    "Stuck",
    "Target",
    "Task",
    "Unloaded",
    "Waterfall",
    "convert",
    "key_name",
    "manifest_of",
    "open_kernel",
    "structure_config",
    "suggest",
    "ungroup",
]
