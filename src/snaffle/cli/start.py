"""What the commands that talk to a model do first."""

from snaffle.cli.terminal import say
from snaffle.harness import Harness
from snaffle.kernel import ConfigError
from snaffle.services.agents import Agent
from snaffle.services.host import Host


def announce_plugins(harness: Harness) -> None:
    if rows := [row.id for row in harness.tree.user_rows() if not row.disabled]:
        say(f"plugins: {', '.join(rows)}", dim=True)


async def open_agent(
    harness: Harness, session: str | None, resume: bool, max_steps: int | None = None
) -> Agent:
    """Open a new session, the one named, or this workspace's latest, and say what is in use."""
    if session and resume:
        raise ConfigError("Give --session or --continue, not both.")
    if resume:
        workspace = str(harness.kernel.get(Host).workspace)
        earlier = await harness.sessions.store.list()
        session = next((info.id for info in earlier if info.workspace == workspace and not info.parent), None)
        if session is None:
            raise ConfigError(f"There is no session to continue in {workspace}.")
    announce_plugins(harness)
    agent = await harness.agent(session=session, max_steps=max_steps)
    say(f"model: {agent.model}\nsession: {agent.id}", dim=True)
    return agent
