"""The built-in slash commands."""

import msgspec

from snaffle.kernel import Context, SnaffleError
from snaffle.kernel.tree import Tree
from snaffle.services.agents import Agent
from snaffle.services.commands import Commands
from snaffle.services.jobs import Job, Jobs
from snaffle.services.llm import Llm


def apply(ctx: Context, commands: Commands, llm: Llm, tree: Tree) -> None:
    """Register `/help`, `/model`, `/jobs` and `/plugins`."""

    async def help(agent: Agent, argument: str) -> str:
        return _columns([(f"/{command.name}", command.help) for command in commands.list()])

    async def model(agent: Agent, argument: str) -> str:
        if argument:
            agent.model = llm.resolve(argument)
            if (logged := agent.session.history.snapshot) and logged.model != agent.model:
                # A session is resumed with the model that its log names last.
                agent.session.append(msgspec.structs.replace(logged, model=agent.model), ctx.name)
                await agent.session.flush(sync=True)
            return f"The model is now {agent.model}."
        states = [(provider.name, provider.lacks() or "ready") for provider in llm.providers()]
        return f"The model is {agent.model}. To change it: /model PROVIDER/NAME\n\n{_columns(states)}"

    async def jobs(agent: Agent, argument: str) -> str:
        known = service.of(agent) if (service := ctx.find(Jobs)) else ()
        running = [job for job in known if job.state == "running"]
        match argument.split():
            case []:
                return _columns([(job.id, f"{job.state:7}  {_about(job)}") for job in known]) or "No jobs."
            case ["stop" | "kill", name]:
                if not (
                    chosen := [job for job in running if name == "all" or job.id in (name, f"job-{name}")]
                ):
                    raise SnaffleError("No such job is running. /jobs lists them.")
                for job in chosen:
                    await job.kill()
                names = ", ".join(job.id for job in chosen)
                agent.inject(f"The user stopped {names}.", ctx.name)
                return f"Stopped {names}."
        raise SnaffleError("Use /jobs, /jobs stop ID or /jobs stop all.")

    async def plugins(agent: Agent, argument: str) -> str:
        running = tree.plugins
        return _columns(
            [(row.id, running[row.id].state if row.id in running else "disabled") for row in tree.rows]
        )

    commands.register("help", "List the commands.", help)
    commands.register("jobs", "List the background jobs, or stop one: /jobs stop ID", jobs, fallback=True)
    commands.register("model", "Show the model, or change it: /model PROVIDER/NAME", model)
    commands.register("plugins", "List the plugins and their states.", plugins)


def _about(job: Job) -> str:
    arguments = job.call.arguments
    words = " ".join(" ".join(each for each in arguments.values() if isinstance(each, str)).split())
    return job.call.trace.mask(f"{job.call.name} {words}")[:200]


def _columns(rows: list[tuple[str, str]]) -> str:
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"{name:{width}}  {text}" for name, text in rows)
