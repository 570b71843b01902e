"""The plugin trees that patches start from. Listeners run in the order of their rows."""

from snaffle.kernel.tree import Row


def _yielding(id: str, name: str, disabled: bool = False) -> Row:
    """Make a row whose id a user's patch may already use. This one then becomes `builtin-ID`."""
    return Row(id, name, disabled=disabled, spare_id=f"builtin-{id}")


INTERACTIVE = ("steering", "undo")
"""The rows that chat and the web UI enable, as a person there types while the agent works."""

_SPINE = (
    Row("credentials", "snaffle.plugins.core.credentials"),
    Row("session-store", "snaffle.plugins.jsonl_store"),
    Row("sessions", "snaffle.plugins.core.sessions"),
    Row("llm", "snaffle.plugins.core.llm"),
    Row("approval", "snaffle.plugins.core.approval"),
    Row("jobs", "snaffle.plugins.core.jobs"),
    _yielding("tool-registry", "snaffle.plugins.core.tool_registry"),
    Row("tools", "snaffle.plugins.core.tools"),
    Row("prompt", "snaffle.plugins.core.prompt"),
    Row("agent-loop", "snaffle.plugins.core.loop"),
    _yielding("roles", "snaffle.plugins.core.roles"),
    _yielding("agents", "snaffle.plugins.core.agents"),
    Row("commands", "snaffle.plugins.core.commands"),
    Row("slash", "snaffle.plugins.core.slash"),
    _yielding("meter", "snaffle.plugins.core.meter"),
)

_MODELS = (
    Row("model", "snaffle.plugins.models.default_model"),
    Row("providers", "snaffle.plugins.models.providers"),
    Row("local", "snaffle.plugins.models.local"),
    _yielding("replies", "snaffle.plugins.models.replies"),
    Row("retry", "snaffle.plugins.models.retry"),
    _yielding("budget", "snaffle.plugins.policies.budget"),  # First: a spent budget buys no summary.
    Row("compaction", "snaffle.plugins.models.compaction"),
)

_UPKEEP = (
    Row("watchdog", "snaffle.plugins.core.watchdog"),
    Row("hot-reload", "snaffle.plugins.core.hot_reload", disabled=True),  # Long-running commands enable it.
)

# A timeout bounds all retries together. Results go up these rows, so they are masked before they are cut.
_POLICIES = (
    Row("permissions", "snaffle.plugins.policies.permissions"),
    _yielding("steering", "snaffle.plugins.policies.steering", disabled=True),
    Row("timeouts", "snaffle.plugins.policies.timeouts"),
    Row("tool-retry", "snaffle.plugins.policies.tool_retry"),
    Row("result-limits", "snaffle.plugins.policies.result_limits"),
    Row("secrets", "snaffle.plugins.policies.secret_masking"),
    Row("repeated-failures", "snaffle.plugins.policies.repeated_failures"),
    _yielding("repeated-results", "snaffle.plugins.policies.repeated_results"),
    Row("job-tools", "snaffle.plugins.core.job_tools"),
    _yielding("tool-search", "snaffle.plugins.context.tool_search"),
)

_WORKSPACE = (
    _yielding("modes", "snaffle.plugins.policies.modes"),  # First, so that a refusal names plan mode.
    Row("fs", "snaffle.plugins.workspace.fs"),
    Row("shell", "snaffle.plugins.workspace.shell"),
    Row("sandbox", "snaffle.plugins.workspace.sandbox"),
    Row("files", "snaffle.plugins.workspace.files"),
    Row("search", "snaffle.plugins.workspace.search"),
    Row("bash", "snaffle.plugins.workspace.bash"),
    _yielding("web-fetch", "snaffle.plugins.context.web_fetch"),
    Row("todo", "snaffle.plugins.context.todo"),
    Row("ask-user", "snaffle.plugins.context.ask_user"),
    Row("subagent", "snaffle.plugins.context.subagent"),
    Row("agents-md", "snaffle.plugins.context.agents_md"),
    Row("skills", "snaffle.plugins.context.skills"),
    _yielding("mentions", "snaffle.plugins.context.mentions"),
)

# Before the policies, so that a snapshot does not count towards a tool's timeout.
_UNDO = _yielding("undo", "snaffle.plugins.workspace.undo", disabled=True)

_MINIMAL = (*_SPINE, *_MODELS, *_UPKEEP, *_POLICIES)

PROFILES = {"minimal": _MINIMAL, "default": (*_SPINE, *_MODELS, *_UPKEEP, _UNDO, *_POLICIES, *_WORKSPACE)}
