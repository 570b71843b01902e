"""Giving a task to a subagent from inside a tool."""

from collections.abc import Callable
from typing import TypedDict, Unpack

import trio

from snaffle.services.agents import Agent, AgentOptions, Agents
from snaffle.services.log import ToolCalled
from snaffle.services.tools import Call, Pause, ToolError

BRIEFING = "Another agent gave you this task. It sees only your last message, so put all it needs in that."


class Report(TypedDict):
    """What a subagent hands back: its session's id and its last message."""

    session: str
    text: str


async def delegate(
    agents: Agents,
    call: Call,
    prompt: str,
    prepare: Callable[[Agent], object] = lambda child: None,
    **options: Unpack[AgentOptions],
) -> Report:
    """Run `prompt` in a child of the calling agent, once `prepare` has seen that child.

    Raises `ToolError` if the child does not finish. If it pauses, so does the call, and the same
    arguments then resume it.
    """

    def relay(event: object) -> None:
        if isinstance(event, ToolCalled):
            call.progress(f"{event.name}\n")

    if was := call.resumed:
        options["session"] = was.subagent
    child = await agents.open(parent=call.agent, **options)
    try:
        prepare(child)
        if was:
            reply = await child.resume(was.answers, on_event=relay)
        else:
            child.inject(BRIEFING, "subagent")
            reply = await child.run(prompt, on_event=relay)
    finally:
        with trio.CancelScope(shield=True):
            await child.aclose()
    if reply.pending:
        raise Pause(reply.pending, subagent=child.id)
    if reply.reason != "completed":
        why = reply.detail or reply.reason
        raise ToolError(f"The subagent (session {child.id}) did not finish: {why}\n{reply.text}".strip())
    return Report(session=child.id, text=reply.text)
