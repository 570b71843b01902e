"""Has the lifecycle checker run inside a plugin's process. `snaffle.testing.inside` is the other end."""

from typing import Any

import trio

from snaffle.kernel import Context
from snaffle.kernel.tree import Program
from snaffle.process.ends import Start
from snaffle.process.link import Lost
from snaffle.process.running import Running, launcher, on_new_rights
from snaffle.services.agents import Agent
from snaffle.services.processes import Verdict


async def check(ctx: Context, program: Program, agent: Agent | None, options: dict[str, Any]) -> Verdict:
    """Start a process, and ask it for its verdict. One that ends before it has answered has failed."""
    launch = launcher(ctx, program, agent, "snaffle.testing.inside")
    process = Running(ctx, launch, program.process.memory, quiet=True)
    watch = on_new_rights(ctx, agent, process.kill)
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(process.run)
            try:
                verdict: Verdict = await process.link.ask(
                    "check", (Start.of("plugin", program), options), Verdict
                )
            except Lost:
                verdict = Verdict((str(process.refusal or process.fate),))
            except Exception as error:
                verdict = Verdict((str(error),))
            nursery.cancel_scope.cancel()
    finally:
        watch.undo()
    return verdict
