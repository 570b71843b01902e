"""The table of what a plugin in a process can register, and the two smallest entries in it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs

from snaffle.kernel import Context, Handle, Service
from snaffle.process.ends import Outlet, Remote, RemoteAgent
from snaffle.process.names import Name
from snaffle.process.policies import mount_listener
from snaffle.process.services import mount_service
from snaffle.process.tools import ChildTools, ToolOffer, mount_tool

if TYPE_CHECKING:
    from snaffle.services.agents import Agent
    from snaffle.services.commands import Commands
    from snaffle.services.processes import Kind
    from snaffle.services.prompt import Prompt


@attrs.frozen
class Crossing:
    """One kind of registration."""

    kind: Kind
    """The word by which a host allows it."""
    body: Any
    """The type of what the child says about one."""
    mount: Callable[[Remote, Context, Any, str, Any], Handle]
    """Registers it in the host. It gets the host's `service`, the offer's id and its body."""
    service: str | None = None
    """The full name of the service that it is registered with. A child imports only those that it uses."""
    in_child: Callable[[Context, Outlet], Service] | None = None
    """What the plugin gets as that service."""


class _ChildPrompt(Service):
    def __init__(self, ctx: Context, outlet: Outlet) -> None:
        super().__init__(ctx)
        self._outlet = outlet

    def section(self, name: str, text: Any, *, order: int = 0) -> Handle:
        fixed, functions = (None, {"": (text, RemoteAgent)}) if callable(text) else (text, {})
        return self._outlet.offer(self.owner, "section", name, (name, fixed, order), functions)


def _mount_section(remote: Remote, ctx: Context, prompt: Prompt, id: str, body: Any) -> Handle:
    name, fixed, order = body
    if fixed is not None:
        return prompt.section(name, fixed, order=order)
    from snaffle.services.agents import PreStep  # A child has no need of that module.

    latest: weakref.WeakKeyDictionary[Agent, str | None] = weakref.WeakKeyDictionary()

    async def fetch(event: PreStep) -> None:
        agent = event.agent
        latest[agent] = await remote.ask_briefly(id, RemoteAgent.of(agent), str | None, latest.get(agent))

    def withdraw() -> None:
        section.undo()
        listener.undo()

    section, listener = prompt.section(name, latest.get, order=order), ctx.on(PreStep, fetch)
    return ctx.register(withdraw, "section's function", name)


class _ChildCommands(Service):
    def __init__(self, ctx: Context, outlet: Outlet) -> None:
        super().__init__(ctx)
        self._outlet = outlet

    def register(self, name: str, help: str, run: Callable[..., Any], *, fallback: bool = False) -> Handle:
        owner = self.owner

        async def serve(line: tuple[RemoteAgent, str]) -> Any:
            with owner.call(f"command /{name}"):
                return await run(*line)

        return self._outlet.offer(
            owner, "command", name, (name, help, fallback), {"": (serve, tuple[RemoteAgent, str])}
        )


def _mount_command(
    remote: Remote, _: Context, commands: Commands, id: str, body: tuple[str, str, bool]
) -> Handle:
    async def run(agent: Agent, argument: str) -> Any:
        return await remote.ask(id, (RemoteAgent.of(agent), argument), str)

    name, help, fallback = body
    return commands.register(name, help, run, fallback=fallback)


CROSSINGS = {
    "tool": Crossing("tool", ToolOffer, mount_tool, "snaffle.services.tools.service.Tools", ChildTools),
    "section": Crossing(
        "section", tuple[str, str | None, int], _mount_section, "snaffle.services.prompt.Prompt", _ChildPrompt
    ),
    "command": Crossing(
        "command", tuple[str, str, bool], _mount_command, "snaffle.services.commands.Commands", _ChildCommands
    ),
    "listener": Crossing("policy", str, mount_listener),
    "service": Crossing("service", Name, mount_service),
}
HOST = "snaffle.services.host.Host"
"""It crosses as its two paths."""


def crossing_for(key: Name) -> Crossing | None:
    """Return the crossing whose service this is."""
    return next((each for each in CROSSINGS.values() if each.service == key.full), None)
