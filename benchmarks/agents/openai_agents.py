import asyncio
import uuid

from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    Runner,
    SQLiteSession,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from openai.types.responses import ResponseTextDeltaEvent

from benchmarks.agents import FUNCTIONS, OnText, base_url, log_file, measure
from benchmarks.workloads import INSTRUCTIONS, MAX_STEPS

set_tracing_disabled(True)
agent = Agent(
    name="agent",
    model=OpenAIChatCompletionsModel("x", AsyncOpenAI(base_url=base_url(), api_key="none")),
    tools=[function_tool(function) for function in FUNCTIONS],
    instructions=INSTRUCTIONS,
)


async def turn(prompt: str, on_text: OnText) -> str:
    session = SQLiteSession(str(uuid.uuid4()), path) if (path := log_file()) else None
    result = Runner.run_streamed(agent, prompt, max_turns=MAX_STEPS, session=session)
    async for event in result.stream_events():
        if event.type == "raw_response_event" and isinstance(event.data, ResponseTextDeltaEvent):
            on_text(event.data.delta)
    if session:
        session.close()
    return result.final_output


asyncio.run(measure(turn))
