"""The built-in slash commands."""

from snaffle.kernel import Context
from snaffle.kernel.tree import Tree
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.llm import Llm


def apply(ctx: Context, commands: Commands, llm: Llm, tree: Tree) -> None:
    """Register `/help`, `/model` and `/plugins`."""

    async def help(agent: Agent, argument: str) -> str:
        return _columns([(f"/{command.name}", command.help) for command in commands.list()])

    async def model(agent: Agent, argument: str) -> str:
        if argument:
            agent.model = llm.resolve(argument)
            return f"The model is now {agent.model}."
        states = [(provider.name, provider.lacks() or "ready") for provider in llm.providers()]
        return f"The model is {agent.model}. To change it: /model PROVIDER/NAME\n\n{_columns(states)}"

    async def plugins(agent: Agent, argument: str) -> str:
        running = tree.plugins
        return _columns(
            [(row.id, running[row.id].state if row.id in running else "disabled") for row in tree.rows]
        )

    commands.register("help", "List the commands.", help)
    commands.register("model", "Show the model, or change it: /model PROVIDER/NAME", model)
    commands.register("plugins", "List the plugins and their states.", plugins)


def _columns(rows: list[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"{name:{width}}  {text}" for name, text in rows)
