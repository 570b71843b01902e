"""Turns the costs of all runs into ratios, and those into Markdown."""

import os
import platform
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from benchmarks.peers import PEERS
from benchmarks.runs import Cost
from benchmarks.workloads import AGENT, DURABLE, GOALS, INSTALLED_MB_GOAL, KERNEL, WORKLOADS, Goal

_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "KB": 1e3, "MB": 1e6, "%": 0.01}


class Results(TypedDict):
    """What `--save` writes."""

    machine: str
    rounds: int
    peers: dict[str, dict[str, Any]]
    costs: dict[str, dict[str, list[Cost]]]
    """By workload, then by peer, one a round."""
    failures: list[str]


class Ratio(NamedTuple):
    goal: Goal
    rival: str
    median: float
    low: float
    high: float

    @property
    def title(self) -> str:
        return WORKLOADS[self.goal.workload].title + (f" ({self.goal.note})" if self.goal.note else "")

    @property
    def met(self) -> bool:
        """Whether every round reached the goal."""
        return self.low >= self.goal.factor


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {platform.system()}, "
        f"{platform.python_implementation()} {platform.python_version()}. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def _median(costs: list[Cost], metric: str) -> float:
    return statistics.median(cost[metric] for cost in costs)


def ratio(results: Results, goal: Goal) -> Ratio | None:
    """Compare with the best rival round by round, so that a slow minute slows both sides."""
    costs = results["costs"].get(goal.workload, {})
    rivals = [name for name in costs if (name in goal.rivals if goal.rivals else PEERS[name].rival)]
    if not rivals or goal.subject not in costs:
        return None
    best = min(rivals, key=lambda name: _median(costs[name], goal.metric))
    pairs = zip(costs[best], costs[goal.subject], strict=False)
    each = [theirs[goal.metric] / ours[goal.metric] for theirs, ours in pairs]
    return Ratio(goal, best, statistics.median(each), min(each), max(each))


def ratios(results: Results) -> list[Ratio]:
    return [found for goal in GOALS if (found := ratio(results, goal))]


def figure(value: float) -> str:
    """Round to three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def verdict(goal: str, met: bool) -> str:
    return f"{goal}: {'met' if met else '**missed**'}"


def _table(heading: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    found = list(rows)
    return f"### {heading}\n\n{table(columns, found)}\n" if found else ""


def _goal_rows(results: Results) -> Iterator[list[str]]:
    for found in ratios(results):
        wall = ratio(results, found.goal._replace(metric="wall", rivals=(found.rival,)))
        yield [
            found.title,
            found.rival,
            f"{figure(found.median)}×",
            f"{figure(found.low)} to {figure(found.high)}" if found.low < found.high else "",
            f"{found.goal.factor:g}×",
            "met" if found.met else "**missed**",
            f"{figure(wall.median)}×" if wall and found.goal.metric == "cpu" else "",
        ]


def _cost_table(heading: str, results: Results, workloads: Iterable[str]) -> str:
    ran = {name: results["costs"][name] for name in workloads if name in results["costs"]}
    peers = [peer for peer in PEERS if any(peer in costs for costs in ran.values())]
    rows = []
    for name, costs in ran.items():
        workload = WORKLOADS[name]
        lines = [(workload.title, "heap" if name == "memory" else "cpu", workload.unit, workload.per)]
        if name in AGENT:
            lines.append(("… wall time", "wall", workload.unit, workload.per))
        if any(goal.workload == name and goal.metric == "rss" for goal in GOALS):
            lines.append(("… peak memory", "rss", "MB", 1))
        if name == "steps-200":
            lines.append(("… requests that extend the one before", "extended", "%", 1))
        for title, metric, unit, per in lines:
            cells = {peer: figure(_median(runs, metric) / per / _UNITS[unit]) for peer, runs in costs.items()}
            rows.append([f"{title}, {unit}", *(cells.get(peer, "") for peer in peers)])
    return _table(heading, ["Workload", *peers], rows)


def _size_rows(results: Results) -> Iterator[list[str]]:
    for name, peer in results["peers"].items():
        size, compiled = (peer[key] / _UNITS["MB"] for key in ("bytes", "compiled_bytes"))
        goal = verdict(f"under {INSTALLED_MB_GOAL} MB", size < INSTALLED_MB_GOAL) if name == "snaffle" else ""
        yield [name, peer["version"], figure(size), figure(compiled), goal]


def markdown(results: Results) -> str:
    columns = ["Workload", "Against", "Ratio", "Spread", "Goal", "Result", "Wall-time ratio"]
    sizes = ["Peer", "Version", "MB", "MB with bytecode", "Goal"]
    return (
        _table("Goals", columns, _goal_rows(results))
        + _cost_table("Agent loop", results, [name for name in AGENT if name != DURABLE])
        + _cost_table("Agent loop, with every peer keeping a log", results, [DURABLE])
        + _cost_table("Kernel", results, KERNEL)
        + _table("Versions and installed size", sizes, _size_rows(results))
        + "".join(f"Failed: {failure}\n\n" for failure in results["failures"])
        + f"Rounds: {results['rounds']}.\n"
    )
