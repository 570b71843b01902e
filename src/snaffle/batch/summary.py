"""Tables that compare the results of runs."""

import statistics
from collections.abc import Mapping, Sequence

from snaffle.batch.results import Result

Table = list[list[str]]
"""Rows of cells, of which the first is the header."""


def totals(runs: Mapping[str, Sequence[Result]]) -> Table:
    """Return a row for each model of each run."""
    table = [["run", "model", "completed", "passed", "median time", "tokens", "cost"]]
    for run, results in runs.items():
        for model in dict.fromkeys(result.model for result in results):
            own = [result for result in results if result.model == model]
            times = [result.duration for result in own if result.duration is not None]
            costs = [result.cost for result in own if result.cost is not None]
            table.append([
                run,
                model or "-",
                f"{sum(result.reason == 'completed' for result in own)}/{len(own)}",
                _passed(own),
                f"{statistics.median(times):.1f} s" if times else "-",
                f"{sum(result.usage.input + result.usage.output for result in own):,}",
                f"${sum(costs):.4f}" if len(costs) == len(own) else "-",
            ])  # fmt: skip
    return table


def differences(runs: Mapping[str, Sequence[Result]]) -> Table:
    """Return a row for each task that passed more often in one run than in another."""
    tasks: dict[tuple[bool, str], dict[str, list[Result]]] = {}
    for run, results in runs.items():
        for result in results:
            if result.criteria:
                key = result.id is None, result.prompt if result.id is None else str(result.id)
                tasks.setdefault(key, {}).setdefault(run, []).append(result)
    table = [["task", *runs]]
    for (_, name), by_run in tasks.items():
        if len({statistics.mean(each.verdict == "pass" for each in own) for own in by_run.values()}) > 1:
            table.append([name, *(_passed(by_run.get(run, ())) for run in runs)])
    return table


def _passed(results: Sequence[Result]) -> str:
    """A task that broke off counts as not passed, so that a run cannot gain by failing."""
    passes = [result.verdict == "pass" for result in results if result.criteria]
    return f"{sum(passes)}/{len(passes)} ({sum(passes) / len(passes):.0%})" if passes else "-"
