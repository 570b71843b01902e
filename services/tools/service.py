"""The contract for the `tools` service, through which plugins offer tools and agents call them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import attrs

from snaffle.kernel import Handle
from snaffle.services.content import ToolCall
from snaffle.services.log import ToolResult, ToolSchema
from snaffle.services.tools.call import Call
from snaffle.services.tools.definition import Tool

if TYPE_CHECKING:
    from snaffle.services.agents import Agent
    from snaffle.services.approval import Answer

ToolChoice = Callable[["Agent", tuple[ToolSchema, ...]], tuple[ToolSchema, ...]]
"""Gets the tools that an agent would be offered at its next step, and returns those to offer."""


@attrs.frozen
class Listing:
    """A registered tool, as `Tools.list` describes it."""

    tool: Tool
    owner: str
    """The name of the plugin that registered it."""
    hidden: str | None
    """Why the agent cannot call it, or None if it can."""
    schema: ToolSchema
    fallback: bool = False
    """Whether it would give way to another tool of its name."""


class Tools(Protocol):
    """Registers tools, and runs each call of one past the policies.

        def apply(tools: Tools) -> None:
            tools.register(greet)

    What a plugin registers here ends when that plugin is unloaded. The tools themselves are kept in the
    `ToolRegistry`, so either service can be replaced without the other.
    """

    def register(
        self,
        definition: Tool,
        *,
        agent: Agent | None = None,
        unneeded: Callable[[Agent | None], str | None] | None = None,
        fallback: bool = False,
    ) -> Handle:
        """Offer a tool to every agent, or to `agent` alone. Raises `PluginError` for a faulty one.

        `unneeded` is for a helper that only gives an agent its own results, as `job_output` does. It is
        hidden while the function returns a reason, and restrictions do not apply to it.

        A shared tool that is a `fallback` gives way wherever another tool has its name, and returns when
        that one goes.
        """

    def restrict(self, agent: Agent, names: Iterable[str]) -> Handle:
        """Hide all other tools from `agent` and its descendants. The caller then counts as a policy."""

    def narrow(self, choose: ToolChoice, *, order: int = 0) -> Handle:
        """Let `choose` leave tools out of each step's offer, until the calling plugin is unloaded.

        What is left out can still be called: to forbid a tool, use `restrict`. Choices are made by
        `order`, and then as they were added. A step is quick if the tuple stays the same object.
        """

    def narrowed(self, agent: Agent, offered: tuple[ToolSchema, ...]) -> tuple[ToolSchema, ...]:
        """Return what the choices given to `narrow` leave of a step's offer."""

    def guard(self, check: Callable[[Call], Awaitable[str | None] | str | None]) -> Handle:
        """Add a last check of every call. `check(call)`, sync or async, returns a reason to deny, or None."""

    def schemas(self, agent: Agent | None = None) -> tuple[ToolSchema, ...]:
        """Return what the model is offered: sorted by name, and the same object until that changes."""

    def has_background(self, agent: Agent | None = None) -> bool:
        """Say whether `agent` is offered a tool that takes `run_in_background`."""

    async def call(self, name: str, arguments: dict[str, Any], agent: Agent | None = None) -> ToolResult:
        """Run one tool past all the policies, with no model and no log. `value` is never left out."""

    async def call_nested(self, parent: Call, name: str, arguments: dict[str, Any]) -> ToolResult:
        """From the running tool of `parent`, call another of its agent's tools, past all the policies.

            result = await tools.call_nested(call, "read", {"path": "notes.md"})

        It is logged under law 20 with `parent`'s id, and the model never sees it. A denial or a failure is
        a result with `is_error`, and `value` is never left out. Several may be awaited at once: tools that
        are not `parallel` still run alone. Such a call cannot be put off, so `later` denies it.
        """

    async def run_calls(
        self, calls: Sequence[ToolCall], agent: Agent, answers: Mapping[str, Answer | str] | None = None
    ) -> Sequence[ToolResult]:
        """Run the calls of a model's reply, log them to `agent.session`, and return their results in order.

        This keeps law 20 for any loop. A call's start is on disk before its tool runs, and every call gets
        exactly one `tool/result`, even if this is cancelled or raises because the log cannot be stored. The
        last result is stored by the caller's next `flush`.

        A call that is put off gets a `tool/pause` in place of its result, as do those that must run after it.
        Given again with `answers`, by the ids in `history.pending`, it starts over from the first policy.
        """

    def list(self, agent: Agent | None = None) -> Sequence[Listing]:
        """Return every registered tool in order of name, whether or not `agent` can call it."""
