import asyncio
import uuid

from agno.agent import Agent, RunContentEvent, RunOutput
from agno.models.openai.like import OpenAILike

from benchmarks.agents import FUNCTIONS, OnText, base_url, log_file, measure
from benchmarks.workloads import INSTRUCTIONS

db = None
if path := log_file():
    from agno.db.sqlite import SqliteDb

    db = SqliteDb(db_file=path)
model = OpenAILike(id="x", base_url=base_url())
agent = Agent(model=model, tools=FUNCTIONS, instructions=INSTRUCTIONS, db=db, telemetry=False)


async def turn(prompt: str, on_text: OnText) -> str:
    answer = ""
    async for event in agent.arun(prompt, session_id=str(uuid.uuid4()), stream=True, yield_run_output=True):
        if isinstance(event, RunContentEvent) and event.content:
            on_text(event.content)
        elif isinstance(event, RunOutput):
            answer = event.content
    return answer


asyncio.run(measure(turn))
