"""The checker's stage for a plugin of an agent: a harness with a scripted model."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from snaffle.harness import open_harness
from snaffle.kernel import SnaffleError
from snaffle.services.agents import Agent, AgentOpened
from snaffle.services.approval import Answer, ApprovalRequest
from snaffle.services.content import ToolCall, text_of
from snaffle.services.log import ToolResult
from snaffle.testing.model import ScriptedModel
from snaffle.testing.stage import EXERCISE, Setting, Stage


@asynccontextmanager
async def open_harness_stage(
    profile: str, calls: Sequence[ToolCall], setting: Setting, folder: Path
) -> AsyncIterator[Stage]:
    """Run a harness in `folder`. Its actions are a plain turn, a turn for each call, and the exercise."""
    model = ScriptedModel()
    agents: list[Agent] = []
    (workspace := folder / "workspace").mkdir()

    async def turn(call: ToolCall | None) -> None:
        events: list[object] = []
        model.script[:] = [call or "Done.", *["Done."] * 100]  # The tool may ask the model too.
        await (await harness.agent()).run("Hello.", on_event=events.append)
        for event in events:
            if isinstance(event, ToolResult) and event.is_error:  # Or a mistyped call would check nothing.
                raise SnaffleError(f"an error result: {text_of(event.content)}")

    async def close_agents() -> None:
        while agents:
            await agents.pop().aclose()

    async with open_harness(
        profile=profile,
        plugins=[model, *setting.plugins],
        patches=setting.patches,
        overrides=setting.overrides,
        model=model.name,
        home=folder / "home",
        workspace=workspace,
        on_notice=lambda notice: None,
    ) as harness:
        harness.kernel.on(AgentOpened, lambda event: agents.append(event.agent))
        harness.kernel.on(ApprovalRequest, lambda event: Answer("once"))
        actions: dict[str, Callable[[], Awaitable[object]]] = {"run a turn": partial(turn, None)}
        actions |= {f"call {call.name} {call.arguments}": partial(turn, call) for call in calls}
        if setting.exercise:
            actions[EXERCISE] = partial(setting.exercise, harness)
        yield Stage(harness.kernel, harness.tree, actions, close_agents, harness.mask)
