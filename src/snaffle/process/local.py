"""The `Processes` service. It imports the rest only when a plugin is to run in a process."""

from collections.abc import Collection

from snaffle.kernel import Context, Target
from snaffle.kernel.tree import Program
from snaffle.services.agents import Agent
from snaffle.services.processes import Kind


class LocalProcesses:
    """Implements `Processes` on this machine: `Tree(kernel, stand_in=LocalProcesses().stand_in)`."""

    def stand_in(
        self, program: Program, *, kinds: Collection[Kind] | None = None, agent: Agent | None = None
    ) -> Target:
        """Return a plugin that runs `program`."""
        from snaffle.process.running import confined, unconfined
        from snaffle.process.stand_in import StandIn
        from snaffle.services.sandbox import Sandbox
        from snaffle.services.shell import Shell

        async def apply(ctx: Context) -> None:
            await StandIn(ctx, program, unconfined(ctx, program), kinds, agent).mount()

        async def apply_confined(ctx: Context, shell: Shell | None, sandbox: Sandbox | None) -> None:
            await StandIn(ctx, program, confined(program, shell, sandbox, agent), kinds, agent).mount()

        return apply_confined if program.process.sandbox else apply
