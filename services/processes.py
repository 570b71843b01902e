"""The contract for running a plugin in a process of its own. `open_harness` provides it."""

from collections.abc import Collection
from typing import Literal, Protocol

from snaffle.kernel import Target
from snaffle.kernel.tree import Program
from snaffle.services.agents import Agent

Kind = Literal["tool", "section", "command", "policy", "service"]
"""What a plugin in a process can register. `service` also covers using the services of other plugins."""


class Processes(Protocol):
    """Makes plugins that run other plugins in child processes, as for a row with `process`.

    program = Program(path, process=Process(sandbox=True), texts={path: approved_source})
    plugin = agent.ctx.plugin(processes.stand_in(program, kinds=["tool"], agent=agent), name=path.stem)
    await plugin.ready()
    """

    def stand_in(
        self, program: Program, *, kinds: Collection[Kind] | None = None, agent: Agent | None = None
    ) -> Target:
        """Return a plugin that starts `program` when it is mounted, and ends it when it is unloaded.

        If `kinds` is given, it fails as soon as it registers anything else. With an `agent`, its tools are
        that agent's alone, and its sandbox is that of the agent's commands.
        """
