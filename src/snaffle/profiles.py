"""The plugin trees that patches start from. Listeners run in the order of their rows."""

from snaffle.kernel.tree import Row

_SPINE = (
    Row("credentials", "snaffle.services.credentials"),
    Row("session-store", "snaffle.plugins.jsonl_store"),
    Row("sessions", "snaffle.services.sessions"),
    Row("llm", "snaffle.services.llm"),
    Row("approval", "snaffle.services.approval"),
    Row("jobs", "snaffle.services.jobs"),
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
    Row("compaction", "snaffle.plugins.compaction"),
)

_UPKEEP = (
    Row("watchdog", "snaffle.plugins.watchdog"),
    Row("hot-reload", "snaffle.plugins.hot_reload", disabled=True),  # Long-running commands enable it.
)

# A timeout bounds all retries together. Results go up these rows, so they are masked before they are cut.
_POLICIES = (
    Row("permissions", "snaffle.plugins.permissions"),
    Row("timeouts", "snaffle.plugins.timeouts"),
    Row("tool-retry", "snaffle.plugins.tool_retry"),
    Row("result-limits", "snaffle.plugins.result_limits"),
    Row("secrets", "snaffle.plugins.secret_masking"),
    Row("repeated-failures", "snaffle.plugins.repeated_failures"),
    Row("job-tools", "snaffle.plugins.job_tools"),
)

_WORKSPACE = (
    Row("fs", "snaffle.plugins.local_fs"),
    Row("shell", "snaffle.plugins.local_shell"),
    Row("sandbox", "snaffle.plugins.sandbox"),
    Row("files", "snaffle.plugins.file_tools"),
    Row("search", "snaffle.plugins.search_tools"),
    Row("bash", "snaffle.plugins.bash"),
    Row("todo", "snaffle.plugins.todo"),
    Row("ask-user", "snaffle.plugins.ask_user"),
    Row("subagent", "snaffle.plugins.subagent"),
    Row("agents-md", "snaffle.plugins.agents_md"),
    Row("skills", "snaffle.plugins.skills"),
)

_MINIMAL = (*_SPINE, *_MODELS, *_UPKEEP, *_POLICIES)

PROFILES = {"minimal": _MINIMAL, "default": (*_MINIMAL, *_WORKSPACE)}
