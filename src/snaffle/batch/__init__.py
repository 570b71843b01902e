"""Many prompts, each in a session of its own. The logs hold the progress, so a batch can always be rerun."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from snaffle.batch.results import Results
from snaffle.batch.tasks import Task
from snaffle.cluster.turn import Turn, TurnFailed
from snaffle.services.agents import Reply
from snaffle.support.tracebacks import describe


@attrs.frozen(kw_only=True)
class Runner:
    """Where a batch's turns are taken, in this process or on workers, and with what defaults."""

    take: Callable[[Turn], Awaitable[Reply]]
    model: str | None
    """For tasks that name none. None leaves it to the workers."""
    max_steps: int | None
    logged_model: Callable[[str], Awaitable[str | None]] | None = None
    """Reads a session's model from its log, where the logs are in reach."""
    mask: Callable[[str], str] = str
    """Takes secrets out of an error's text."""

    async def run(self, task: Task, session: str) -> Reply:
        """Take a task's turn. A failure is a reply too, with the steps and tokens that it used."""
        model, max_steps = task.model or self.model, task.max_steps or self.max_steps
        turn = Turn(session, "task", task.prompt, model, max_steps, output_schema=task.output_schema)
        try:
            return await self.take(turn)
        except Exception as error:
            reply = error.reply if isinstance(error, TurnFailed) else Reply("", "error", describe(error))
            return attrs.evolve(reply, detail=self.mask(reply.detail))


async def other_models(tasks: Sequence[Task], results: Results, runner: Runner) -> Counter[str]:
    """Count, by model, the results that a rerun would keep although it asks for another model."""
    found: Counter[str] = Counter()
    for task in tasks:
        result = results.ended.get(results.session(task))
        if result and result.final and runner.model and not task.model:
            # A line from an earlier release names no model.
            model = result.model or (runner.logged_model and await runner.logged_model(result.session))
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
    on_end: Callable[[Task, Reply], None],
) -> None:
    """Run the tasks, `concurrency` at a time, and add each result as it comes."""
    waiting = iter(tasks)

    async def work() -> None:
        for task in waiting:
            await trio.lowlevel.checkpoint()
            reply = await runner.run(task, session := results.session(task))
            # A turn that an earlier run finished is repeated from its log, whatever model we ask for.
            logged = results.resumed and runner.logged_model and await runner.logged_model(session)
            results.add(task, reply, logged or task.model or runner.model)
            on_end(task, reply)

    async with trio.open_nursery() as nursery:
        for _ in range(min(concurrency, len(tasks))):
            nursery.start_soon(work)
