"""`snaffle batch`: a file of prompts, run here or on the workers."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from snaffle.batch import Runner, other_models, run_all
from snaffle.batch.results import is_results, open_results
from snaffle.batch.summary import totals
from snaffle.batch.tasks import MAX_REPEATS, Task, TaskFile, read_tasks
from snaffle.cli.compare import as_text
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import DONE, FAILED, run_command
from snaffle.cli.start import announce_plugins, output_schema_option
from snaffle.cli.terminal import one_line, say
from snaffle.harness import build_tree, find_home
from snaffle.kernel import ConfigError, open_kernel
from snaffle.kernel.tree.variables import expand
from snaffle.services.llm import Llm

_SHOWN = 100
"""Bad lines. A file with more is no task file."""


@click.command("batch")
@click.argument("tasks", metavar="TASKS.jsonl")
@click.option("--results", "-o", metavar="FILE", help="Default: TASKS.results.jsonl.")
@click.option(
    "--concurrency", "-j", type=click.IntRange(1), default=8, metavar="N", help="Tasks at a time: 8."
)
@click.option("--max-steps", type=click.IntRange(1), metavar="N", help="Requests to the model for a task.")
@click.option("--copy", is_flag=True, help="Give each task a fresh copy of its workspace.")
@click.option(
    "--timeout", type=click.FloatRange(0, 1e9, min_open=True), metavar="SECONDS", help="For a task."
)
@click.option(
    "--repeats", type=click.IntRange(1, MAX_REPEATS), default=1, metavar="N", help="Runs of each task: 1."
)
@click.option("--mix-models", is_flag=True, help="Keep the results that another model gave, and do the rest.")
@click.option("--temporal", metavar="HOST:PORT", help="Run on the workers of this Temporal server.")
@click.option("--queue", default="snaffle", metavar="NAME", help="The workers' task queue: snaffle.")
@output_schema_option
@common_options
def command(
    options: Options,
    tasks: str,
    results: str | None,
    concurrency: int,
    max_steps: int | None,
    copy: bool,
    timeout: float | None,
    repeats: int,
    mix_models: bool,
    temporal: str | None,
    queue: str,
    output_schema: dict[str, Any] | None,
) -> None:
    """Run each line, such as {"id": "a", "prompt": "Hello."}, in a session of its own.

    Run it again to finish what is left. The status is 1 if a line is bad or a task does not complete
    or pass.
    """
    if tasks == "-" or results == "-" or (not results and Path(tasks).is_fifo()):
        raise click.UsageError("A rerun needs files. For a pipe, give /dev/stdin and --results FILE.")
    if temporal == "":  # As from a variable that is not set. The tasks must not run here instead.
        raise click.UsageError("--temporal is empty. Give it HOST:PORT.")
    source = click.get_current_context().get_parameter_source
    for name in ("patches", "profile", "base_url", "workspace") if temporal else ("queue",):
        if source(name) is not click.core.ParameterSource.DEFAULT:
            option = name.removesuffix("es").replace("_", "-")
            raise click.UsageError(
                f"Give --{option} to the workers." if temporal else "--queue needs --temporal."
            )

    path = Path(results or f"{tasks.removesuffix('.jsonl')}.results.jsonl")
    folder = Path(tasks).absolute().parent if Path(tasks).is_file() and tasks != "/dev/stdin" else Path.cwd()

    def read() -> TaskFile:
        found = _read(tasks)
        if output_schema is not None:
            found.tasks = [task.answering(output_schema) for task in found.tasks]
        found.tasks = [run for task in found.tasks for run in task.runs(copy, timeout, repeats)]
        return found

    async def run(found: TaskFile, runner: Runner) -> int:
        return await _run(tasks, found, path, runner, concurrency, mix_models)

    async def here() -> int:
        found = read()
        own_files, judged = _own_files(tasks, path), any(task.criteria for task in found.tasks)
        async with options.open(overrides=await _hiding(options, own_files) if judged else ()) as harness:
            announce_plugins(harness)
            has_bash = any(listing.tool.name == "bash" for listing in harness.tools.list())
            if not has_bash and (task := next((task for task in found.tasks if task.check), None)):
                raise ConfigError(
                    f'{tasks}:{task.line}: "check" needs the bash tool, of the default profile.'
                )
            needs_default = not all(task.model for task in found.tasks)
            runner = Runner(
                take=lambda turn: turn.take(harness),
                model=harness.kernel.get(Llm).resolve() if needs_default else None,
                max_steps=max_steps,
                folder=folder,
                own_files=own_files,
                harness=harness,
            )
            return await run(found, runner)

    if not temporal:
        run_command(here)

    from snaffle import aio
    from snaffle.cli.worker import run_on_asyncio

    async def on_workers() -> int:
        from snaffle.cluster.temporal import connect, has_workers, run_turn

        found = read()
        if task := next((task for task in found.tasks if task.copy or task.check), None):
            raise ConfigError(f"{tasks}:{task.line}: workers make no copies and run no checks. Run it here.")
        client = await connect(temporal)
        if not await has_workers(client, queue):
            say(f"Waiting for a worker on the queue {queue}. `snaffle worker` starts one.", fg="yellow")

        async def under_trio(_: object) -> int:
            take = partial(aio.on_host(run_turn), client, queue=queue)
            return await run(
                found, Runner(take=take, model=options.model, max_steps=max_steps, folder=folder)
            )

        async with aio.open_kernel() as kernel:
            return await kernel.call(under_trio)

    run_on_asyncio(on_workers)


def _own_files(tasks: str, results: Path) -> set[Path]:
    """Return the task file, and the results of this run and of others that are beside them."""
    results = results.resolve()
    others = [file for file in results.parent.glob("*.jsonl*") if file.is_file() and is_results(file)]
    return {Path(tasks).resolve(), results, results.with_name(f".{results.name}.lock"), *others}


async def _hiding(options: Options, files: set[Path]) -> list[dict[str, Any]]:
    """Return the override that has the sandbox hide these files, beside those that the user has named."""
    async with open_kernel() as kernel:
        rows = build_tree(kernel, find_home(), options.profile, options.patches, None, None).read()
    for row in rows:
        if row.name == "snaffle.plugins.workspace.sandbox":
            named = expand(dict(row.config), row.origin.at("config")).get("hidden") or []
            if isinstance(named, list):  # Anything else is refused when the row loads.
                more = sorted(str(file) for file in files if file.is_file() or not file.exists())
                return [{"id": row.id, "config": {"hidden": [*named, *more]}}]
    return []


def _read(path: str) -> TaskFile:
    found = read_tasks(path)
    for line, problem in found.problems[:_SHOWN]:
        say(f"{path}:{line}: {problem}", fg="red")
    if len(found.problems) > _SHOWN:
        say(f"… and {len(found.problems) - _SHOWN} more bad lines.", fg="red")
    if found.ignored:
        say(f"Ignoring these keys: {one_line(', '.join(found.ignored))}", dim=True)
    if not found.tasks:
        raise ConfigError(f'{path} has no task. Write one a line, such as {{"prompt": "Hello."}}.')
    return found


async def _run(
    source: str, found: TaskFile, path: Path, runner: Runner, concurrency: int, mix_models: bool
) -> int:
    total = len(found.tasks)
    with open_results(path) as results:
        if not mix_models and (others := await other_models(found.tasks, results, runner)):
            raise ConfigError(
                f"{path} has results from {' and '.join(others)}, and this run is for {runner.model}."
                " To run every task on it, name a new file with --results. To keep those results and do"
                " only the rest, add --mix-models."
            )
        left, edited = results.start(found.tasks)
        if runner.model and not all(task.model for task in left):
            say(f"model: {runner.model}", dim=True)
        if not left:
            say("Every task already has a result, so nothing was run.", dim=True)
        if edited:
            say(f"Edited tasks: {edited}. Their earlier results have moved to {results.old}.")
        for task in found.tasks:
            if (end := results.ended.get(results.session(task))) and end.reason != "completed":
                say(
                    f"{source}:{task.line}: skipped, as it ended in {end.reason}."
                    " To run it afresh, give it a new id.",
                    fg="yellow",
                )
        try:
            with _progress(total, total - len(left)) as advance:

                def on_end(task: Task, row: dict[str, Any]) -> None:
                    if row["reason"] != "completed":
                        say(f"{source}:{task.line}: {row['detail'] or row['reason']}", fg="red")
                    elif row["verdict_detail"]:
                        say(f"{source}:{task.line}: {one_line(row['verdict_detail'])}", fg="red")
                    advance()

                await run_all(left, results, runner, concurrency, on_end)
        finally:
            results.rewrite(found.tasks)
            ended = [end for task in found.tasks if (end := results.ended.get(results.session(task)))]
            reasons, judged = [end.reason for end in ended], [end for end in ended if end.criteria]
            if judged:
                say(as_text(totals({str(path): ended})))
            done = reasons.count("completed")
            paused = reasons.count("paused")
            rest = {"paused": paused, "failed": len(reasons) - done - paused}
            rest |= {"left": total - len(reasons), "bad": len(found.problems)}
            counts = "".join(f", {count} {what}" for what, count in rest.items() if count)
            say(f"{done} of {total} completed{counts}. Results: {path}")
        for model, count in (await other_models(found.tasks, results, runner)).items():
            say(f"{count} of them came from {model}, in an earlier run.", fg="yellow")
    passed = all(end.verdict == "pass" for end in judged)
    return DONE if done == total and passed and not found.problems else FAILED


@contextlib.contextmanager
def _progress(total: int, done: int) -> Iterator[Callable[[], None]]:
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        row = bar.add_task("", total=total, completed=done)
        yield lambda: bar.advance(row)
