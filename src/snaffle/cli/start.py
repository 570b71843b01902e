"""What the commands that talk to a model do first."""

import json
from collections.abc import Callable
from typing import IO, Any

import click

from snaffle.cli.terminal import say
from snaffle.harness import Harness
from snaffle.kernel import ConfigError
from snaffle.services.agents import Agent
from snaffle.services.host import Host
from snaffle.services.store import NoSession

MAX_PROMPT = 32 * 2**20


def session_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that choose a session and limit a turn."""
    for option in (
        click.option("--max-steps", type=click.IntRange(1), metavar="N", help="End a turn after N requests."),
        click.option(
            "--continue", "resume", is_flag=True, help="Go on with this workspace's latest session."
        ),
        click.option("--session", metavar="ID", help="Go on with this session. The start of its id will do."),
    ):
        command = option(command)
    return command


def _read_schema(context: click.Context, option: click.Parameter, file: IO[bytes] | None) -> Any:
    if file is None:
        return None
    from snaffle.services.tools import json_shape

    try:
        if len(data := file.read(MAX_PROMPT + 1)) > MAX_PROMPT:
            raise ValueError(f"it is over the limit of {MAX_PROMPT >> 20} MiB")
        if not isinstance(schema := json.loads(data), dict):
            raise ValueError('a schema is an object, such as {"type": "integer"}')
        return json_shape(schema).schema
    except (ValueError, TypeError, RecursionError) as error:
        raise click.BadParameter(f"{file.name} is not a JSON Schema: {error}.") from None


output_schema_option = click.option(
    "--output-schema",
    type=click.File("rb"),
    callback=_read_schema,
    metavar="FILE",
    help="Answer with JSON that fits this JSON Schema.",
)


def decode_prompt(data: bytes) -> str:
    """Turn what was read from stdin into a prompt, or refuse it if it is too long."""
    if len(data) > MAX_PROMPT:
        raise ConfigError(f"The prompt is over the limit of {MAX_PROMPT >> 20} MiB.")
    return decode_text(data, "The prompt on stdin").replace("\r\n", "\n").rstrip("\n")


def decode_text(data: bytes, what: str) -> str:
    """Decode UTF-8, with or without a byte order mark. `what` names the input in the error."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{what} is not UTF-8 (at byte {error.start}).") from None


def announce_plugins(harness: Harness) -> None:
    """Name the plugins that the user's patches have added."""
    if rows := [row.id for row in harness.tree.user_rows() if not row.disabled]:
        say(f"plugins: {', '.join(rows)}", dim=True)


async def open_agent(
    harness: Harness, session: str | None, resume: bool, max_steps: int | None = None
) -> Agent:
    """Open a new session, the one named, or this workspace's latest, and say what is in use."""
    if session and resume:
        raise ConfigError("Give --session or --continue, not both.")
    if resume:
        workspace = harness.kernel.get(Host).workspace
        if (session := await harness.sessions.latest(workspace)) is None:
            raise ConfigError(f"There is no session to continue in {workspace}.")
    announce_plugins(harness)
    try:
        agent = await harness.agent(session=session, max_steps=max_steps)
    except NoSession:
        agent = await harness.agent(session=await harness.sessions.resolve(session), max_steps=max_steps)
    say(f"model: {agent.model}\nsession: {agent.id}", dim=True)
    return agent
