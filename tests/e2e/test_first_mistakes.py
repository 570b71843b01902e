"""What a newcomer gets wrong in a first program is answered with the cause and the fix, on either loop."""

import asyncio

import pytest
import trio

import snaffle
from snaffle import Context, Llm, SnaffleError, aio
from snaffle.services.llm import Completion, Provider, Stream
from snaffle.testing import ScriptedModel


async def mistakes(open_harness):
    model = ScriptedModel([])
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        async with harness.agent() as agent:
            with pytest.raises(SnaffleError, match="on_event takes a function"):
                await agent.run("Hi.", on_event=3)
            with pytest.raises(TypeError, match=r"async with agent.stream"):
                [event async for event in agent.stream("Hi.")]
            with pytest.raises(TypeError, match=r"async with agent.stream"):
                await agent.stream("Hi.")
            with pytest.raises(TypeError, match=r'"deps" is an option of harness.agent'):
                await agent.run("Hi.", deps=1)
            with pytest.raises(TypeError, match='Did you mean "output"'):
                await agent.run("Hi.", output_type=int)
            assert agent.messages() == []
        with pytest.raises(SnaffleError, match=f"is closed.*session='{agent.id}'"):
            await agent.run("Hi.")
        with pytest.raises(TypeError, match=r'"output" is an option of agent.run'):
            await harness.agent(output=int)
        with pytest.raises(SnaffleError, match="id is a string"):
            await harness.sessions.delete([agent.id])


def test_on_trio():
    trio.run(mistakes, snaffle.open_harness)


def test_on_asyncio():
    asyncio.run(mistakes(aio.open_harness))


def test_middleware_or_an_adapter_that_returns_no_completion_is_told_so():
    async def forgetful(event, next):
        await next(event)

    def middleware(ctx: Context):
        ctx.on(Stream, forgetful)

    class Plain:
        async def stream(self, request, on_chunk):
            return "Hello."

    def provider(llm: Llm):
        llm.register(Provider("plain", Plain()))

    model = ScriptedModel(["Hello."])
    with pytest.raises(SnaffleError, match=r"Middleware of llm/stream must return a Completion.*NoneType"):
        snaffle.ask("Hi.", plugins=[model, middleware], model=model.name)
    with pytest.raises(SnaffleError, match=r"The adapter of plain/x must return a Completion.*str"):
        snaffle.ask("Hi.", plugins=[provider], model="plain/x")
    with pytest.raises(TypeError, match="takes blocks"):
        Completion("Hello.")
