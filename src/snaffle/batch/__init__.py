"""Many prompts, each in a session of its own. The logs hold the progress, so a batch can always be rerun."""

from collections.abc import Awaitable, Callable, Sequence

import trio

from snaffle.batch.results import Results
from snaffle.batch.tasks import Task
from snaffle.cluster.turn import Turn
from snaffle.services.agents import Reply
from snaffle.support.tracebacks import describe

Take = Callable[[Turn], Awaitable[Reply]]


async def run_all(
    tasks: Sequence[Task],
    results: Results,
    take: Take,
    concurrency: int,
    on_end: Callable[[Task, Reply], None],
) -> None:
    waiting = iter(tasks)

    async def work() -> None:
        for task in waiting:
            await trio.lowlevel.checkpoint()
            try:
                reply = await take(
                    Turn(results.session(task), "task", task.prompt, task.model, task.max_steps)
                )
            except Exception as error:
                reply = Reply("", "error", describe(error))
            results.add(task, reply)
            on_end(task, reply)

    async with trio.open_nursery() as nursery:
        for _ in range(min(concurrency, len(tasks))):
            nursery.start_soon(work)
