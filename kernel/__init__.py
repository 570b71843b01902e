"""A typed event bus, services, and plugins that can always be unloaded. It knows nothing of models.

To use it, read `events`, `context`, `plugin` and `service`. To see how it works, read `state` and
`lifecycle`. Imports run down this list:

    kernel, service            open_kernel, and the base class for services
    runtimes                   asyncio plugins and hosts
    context                    Context and Kernel
    plugin                     Plugin
    waiting, foresight         waiting for plugins and at gates
    lifecycle                  the state machine
    bus, registry, effects     listeners, services and cleanups
    tasks                      a plugin's tasks, and calls into it
    state, nursery             the records that all of the above share
    manifest                   what a plugin asks for
    checking, converter        its config
    events, config, errors
"""

from snaffle.kernel.checking import convert, structure_config
from snaffle.kernel.config import ConfigText, FieldError, Keys
from snaffle.kernel.context import Context, Kernel
from snaffle.kernel.effects import Effect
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
from snaffle.kernel.events import Collect, Emit, Event, Failure, Gate, Next, Parallel, Serial, Waterfall
from snaffle.kernel.kernel import Setup, open_kernel
from snaffle.kernel.manifest import Key, Manifest, Target, key_name, manifest_of
from snaffle.kernel.plugin import Plugin, StateChanged
from snaffle.kernel.service import Service
from snaffle.kernel.state import Handle, State
from snaffle.kernel.tasks import Task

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
    "Setup",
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
