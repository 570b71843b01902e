"""Turns and steps: stopping, steering, queueing, context, limits, and resuming under a key."""

import gc
import json
import tracemalloc
import weakref

import pytest
import trio
import trio.testing

from snaffle import Call, ConfigError, Llm, SnaffleError, Unloaded, tool
from snaffle.services.agents import (
    AgentClosed,
    AgentOpened,
    PreStep,
    StepFailed,
    Streamed,
    TurnEnded,
    TurnStarted,
)
from snaffle.services.content import Text, ToolCall
from snaffle.services.llm import Completion, ModelError, NoModel, Retrying, TextDelta
from snaffle.services.log import (
    AssistantMessage,
    PromptSnapshot,
    ToolCalled,
    ToolResult,
    TurnEnd,
    Usage,
    UserMessage,
)
from snaffle.testing import ScriptedModel, call
from tests import model_server
from tests.agent_rig import assert_sound, of, scripted, texts
from tests.model_server import Hold, ModelServer, Reply, history_fault
from tests.plugins.models.test_sdk_types import ADAPTERS


@tool
async def echo(text: str) -> str:
    """Return the text."""
    return text


@tool
async def stop(call: Call) -> str:
    """Stop the turn, as a user would while this runs."""
    call.agent.stop()
    await trio.sleep_forever()


def stopping_at(agent, text):
    return lambda event: event == TextDelta(text) and agent.stop()


def assert_every_provider_accepts(request):
    chat, messages, responses = (json.loads(adapter.body(request)) for adapter in ADAPTERS.values())
    assert history_fault(chat["messages"]) is None
    assert chat["messages"][-1]["role"] != "assistant"
    calls = []
    for message in messages["messages"]:
        assert message["content"] and all(block.get("text", ".").strip() for block in message["content"])
        assert [block["tool_use_id"] for block in message["content"][: len(calls)]] == calls
        calls = [block["id"] for block in message["content"] if block["type"] == "tool_use"]
    assert messages["messages"][0]["role"] == messages["messages"][-1]["role"] == "user"
    kinds = [item.get("type") for item in responses["input"]]
    assert kinds.count("function_call") == kinds.count("function_call_output")


class Stalling(ScriptedModel):
    """Sends these chunks in place of its first reply, and then waits."""

    def __init__(self, chunks, script=()):
        super().__init__(script)
        self.chunks, self.stalled = chunks, trio.Event()

    async def stream(self, request, on_chunk):
        if self.stalled.is_set():
            return await super().stream(request, on_chunk)
        for chunk in self.chunks:
            on_chunk(chunk)
        self.stalled.set()
        await trio.sleep_forever()


async def run_until_stalled(agent, model, prompt, **options):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: agent.run(prompt, **options))
        await model.stalled.wait()
        nursery.cancel_scope.cancel()


async def test_a_turn_sums_its_steps_and_announces_its_life():
    seen = []
    kinds = (AgentOpened, TurnStarted, PreStep, Streamed, TurnEnded, AgentClosed)
    script = [
        Completion((call("echo", text="a"),), usage=Usage(5, 1)),
        Completion((Text("Hi"),), usage=Usage(7, 2)),
    ]
    async with scripted(script, echo, on=dict.fromkeys(kinds, lambda e: seen.append(type(e)))) as (
        harness,
        _,
    ):
        reply = await (agent := await harness.agent()).run("Go.")
        await agent.aclose()
    assert (reply.text, reply.reason, reply.steps, reply.usage) == ("Hi", "completed", 2, Usage(12, 3))
    assert seen == [AgentOpened, TurnStarted, PreStep, PreStep, Streamed, TurnEnded, AgentClosed]


async def test_stop_keeps_the_partial_text_and_drops_the_calls_to_come():
    first = Reply(["Half ", "way"], [model_server.call("echo", text="never")], "Hm", hold=Hold())
    with ModelServer([first, "Fine."]) as server:
        async with scripted([], echo, model="compatible/x", base_url=server.url) as (harness, _):
            agent = await harness.agent()
            reply = await agent.run("Go.", on_event=stopping_at(agent, "way"))
            assert (reply.text, reply.reason) == ("Half way", "stopped")
            assert (await agent.run("Next.")).text == "Fine."
    assert server.requests[1].messages[2] == {"role": "assistant", "content": "Half way"}
    assert not of(ToolCalled, agent.session.events)


@pytest.mark.parametrize(
    ("chunks", "kept"),
    [
        ([], []),
        ([TextDelta(" \n")], []),
        ([TextDelta("Half \ud83d")], ["Half \ufffd"]),
        ([TextDelta("Void"), Retrying(1, 0, "Cut."), TextDelta("Anew")], ["Anew"]),
    ],
)
async def test_a_cancelled_reply_leaves_a_history_that_every_provider_accepts(chunks, kept):
    async with scripted(Stalling(chunks, ["Fine."])) as (harness, model):
        agent = await harness.agent()
        await run_until_stalled(agent, model, "Go.")
        assert texts(of(AssistantMessage, await harness.sessions.read(agent.id))) == kept
        await agent.run("Next.")
    assert_every_provider_accepts(model.requests[-1])
    assert [end.reason for end in of(TurnEnd, agent.session.events)] == ["stopped", "completed"]


async def test_law_20_a_stop_among_calls_gives_each_its_result():
    script = [[call("echo", text="a"), call("stop"), call("echo", text="b")], "Fine."]
    async with scripted(script, echo, stop) as (harness, model):
        agent = await harness.agent()
        assert (await agent.run("Go.")).reason == "stopped"
        await agent.run("Next.")
    assert_sound(agent.session.events)
    done, stopped, never = texts(of(ToolResult, agent.session.events))
    assert (done, never) == ("a", "The turn ended before this call ran.")
    assert stopped.startswith("The turn ended while")
    assert_every_provider_accepts(model.requests[-1])


async def test_a_stop_with_no_turn_does_not_touch_the_next():
    async with scripted(["Hi."]) as (harness, _):
        agent = await harness.agent()
        agent.stop()
        assert (await agent.run("Go.")).reason == "completed"


async def test_steering_and_context_wait_for_the_results_and_reach_the_next_step():
    @tool
    async def interrupt(call: Call) -> str:
        """Stand for a user and a plugin who speak while a tool runs."""
        call.agent.steer("Be brief.")
        call.agent.inject("It is Monday.", "clock")
        return "a"

    async with scripted([[call("interrupt"), call("echo", text="b")], "Ok."], interrupt, echo) as (h, model):
        await (await h.agent()).run("Go.")
    sent = model.requests[1].messages[2:]
    assert texts(sent) == ["a", "b", "Be brief.", "It is Monday."]
    assert [message.source for message in sent[2:]] == ["user", "clock"]
    assert_every_provider_accepts(model.requests[1])


@pytest.mark.parametrize("moment", [TextDelta, TurnEnd])
async def test_steering_at_the_last_moment_is_answered(moment):
    def steer_once(event):
        if type(event) is moment and len(model.requests) == 1:
            agent.steer("Shorter.")

    async with scripted(["Long.", "Short."]) as (harness, model):
        agent = await harness.agent()
        assert (await agent.run("Go.", on_event=steer_once)).text == "Short."
    assert texts(model.requests[1].messages) == ["Go.", "Long.", "Shorter."]


async def test_context_does_not_prolong_a_turn_and_outlasts_the_agent():
    async with scripted(["One.", "Two."]) as (harness, model):
        agent = await harness.agent()
        await agent.run("Go.", on_event=lambda event: type(event) is TextDelta and agent.inject("A", "p"))
        agent.inject("B", "p")
        await agent.aclose()
        with pytest.raises(Unloaded):
            agent.steer("Too late.")
        await (await harness.agent(session=agent.id)).run("Next.")
    assert texts(model.requests[1].messages) == ["Go.", "One.", "A", "B", "Next."]


async def test_queued_turns_run_in_order_and_stop_ends_only_the_running_one():
    replies = {}

    async def run(prompt):
        replies[prompt] = await agent.run(prompt)

    async with scripted(Stalling([], ["B", "C"])) as (harness, model):
        agent = await harness.agent()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, "a")
            await model.stalled.wait()
            for prompt in "bc":
                nursery.start_soon(run, prompt)
                await trio.testing.wait_all_tasks_blocked()
            assert agent.busy
            agent.stop()
        assert not agent.busy
    assert [(reply.reason, reply.text) for reply in replies.values()] == [
        ("stopped", ""),
        ("completed", "B"),
        ("completed", "C"),
    ]
    assert texts(model.requests[-1].messages) == ["a", "b", "B", "c"]


async def test_a_change_of_model_holds_from_the_next_step_and_after_reopening():
    @tool
    async def switch(call: Call) -> str:
        """Change the model."""
        call.agent.model = "compatible/y"
        return "ok"

    with ModelServer(["One.", "Two."]) as server:
        config = [{"id": "providers", "config": {"compatible": {"base_url": server.url}}}]
        async with scripted([call("switch")], switch, overrides=config, model=None) as (harness, model):
            agent = await harness.agent(model=model.name)
            await agent.run("Go.")
            await agent.aclose()
            await (agent := await harness.agent(session=agent.id)).run("Next.")
    assert [request.body["model"] for request in server.requests] == ["y", "y"]
    assert [shot.model for shot in of(PromptSnapshot, agent.session.events)] == [model.name, "compatible/y"]


async def test_an_unknown_model_fails_one_turn():
    async with scripted(["Hi."]) as (harness, model):
        agent = await harness.agent()
        agent.model = "nowhere/x"
        with pytest.raises(NoModel, match="Unknown provider"):
            await agent.run("Go.")
        agent.model = harness.kernel.get(Llm).resolve(model.name)
        assert (await agent.run("Again.")).text == "Hi."
    assert_sound(agent.session.events)


async def test_the_step_limit_ends_each_turn_with_its_calls_answered():
    async with scripted(lambda request: call("echo", text="again"), echo) as (harness, model):
        with pytest.raises(ConfigError, match="at least 1"):
            await harness.agent(max_steps=0)
        agent = await harness.agent(max_steps=3)
        for _ in range(2):
            reply = await agent.run("Go.")
            assert (reply.reason, reply.steps) == ("step-limit", 3)
    assert len(model.requests) == len(of(ToolResult, agent.session.events)) == 6
    assert_every_provider_accepts(model.requests[3])


@pytest.mark.parametrize(("finish", "reason"), [("length", "token-limit"), ("refusal", "refusal")])
async def test_a_reply_that_is_not_whole_says_so(finish, reason):
    async with scripted([Completion((Text("So"),), finish)]) as (harness, _):
        reply = await (await harness.agent()).run("Go.")
    assert (reply.text, reply.reason) == ("So", reason)


async def test_listeners_can_stop_a_turn_and_mend_a_failure():
    on = {
        StepFailed: lambda event: True,
        PreStep: lambda event: "Over budget." if len(model.requests) > 1 else None,
    }
    async with scripted([ModelError("No."), call("echo", text="a")], echo, on=on) as (harness, model):
        reply = await (await harness.agent()).run("Go.")
    assert (reply.reason, reply.detail, len(model.requests)) == ("stopped", "Over budget.", 2)


async def test_an_observer_that_raises_stops_the_turn_before_the_tool():
    def observe(event):
        if type(event) is ToolCalled:
            raise ZeroDivisionError

    async with scripted([call("echo", text="ran")], echo) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(ZeroDivisionError):
            await agent.run("Go.", on_event=observe)
    assert texts(of(ToolResult, agent.session.events)) == ["The turn ended before this call ran."]


@pytest.mark.parametrize("prompt", ["", " \n", [], None, [7], [ToolCall("", "x")]])
async def test_a_bad_message_is_refused_and_not_logged(prompt):
    async with scripted([]) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(SnaffleError, match="message"):
            await agent.run(prompt)
        assert len(agent.session.events) == 1


async def test_a_stream_gives_the_events_and_then_the_failure():
    seen = []
    async with scripted([call("echo", text="a"), ModelError("No.")], echo) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(ModelError, match="No"):
            async with agent.stream("Go.") as events:
                async for event in events:
                    seen.append(event)
    assert seen == agent.session.events[1:]
    assert seen[-1].reason == "error"


async def test_leaving_a_stream_stops_the_turn():
    async with scripted(Stalling([TextDelta("Half")])) as (harness, _):
        agent = await harness.agent()
        async with agent.stream("Go.") as events:
            async for event in events:
                if type(event) is TextDelta:
                    break
    assert texts(of(AssistantMessage, agent.session.events)) == ["Half"]
    assert agent.session.events[-1].reason == "stopped"


async def test_tiny_deltas_take_little_more_memory_than_their_text_even_unread():
    count, said = 300_000, []
    async with scripted(Stalling(TextDelta(f"{n % 100:02}") for n in range(count))) as (harness, model):
        agent = await harness.agent()
        tracemalloc.start()
        try:
            async with agent.stream("Go.") as events:
                await model.stalled.wait()
                peak = tracemalloc.get_traced_memory()[1]
                tracemalloc.stop()
                agent.stop()
                said += [event.text async for event in events if type(event) is TextDelta]
        finally:
            tracemalloc.stop()
    assert peak < 10_000_000  # Python 3.11's StringIO holds 100,000 pieces before it joins them.
    assert "".join(said) == "".join(f"{n % 100:02}" for n in range(count))


async def test_a_key_repeats_its_reply_and_belongs_to_one_prompt():
    async with scripted([call("echo", text="a"), "One.", "Two."], echo) as (harness, _):
        agent = await harness.agent()
        first = await agent.run("Go.", key="k")
        await agent.run("Other.")
        size = len(agent.session.events)
        assert await agent.run("Go.", key="k") == first
        with pytest.raises(SnaffleError, match="another prompt"):
            await agent.run("Changed.", key="k")
        assert len(agent.session.events) == size


async def test_a_key_finishes_a_failed_turn_without_repeating_the_prompt_or_a_call():
    async with scripted([call("echo", text="a"), ModelError("No."), "Done."], echo) as (harness, model):
        agent = await harness.agent()
        with pytest.raises(ModelError):
            await agent.run("Go.", key="k")
        assert (await agent.run("Go.", key="k")).steps == 2
    assert texts(model.requests[-1].messages) == ["Go.", "", "a"]


async def test_a_key_resumed_after_half_a_reply_asks_for_the_whole():
    async with scripted(Stalling([TextDelta("Half ")], ["Whole."])) as (harness, model):
        agent = await harness.agent()
        await run_until_stalled(agent, model, "Go.", key="k")
        assert (await agent.run("Go.", key="k")).text == "Whole."
    assert_every_provider_accepts(model.requests[-1])
    assert [message.source for message in of(UserMessage, agent.session.events)] == ["user", "agent"]


async def test_a_key_resumed_after_another_turn_says_which_request_is_meant():
    async with scripted([ModelError("No."), "B", "A"]) as (harness, model):
        agent = await harness.agent()
        with pytest.raises(ModelError):
            await agent.run("Do a.", key="a")
        await agent.run("Do b.", key="b")
        assert (await agent.run("Do a.", key="a")).text == "A"
    last = model.requests[-1].messages[-1]
    assert (last.source, last.content[-1]) == ("agent", Text("Do a."))


async def test_a_closed_session_is_freed_without_the_garbage_collector():
    """The collector counts objects and not bytes, so it may leave large results lying for a long time."""
    async with scripted([call("echo", text="hi"), "Done."], echo) as (harness, _):
        gc.disable()
        try:
            agent = await harness.agent()
            await agent.run("Go.")
            await agent.aclose()
            session = weakref.ref(agent.session)
            del agent
            assert session() is None
        finally:
            gc.enable()
