"""Snaffle under an asyncio host. The tests are sync, as each runs its own asyncio loop."""

import asyncio
import contextvars
import functools
import signal
import threading

import pytest
import trio
import trio.testing

import snaffle
from snaffle import Context, ModelError, Tools, Unloaded, aio, tool
from snaffle.cluster.turn import Turn
from snaffle.services.llm import TextDelta
from snaffle.services.tools import Execute
from snaffle.testing import ScriptedModel, call
from tests import model_server

request_id = contextvars.ContextVar("request_id")


def in_asyncio(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def harness_with(script, *definitions, **options):
    def plugin(tools: Tools):
        for definition in definitions:
            tools.register(definition)

    model = ScriptedModel(script)
    return aio.open_harness(profile="minimal", plugins=[model, plugin], model=model.name, **options)


def results(events):
    return [(event.is_error, event.content[0].text) for event in events if event.type == "tool/result"]


@in_asyncio
async def test_host_tools_and_events_run_on_the_hosts_loop_with_its_context():
    loop, events = asyncio.get_running_loop(), []

    @tool
    @aio.on_host
    async def on_loop(word: str) -> str:
        """Report where it runs."""
        await asyncio.sleep(0)
        return f"{word} {asyncio.get_running_loop() is loop} {request_id.get()} {snaffle.current_call().name}"

    @tool
    async def on_trio() -> str:
        """Report where it runs."""
        await trio.sleep(0)
        return request_id.get()

    def on_event(event):
        assert asyncio.get_running_loop() is loop
        events.append(event)

    async with harness_with(
        [call("on_loop", word="hi"), call("on_trio"), "Done."], on_loop, on_trio
    ) as harness:
        agent = await harness.agent()
        request_id.set("r7")
        reply = await agent.run("Go.", on_event=on_event)
    assert reply.text == "Done."
    assert results(events) == [(False, "hi True r7 on_loop"), (False, "r7")]
    assert (events[0].type, events[-1].type) == ("turn/start", "turn/end")


@in_asyncio
async def test_quick_text_reaches_the_host_while_the_model_is_silent_and_before_a_tool_runs():
    hold, shown = model_server.Hold(), []
    words = [f"w{index} " for index in range(2000)]

    async def look() -> str:
        """Say what the host has been shown."""
        return str("".join(shown) == "".join(words * 2))

    def on_event(event):
        if isinstance(event, TextDelta):
            shown.append(event.text)
            if "".join(shown) == "".join(words):
                hold.release()

    first = model_server.Reply([*words, hold, *words], [model_server.call("look")])
    with model_server.ModelServer([first, lambda request: request.tool_results[0]]) as server:
        options = {"profile": "minimal", "model": "compatible/x", "base_url": server.url}
        async with aio.open_harness(**options) as harness, harness.agent(tools=[look]) as agent:
            reply = await asyncio.wait_for(agent.run("Go.", on_event=on_event), 60)
    assert reply.text == "True"


@pytest.mark.parametrize("how", ["cancel", "stop", "leave the stream", "close the harness"])
@in_asyncio
async def test_ending_a_turn_cancels_a_host_tool_and_awaits_its_cleanup(how):
    started, log = asyncio.Event(), []

    @tool
    @aio.on_host
    async def wait() -> str:
        """Wait."""
        try:
            started.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            log.append("cleaned")

    async with harness_with([call("wait"), "Again."], wait) as harness:
        agent = await harness.agent()
        if how == "leave the stream":
            async with agent.stream("Go."):
                await started.wait()
        else:
            turn = asyncio.create_task(agent.run("Go."))
            await started.wait()
        if how == "cancel":
            turn.cancel()
            await asyncio.sleep(0)
            turn.cancel()
            with pytest.raises(asyncio.CancelledError):
                await turn
        elif how == "stop":
            await agent.stop()
            assert (await turn).reason == "stopped"
        if how != "close the harness":
            assert log == ["cleaned"]
            assert (await agent.run("Once more.")).text == "Again."
    assert log == ["cleaned"]
    if how == "close the harness":
        with pytest.raises(Unloaded):
            await turn


@in_asyncio
async def test_errors_cross_as_themselves():
    def broken():
        raise KeyError("setup")

    with pytest.raises(KeyError, match="setup"):
        async with aio.open_harness(profile="minimal", plugins=[broken]):
            pytest.fail("opened")

    async with harness_with([ModelError("no luck"), ModelError("no luck"), "Unheard."]) as harness:
        agent = await harness.agent()
        with pytest.raises(ModelError, match="no luck"):
            await agent.run("Go.")
        with pytest.raises(ModelError, match="no luck"):
            async with agent.stream("Go.") as events:
                async for event in events:
                    last = event
        assert last.reason == "error"
        with pytest.raises(ZeroDivisionError):
            await agent.run("Go.", on_event=lambda event: 1 / 0)
    with pytest.raises(Unloaded, match="closed"):
        await agent.run("Too late.")


@pytest.mark.parametrize("when", ["opening", "open"])
@in_asyncio
async def test_cancelling_the_host_unloads_everything_and_ends_the_thread(when):
    reached, log, threads = threading.Event(), [], set(threading.enumerate())

    async def plugin(ctx: Context):
        async def clean():
            await trio.sleep(0.02)
            log.append("cleaned")

        ctx.defer(clean)
        if when == "opening":
            reached.set()
            await trio.sleep_forever()

    async def host():
        async with aio.open_harness(profile="minimal", plugins=[plugin]):
            reached.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(host())
    await asyncio.to_thread(reached.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["cleaned"]
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "snaffle"]


@in_asyncio
async def test_two_kernels_coexist_and_a_blocked_one_stalls_neither_the_host_nor_the_other():
    handler, release = signal.getsignal(signal.SIGINT), threading.Event()

    def provider(ctx: Context):
        ctx.provide(int, 7)

    async with aio.open_kernel() as first, aio.open_kernel() as second:
        blocked = asyncio.create_task(first.load(lambda: release.wait()))
        plugin = await second.load(provider)
        assert await second.call(lambda kernel: kernel.get(int)) == 7
        await plugin.unload()
        assert plugin.state == "removed"
        assert not blocked.done()
        release.set()
        assert (await blocked).state == "active"
        assert signal.getsignal(signal.SIGINT) is handler


async def test_a_host_function_runs_under_plain_trio_and_leaves_no_thread():
    assert await aio.on_host(asyncio.sleep)(0.001, "slept") == "slept"
    assert "snaffle asyncio" not in [thread.name for thread in threading.enumerate()]


@in_asyncio
async def test_a_reader_that_falls_behind_holds_up_the_next_step():
    @tool
    async def again() -> str:
        """Do nothing."""
        return "ok"

    async with harness_with(lambda request: ["word " * 300, call("again")], again) as harness:
        agent = await harness.agent(max_steps=20)
        async with agent.stream("Go.", key="k") as events:
            await anext(events)
            await harness.call(lambda _: trio.testing.wait_all_tasks_blocked(0.3))
            assert agent.busy
            rest = [event async for event in events]
        assert (rest[-1].reason, agent.last_reply.steps) == ("step-limit", 20)
        assert "".join(event.text for event in rest if event.type == "chunk/text") == "word " * 6000


async def test_a_host_function_can_be_middleware_and_gets_other_arguments_as_they_are():
    @aio.on_host
    async def middleware(event, next):
        await event.call.agent.session.flush()
        return await next(event)

    @aio.on_host
    async def type_of(value):
        return type(value)

    model, events = ScriptedModel([call("ping"), "Done."]), []
    async with snaffle.open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        harness.kernel.on(Execute, middleware)
        agent = await harness.agent(tools=[tool(name="ping", description="Ping.")(lambda: "pong")])
        await agent.run("Go.", on_event=events.append)
        assert results(events) == [(False, "pong")]
        assert await type_of(asyncio.Queue()) is asyncio.Queue
        assert await type_of(Turn("s", "k", "Hi")) is Turn
