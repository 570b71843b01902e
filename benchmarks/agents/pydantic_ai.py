import asyncio

from pydantic_ai import (
    Agent,
    AgentRunResultEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    UsageLimits,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.agents import FUNCTIONS, OnText, base_url, measure
from benchmarks.workloads import INSTRUCTIONS, MAX_STEPS

model = OpenAIChatModel("x", provider=OpenAIProvider(base_url=base_url(), api_key="none"))
agent = Agent(model, name="agent", tools=FUNCTIONS, instructions=INSTRUCTIONS)


async def turn(prompt: str, on_text: OnText) -> str:
    answer = ""
    async with agent.run_stream_events(prompt, usage_limits=UsageLimits(request_limit=MAX_STEPS)) as events:
        async for event in events:
            match event:
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    on_text(text)
                case PartStartEvent(part=TextPart(content=text)):
                    on_text(text)
                case AgentRunResultEvent(result=result):
                    answer = result.output
    return answer


asyncio.run(measure(turn))
