"""Many prompts, each in a session of its own. The logs hold the progress, so a batch can always be rerun."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import attrs
import msgspec
import trio

from snaffle.batch.copies import copy_workspace
from snaffle.batch.results import Result, Results, row_of
from snaffle.batch.tasks import Task
from snaffle.batch.verdicts import judge
from snaffle.cluster.turn import Turn, TurnFailed
from snaffle.harness import Harness
from snaffle.kernel import SnaffleError
from snaffle.services.agents import Reply
from snaffle.services.host import Host
from snaffle.services.log import (
    AssistantMessage,
    PromptSnapshot,
    SessionEvent,
    ToolCalled,
    TurnEnd,
    TurnStart,
)
from snaffle.services.sandbox import Sandbox
from snaffle.support.tracebacks import describe


@attrs.frozen(kw_only=True)
class Runner:
    """Where a batch's turns are taken, in this process or on workers, and with what defaults."""

    take: Callable[[Turn], Awaitable[Reply]]
    model: str | None
    """For tasks that name none. None leaves it to the workers."""
    max_steps: int | None
    folder: Path
    """The task file's."""
    own_files: Collection[Path] = ()
    """The tasks and the results. They hold the answers, so no copy of a workspace has them."""
    harness: Harness | None = None
    """With workers there is none, and so there are no logs in reach, no copies and no checks."""

    async def run(self, task: Task, session: str) -> dict[str, Any]:
        """Take a task's turn, and return its row. A failure has one too, with what it used."""
        model, max_steps = task.model or self.model, task.max_steps or self.max_steps
        started, workspace = trio.current_time(), None
        try:
            workspace = await self._workspace(task, session)
            turn = Turn(session, "task", task.prompt, model, max_steps, output_schema=task.output_schema)
            reply = await self.take(attrs.evolve(turn, workspace=workspace, timeout=task.timeout))
        except Exception as error:
            reply = error.reply if isinstance(error, TurnFailed) else Reply("", "error", describe(error))
            reply = attrs.evolve(reply, detail=self.harness.mask(reply.detail)) if self.harness else reply
        # An earlier run may have taken some or all of the turn, on whatever model. The log knows.
        events = await self.log(session)
        duration = _duration(events) if events else trio.current_time() - started
        row = row_of(task, session, reply, _model(events) or model, duration)
        return row | {"workspace": workspace} if workspace else row

    async def log(self, session: str) -> Sequence[SessionEvent]:
        """Return a session's events, or none if it is out of reach, has been deleted or was never made."""
        try:
            return await self.harness.sessions.read(session) if self.harness else ()
        except SnaffleError:
            return ()

    async def _workspace(self, task: Task, session: str) -> str | None:
        folder = task.folder(self.folder)
        if task.copy and self.harness:
            # The sandbox hides the home folder from a task, all but its own workspace.
            host, sandbox = self.harness.kernel.get(Host), self.harness.kernel.find(Sandbox)
            source, folder = folder or host.workspace, host.home / "copies" / session
            hidden = [host.home, *(sandbox.secrets(source) if sandbox else ())]
            await copy_workspace(source, folder, hidden, {*self.own_files, folder.parent})
        return str(folder) if folder else None


def _model(events: Sequence[SessionEvent]) -> str | None:
    return next((event.model for event in reversed(events) if isinstance(event, PromptSnapshot)), None)


def _duration(events: Sequence[SessionEvent]) -> float:
    """Add up the turns' seconds. One that a crash cut short is ended much later, so its last step counts."""
    total = last = 0.0
    for event in events:
        ends = isinstance(event, TurnEnd) and event.reason != "interrupted"
        if isinstance(event, TurnStart):
            last = event.time
        elif last and (ends or isinstance(event, AssistantMessage | ToolCalled)):
            total, last = total + event.time - last, 0.0 if ends else event.time
    return total


async def other_models(tasks: Sequence[Task], results: Results, runner: Runner) -> Counter[str]:
    """Count, by model, the results that a rerun would keep although it asks for another model."""
    found: Counter[str] = Counter()
    for task in tasks:
        result = results.ended.get(results.session(task))
        if result and result.final and runner.model and not task.model:
            # A line from an earlier release names no model.
            model = result.model or _model(await runner.log(result.session))
            if model and not _same_model(model, runner.model):
                found[model] += 1
    return found


def _same_model(one: str, other: str) -> bool:
    """On workers a model is known only as it was typed, which may be a provider's name alone."""
    return one in (other, other.partition("/")[0]) or other == one.partition("/")[0]


async def run_all(
    tasks: Sequence[Task],
    results: Results,
    runner: Runner,
    concurrency: int,
    on_end: Callable[[Task, dict[str, Any]], None],
) -> None:
    """Run the tasks, `concurrency` at a time, and add each result as it comes."""
    waiting = iter(tasks)

    async def work() -> None:
        for task in waiting:
            await trio.lowlevel.checkpoint()
            if not (row := results.row(task)):
                row = await runner.run(task, results.session(task))
                if task.check:  # A check may be cut short, and a task that timed out must not go on then.
                    results.add(row)
            row |= await judge(task, msgspec.convert(row, Result), runner.harness)
            results.add(row)
            on_end(task, row)

    async with trio.open_nursery() as nursery:
        for _ in range(min(concurrency, len(tasks))):
            nursery.start_soon(work)
