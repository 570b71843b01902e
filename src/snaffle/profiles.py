"""The plugin trees that patches start from. Listeners run in the order of their rows."""

from snaffle.kernel.tree import Row

_SPINE = (
    Row("credentials", "snaffle.services.credentials"),
    Row("session-store", "snaffle.plugins.jsonl_store"),
    Row("sessions", "snaffle.services.sessions"),
    Row("llm", "snaffle.services.llm"),
    Row("approval", "snaffle.services.approval"),
    Row("tools", "snaffle.services.tools"),
    Row("prompt", "snaffle.services.prompt"),
    Row("agent-loop", "snaffle.services.loop"),
    Row("commands", "snaffle.services.commands"),
    Row("slash", "snaffle.plugins.slash"),
)

_MODELS = (
    Row("model", "snaffle.plugins.default_model"),
    Row("providers", "snaffle.plugins.providers"),
    Row("local", "snaffle.plugins.local"),
    Row("retry", "snaffle.plugins.retry"),
)

_UPKEEP = (
    Row("watchdog", "snaffle.plugins.watchdog"),
    Row("hot-reload", "snaffle.plugins.hot_reload", disabled=True),  # Long-running commands enable it.
)

_POLICIES: tuple[Row, ...] = ()

_WORKSPACE: tuple[Row, ...] = ()

_MINIMAL = (*_SPINE, *_MODELS, *_UPKEEP, *_POLICIES)

PROFILES = {"minimal": _MINIMAL, "default": (*_MINIMAL, *_WORKSPACE)}
