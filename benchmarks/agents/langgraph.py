"""LangGraph's agent loop, which its docs build with `langchain.agents.create_agent`."""

import asyncio
import uuid

from langchain.agents import create_agent
from langchain_core.messages import AIMessageChunk
from langchain_openai import ChatOpenAI

from benchmarks.agents import FUNCTIONS, OnText, base_url, log_file, measure
from benchmarks.workloads import INSTRUCTIONS, MAX_STEPS

model = ChatOpenAI(model="x", base_url=base_url(), api_key="none")
agent = create_agent(model, FUNCTIONS, system_prompt=INSTRUCTIONS)


async def turn(prompt: str, on_text: OnText) -> str:
    answer = ""
    async for mode, data in agent.astream(
        {"messages": [{"role": "user", "content": prompt}]},
        {"recursion_limit": 2 * MAX_STEPS, "configurable": {"thread_id": str(uuid.uuid4())}},
        stream_mode=["messages", "updates"],
        durability="sync" if agent.checkpointer else None,  # Each step is saved before the next starts.
    ):
        if mode == "messages" and isinstance(data[0], AIMessageChunk):
            on_text(data[0].content)
        elif mode == "updates" and "model" in data:
            answer = data["model"]["messages"][-1].content
    return answer


async def measure_with_log(path: str) -> None:
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async with AsyncSqliteSaver.from_conn_string(path) as agent.checkpointer:
        await measure(turn)


asyncio.run(measure_with_log(path) if (path := log_file()) else measure(turn))
