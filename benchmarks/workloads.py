"""The work that every peer does, and the goals that Snaffle is held to.

Each peer's environment imports this, so it uses only the standard library, and little of that.
"""

from typing import NamedTuple

TOOLS = 20
TOOL_SUMMARY = "Look up a record in one table."
TOOL_RESULT = "<" + "record " * 146 + ">"  # 1,024 bytes, none of which JSON escapes
INSTRUCTIONS = "You are a careful assistant. Use the tools."
MAX_STEPS = 5000
STAMP = "@" * 20
"""In a paced answer, the server puts its `time.monotonic()` in place of this."""


class AgentWorkload(NamedTuple):
    """`turns` turns in a row, each in `sessions` new sessions at once."""

    title: str
    calls: int
    """Tool calls in a turn, one a step. The answer follows."""
    chunks: int = 10
    """Pieces that the answer comes in."""
    gap: float = 0.0
    """Seconds between chunks."""
    hold: float = 0.0
    """Seconds before each reply."""
    sessions: int = 1
    turns: int = 1
    unit: str = "s"
    per: int = 1
    """What the run's time is divided by."""
    word: str = "w"
    """What each piece of the answer starts with."""
    padding: int = 0
    """Characters added to each call's key, which stream four at a time."""
    result: int = 0
    """Characters added to each tool result. This and the rest are for Snaffle alone."""
    tools: int = TOOLS
    plugins: int = 0
    tls: bool = False

    def pieces(self) -> list[str]:
        return [f"{self.word}{index} " for index in range(self.chunks - 1)] + ["done."]


class KernelWorkload(NamedTuple):
    title: str
    per: int
    """Operations in a run."""
    hits: int
    """Calls of listeners, setups and cleanups that one operation must make."""
    width: int = 1
    """Listeners or dependents."""
    unit: str = "µs"


class Traffic(NamedTuple):
    """What the server has seen of a run."""

    requests: int
    follow_ups: int
    """Requests after the first of their turn, in a comparison that has one session at a time."""
    extensions: int
    """Those of them that start with the whole of the request before."""


WARM_UP = "warm-up"
COLD_START = "cold-start"
DURABLE = "durable"
"""The workload in which the peers keep a log on disk too."""

AGENT = {
    "steps-20": AgentWorkload("20-step turn, a step", calls=20, turns=5, unit="ms", per=100),
    "steps-200": AgentWorkload("200-step turn, a step", calls=200, unit="ms", per=200),
    "burst": AgentWorkload("20,000 chunks at once, each", calls=0, chunks=20_000, unit="µs", per=20_000),
    "paced": AgentWorkload(
        "1,000 chunks 2 ms apart, each", calls=0, chunks=1000, gap=0.002, unit="µs", per=1000
    ),
    "sessions": AgentWorkload("200 sessions of 5 steps", calls=5, hold=0.05, sessions=200),
    COLD_START: AgentWorkload("Process start to first answer", calls=1),
    DURABLE: AgentWorkload("20-step turn, all with a log, a step", calls=20, turns=5, unit="ms", per=100),
}

GROWTH = 4
_WIDE = {
    "steps": (500, lambda n: AgentWorkload(f"A turn of {n:,} steps", calls=n)),
    "tools": (1000, lambda n: AgentWorkload(f"{n:,} tools, 20 steps", calls=20, tools=n)),
    "plugins": (10_000, lambda n: AgentWorkload(f"{n:,} plugins, 20 steps", calls=20, plugins=n)),
    "arguments": (250, lambda n: AgentWorkload(f"{n:,} KB of arguments", calls=1, padding=n * 1000)),
    "result": (50, lambda n: AgentWorkload(f"A result of {n} MB", calls=1, result=n * 10**6)),
    "sessions": (500, lambda n: AgentWorkload(f"{n:,} sessions of 5 steps", calls=5, hold=0.05, sessions=n)),
    "chinese": (
        25_000,
        lambda n: AgentWorkload(f"Chinese: {n:,} chunks", calls=1, chunks=n, word="马衔铁", result=n * 10),
    ),
    "tls": (125, lambda n: AgentWorkload(f"TLS: {n:,} steps", calls=n, tls=True)),
}
WIDE = {
    f"{name}-{label}": make(size * factor)
    for name, (size, make) in _WIDE.items()
    for label, factor in (("small", 1), ("large", GROWTH))
}

SCRIPTS = {
    **AGENT,
    **WIDE,
    WARM_UP: AgentWorkload("Before the clock starts", calls=2),
    "stamped": AgentWorkload("An answer that says when it was sent", 0, chunks=2000, gap=0.005, word=STAMP),
    "soak": AgentWorkload("A short turn", calls=5, hold=0.01, chunks=50),
}

KERNEL = {
    "emit": KernelWorkload("Emit to 10 listeners", per=50_000, hits=10, width=10),
    "waterfall": KernelWorkload("Async waterfall of 5", per=10_000, hits=6, width=5),
    "load": KernelWorkload("Load and unload a plugin", per=2000, hits=2),
    "task": KernelWorkload("Load and unload a plugin with a running task", per=1000, hits=2),
    "swap": KernelWorkload("Swap a service under 1,000 dependents", per=3, hits=2000, width=1000, unit="ms"),
    "memory": KernelWorkload("Memory a plugin", per=1000, hits=2, unit="KB"),
}

WORKLOADS: dict[str, AgentWorkload | KernelWorkload] = {**AGENT, **KERNEL}


class Goal(NamedTuple):
    """The best of `rivals` (by default, of all peers) costs at least `factor` times what `subject` does."""

    workload: str
    factor: float
    metric: str = "cpu"
    rivals: tuple[str, ...] = ()
    subject: str = "snaffle"
    note: str = ""


_ON_TRIO = {"steps-20": 4, "steps-200": 10, "burst": 5, "paced": 2, "sessions": 5, COLD_START: 4}

GOALS = (
    Goal("steps-20", 3.5),
    Goal("steps-200", 9),
    Goal("burst", 5),
    Goal("paced", 2),
    Goal("sessions", 4),
    Goal("sessions", 2, "rss", note="peak memory"),
    Goal(COLD_START, 4),
    Goal(DURABLE, 10, rivals=("langgraph-sqlite",)),
    *(Goal(name, factor, subject="snaffle-trio", note="trio") for name, factor in _ON_TRIO.items()),
    Goal(COLD_START, 4, subject="snaffle-run", note="snaffle run"),
    Goal("emit", 1),
    Goal("waterfall", 1, rivals=("cordis",), note="against Node"),
    Goal("waterfall", 3, rivals=("deepseek-cordis",), note="against Python"),
    Goal("load", 2),
    Goal("task", 2),
    Goal("swap", 2),
    Goal("memory", 2, "heap"),
)
INSTALLED_MB_GOAL = 60


def prompt(script: str) -> str:
    """Return the user's message, which tells the server what to play."""
    return f"Follow the script [{script}]."
