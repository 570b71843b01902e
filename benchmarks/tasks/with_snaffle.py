"""Snaffle as it comes: the default profile, with nobody to approve anything."""

import tempfile
from argparse import Namespace
from pathlib import Path

import trio

from snaffle import open_harness
from snaffle.services.content import ToolCall, text_of
from snaffle.services.log import AssistantMessage, ToolResult, UserMessage


def attempt(prompt: str, folder: Path, options: Namespace, transcript: list[str]) -> str:
    """Run one turn, note what happens in `transcript`, and return the answer."""

    def note(event: object) -> None:
        if isinstance(event, AssistantMessage):
            calls = [f"{b.name} {b.arguments}" for b in event.content if isinstance(b, ToolCall)]
            transcript.extend(f"model: {text}" for text in (text_of(event.content), *calls) if text)
        elif isinstance(event, ToolResult | UserMessage):
            transcript.append(f"{getattr(event, 'name', 'user')}: {text_of(event.content)}")

    async def turn(home: str) -> str:
        body = {"id": "providers", "config": {options.model.partition("/")[0]: {"body": options.body}}}
        async with open_harness(
            model=options.model,
            base_url=options.base_url,
            workspace=folder,
            home=home,
            overrides=[body] if options.body else [],
        ) as harness:
            agent = await harness.agent(max_steps=options.max_steps)
            return (await agent.run(prompt, on_event=note)).text

    with tempfile.TemporaryDirectory() as home:
        return trio.run(turn, home)
