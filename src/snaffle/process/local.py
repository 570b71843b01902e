"""The `Processes` service. It imports the rest only when a plugin is to run in a process."""

from collections.abc import Collection
from typing import Any

from snaffle.kernel import Context, Target
from snaffle.kernel.tree import Program
from snaffle.services.agents import Agent
from snaffle.services.processes import Kind, Verdict


class LocalProcesses:
    """Implements `Processes` on this machine: `Tree(kernel, stand_in=LocalProcesses().stand_in)`."""

    def stand_in(
        self,
        program: Program,
        *,
        kinds: Collection[Kind] | None = None,
        agent: Agent | None = None,
        timeout: float = 60.0,
    ) -> Target:
        """Return a plugin that runs `program`."""
        from snaffle.process.stand_in import StandIn, keeps_no_gate
        from snaffle.services.sandbox import Sandbox
        from snaffle.services.shell import Shell

        async def apply(ctx: Context) -> None:
            await StandIn(ctx, program, kinds, agent, timeout).mount()

        async def apply_confined(ctx: Context, shell: Shell | None, sandbox: Sandbox | None) -> None:
            await apply(ctx)  # It names those two so as to restart with them.

        target: Any = apply_confined if program.process.sandbox else apply
        target.keeps_no_gate = program.import_only or keeps_no_gate(kinds)
        return target  # type: ignore[no-any-return]

    async def check(
        self, ctx: Context, program: Program, *, agent: Agent | None = None, **options: Any
    ) -> Verdict:
        """Run the lifecycle checker on `program`, in a process."""
        from snaffle.process.checking import check

        return await check(ctx, program, agent, options)
