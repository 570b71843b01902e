"""The contract for running a plugin in a process of its own. `open_harness` provides it."""

from collections.abc import Collection
from typing import Any, Literal, Protocol

import attrs

from snaffle.kernel import Context, Target
from snaffle.kernel.tree import Program
from snaffle.services.agents import Agent

Kind = Literal["tool", "section", "command", "policy", "service"]
"""What a plugin in a process can register. `service` also covers using the services of other plugins."""


@attrs.frozen
class Verdict:
    """What the lifecycle checker found. A plugin with no `problems` has passed."""

    problems: tuple[str, ...] = ()
    steps: tuple[str, ...] = ()
    """The shortest sequence that shows them. It is empty if the plugin could not be loaded at all."""


class Processes(Protocol):
    """Makes plugins that run other plugins in child processes, as for a row with `process`.

    program = Program(path, process=Process(sandbox=True), texts={path: approved_source})
    plugin = agent.ctx.plugin(processes.stand_in(program, kinds=["tool"], agent=agent), name=path.stem)
    await plugin.ready()
    """

    def stand_in(
        self,
        program: Program,
        *,
        kinds: Collection[Kind] | None = None,
        agent: Agent | None = None,
        timeout: float = 60.0,
    ) -> Target:
        """Return a plugin that starts `program` when it is mounted, and ends it when it is unloaded.

        If `kinds` is given, it fails as soon as it registers anything else. With an `agent`, its tools are
        that agent's alone, and its sandbox is that of the agent's commands, whichever mode they come to have.
        It fails if its start takes more than `timeout` seconds.
        """

    async def check(
        self, ctx: Context, program: Program, *, agent: Agent | None = None, **options: Any
    ) -> Verdict:
        """Run `check_plugin` on `program`, wholly inside such a process as `stand_in` would give it.

        `options` are those keywords of `check_plugin` that are plain data. Cancelling it kills the process.
        """
