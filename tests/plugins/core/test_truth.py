"""What the log says of a turn is what happened: cut replies, waiting messages, calls, usage and errors."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import trio
import trio.testing

from snaffle import Agents, Call, Context, Image, Loop, Prompt, SnaffleError, Text, tool
from snaffle.services.agents import StepFailed
from snaffle.services.content import Reasoning
from snaffle.services.llm import Completion, ModelError, ReasoningDelta, Retrying, TextDelta
from snaffle.services.log import AssistantMessage, ToolCalled, ToolResult, Usage, UserQueued
from snaffle.services.store import StoreError
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import ScriptedModel, call
from tests.agent_rig import assert_sound, of, scripted, texts
from tests.plugins.core.test_loop import Stalling, assert_every_provider_accepts, echo, run_until_stalled
from tests.plugins.models.test_sdk_types import ADAPTERS

PNG = b"\x89PNG\r\n\x1a\n...."
ASK = {PreExecute: lambda event: Ask("Sure?")}
SUBAGENTS = [{"insert": [{"id": "subagent", "name": "snaffle.plugins.context.subagent"}]}]


class Breaking(ScriptedModel):
    """Sends these chunks in place of its first reply, and then fails."""

    def __init__(self, chunks, script=()):
        super().__init__(script)
        self.chunks = list(chunks)

    async def stream(self, request, on_chunk):
        if not self.chunks:
            return await super().stream(request, on_chunk)
        while self.chunks:
            on_chunk(self.chunks.pop(0))
        raise ModelError("The line dropped.")


def crash_copy(home, session):
    """Copy a log as it is on disk now, which is what a kill at this moment would leave."""
    shutil.copy(home / f"sessions/{session}.jsonl", home / "sessions/crashed.jsonl")


async def cut_during_approval(harness, asked, cut):
    agent = await harness.agent()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: agent.run("Go.", key="k"))
        await asked.wait()
        result = await cut(agent.id)
        agent.stop()
    return result


def approver(asked, later):
    """Never answers the first request, and allows the later ones."""

    async def approve(request):
        if asked.is_set():
            later.append(request.call.name)
            return True
        asked.set()
        await trio.sleep_forever()

    return approve


@pytest.mark.parametrize("resume", [True, False])
async def test_a_call_that_awaited_approval_in_a_crash_never_started_and_is_asked_again(home, resume):
    async def crash(session):
        crash_copy(home, session)

    asked, later = trio.Event(), []
    script = [call("echo", text="ran"), "Done."]
    async with scripted(script, echo, on=ASK, approve=approver(asked, later)) as (harness, model):
        await cut_during_approval(harness, asked, crash)
        agent = await harness.agent(session="crashed")
        reply = await (agent.run("Go.", key="k") if resume else agent.run("Never mind."))
    results = texts(of(ToolResult, agent.session.events))
    assert results == ["The process ended before this call ran.", *["ran"] * resume]
    assert (later, reply.text, reply.steps) == (["echo"] * resume, "Done.", 1 + resume)
    assert_sound(agent.session.events)
    assert_every_provider_accepts(model.requests[-1])


async def test_a_call_that_was_allowed_and_running_in_a_crash_is_not_repeated_nor_is_the_next(home):
    @tool
    async def act(call: Call) -> str:
        """Be running when the process dies."""
        crash_copy(home, call.agent.id)
        return "acted"

    script = [[call("act"), call("echo", text="next")], "One.", "Two."]
    async with scripted(script, act, echo, on=ASK, approve=lambda request: True) as (harness, _):
        await (await harness.agent()).run("Go.", key="k")
        await (agent := await harness.agent(session="crashed")).run("Go.", key="k")
    running, never = texts(of(ToolResult, agent.session.events))
    assert "outcome is unknown" in running and never == "The process ended before this call ran."


async def test_a_fork_in_mid_turn_says_that_it_is_one_and_takes_no_waiting_message():
    async def fork(session):
        await harness.kernel.get(Agents).find(session).steer("For the original.")
        return await harness.sessions.fork(session)

    asked, later = trio.Event(), []
    async with scripted([call("echo", text="a"), "Ok."], echo, on=ASK, approve=approver(asked, later)) as rig:
        harness, model = rig
        agent = await harness.agent(session=await cut_during_approval(harness, asked, fork))
        assert "process" not in str(agent.session.events[2:]).partition("StepStart")[2]
        await agent.run("Go.", key="k")
    assert texts(model.requests[-1].messages) == ["Go.", "", "The session was forked before this call ran."]
    assert not later


async def test_law_20_a_resumed_fork_makes_the_calls_that_it_cut_off_again_as_new_ones():
    script = [[call("echo", text=text) for text in "abc"], "One.", "Two."]
    async with scripted(script, echo) as (harness, model):
        await (original := await harness.agent()).run("Go.")
        second = of(ToolCalled, original.session.events)[1]
        fork = await harness.agent(session=await harness.sessions.fork(original.id, at=second.seq))
        assert (await fork.resume({})).text == "Two."
    calls, results = of(ToolCalled, fork.session.events), of(ToolResult, fork.session.events)
    assert [each.call_id for each in calls] == [each.call_id for each in results]
    assert len({each.call_id for each in calls}) == 5
    first, running, never, *again = texts(results)
    assert "outcome is unknown" in running and "before this call ran" in never
    assert (first, again) == ("a", ["b", "c"]) and model.requests[-1].messages[-1] == results[-1]


@pytest.mark.parametrize("text", [[], [TextDelta("Half")]])
async def test_a_stop_keeps_the_reasoning_and_no_provider_is_sent_it(text):
    async with scripted(Stalling([ReasoningDelta("Let me "), ReasoningDelta("see."), *text], ["Ok."])) as rig:
        harness, model = rig
        await run_until_stalled(agent := await harness.agent(), model, "Go.")
        [cut] = of(AssistantMessage, await harness.sessions.read(agent.id))
        await agent.run("Next.")
    assert (cut.content, cut.finish) == ((Reasoning("Let me see."), *[Text("Half")] * len(text)), "stopped")
    assert_every_provider_accepts(model.requests[-1])
    assert not any(b"Let me" in adapter.body(model.requests[-1]) for adapter in ADAPTERS.values())


@pytest.mark.parametrize("then", [[], [Retrying(1, 0, "Dropped.")]])
async def test_an_error_in_mid_reply_keeps_the_text(then):
    async with scripted(Breaking([TextDelta("Half"), *then], ["Whole."])) as (harness, model):
        agent = await harness.agent()
        with pytest.raises(ModelError):
            await agent.run("Go.", key="k")
        [cut] = of(AssistantMessage, await harness.sessions.read(agent.id))
        assert (cut.content, cut.finish, agent.last_reply.text) == ((Text("Half"),), "stopped", "Half")
        assert (await agent.run("Go.", key="k")).text == "Whole."
    assert_every_provider_accepts(model.requests[-1])


async def test_a_step_after_a_mended_failure_does_not_end_in_the_cut_reply():
    model = Breaking([TextDelta("Half")], ["Whole."])
    async with scripted(model, on={StepFailed: lambda event: True}) as (harness, _):
        assert (await (await harness.agent()).run("Go.")).text == "Whole."
    assert_every_provider_accepts(model.requests[-1])


KILLED = {
    "awaited steering": "await agent.steer('Wait.')",
    "plain steering": "agent.steer('Wait.'); await stored.wait()",
    "queue": "await agent.queue('Wait.')",
    "run": "agent.ctx.spawn(agent.run, 'Wait.'); await stored.wait()",
}
TRIO = """
import os, trio
from snaffle import open_harness
from snaffle.services.sessions import Logged
from snaffle.testing import ScriptedModel
async def main():
    async def answer(_):
        stored = trio.Event()
        harness.kernel.on(Logged, lambda _: stored.set())
        %s
        os.kill(os.getpid(), 9)
    model = ScriptedModel(answer)
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        agent = await harness.agent(session="s", create=True)
        await agent.run("Go.")
trio.run(main)
"""
ASYNCIO = """
import asyncio, os, trio
from snaffle.aio import open_harness
from snaffle.testing import ScriptedModel
async def main():
    model = ScriptedModel(lambda _: trio.sleep_forever())
    async with open_harness(profile="minimal", plugins=[model], model=model.name) as harness:
        agent = await harness.agent(session="s", create=True)
        async with agent.stream("Go.") as events:
            async for event in events:
                if event.type == "step/start":
                    await agent.steer("Wait.")
                    os.kill(os.getpid(), 9)
asyncio.run(main())
"""


@pytest.mark.parametrize(
    "program", [*(TRIO % line for line in KILLED.values()), ASYNCIO], ids=[*KILLED, "aio"]
)
async def test_an_acknowledged_message_survives_a_kill_and_is_said_once(program):
    done = await trio.run_process([sys.executable, "-c", program], check=False, stderr=subprocess.STDOUT)
    assert done.returncode == -signal.SIGKILL
    async with scripted(["One.", "Two."]) as (harness, model):
        await (await harness.agent(session="s")).aclose()
        for prompt in ("Next.", "Last."):
            await (agent := await harness.agent(session="s")).run(prompt)
            await agent.aclose()
    assert texts(model.requests[-1].messages) == ["Go.", "Wait.", "Next.", "One.", "Last."]


async def test_a_queued_prompt_is_taken_back_by_its_caller_and_waits_for_its_key_after_a_crash(home):
    async with scripted(Stalling([], ["B", "C"])) as (harness, model):
        agent = await harness.agent()
        async with trio.open_nursery() as running:
            running.start_soon(agent.run, "a")
            await model.stalled.wait()
            async with trio.open_nursery() as waiting:
                waiting.start_soon(lambda: agent.run("c", key="c"))
                await trio.testing.wait_all_tasks_blocked()
                await agent.session.flush()
                crash_copy(home, agent.id)
                waiting.cancel_scope.cancel()
            assert of(UserQueued, agent.session.events) and not agent.session.history.queued
            agent.stop()
        agent = await harness.agent(session="crashed")
        await agent.run("b")
        await agent.run("c", key="c")
    assert texts(model.requests[-1].messages) == ["a", "b", "B", "c"]
    assert not agent.session.history.queued


async def test_a_queued_prompt_runs_once_and_not_at_all_if_it_is_taken_back():
    async with scripted(["A"]) as (harness, model):
        agent = await harness.agent()
        kept, dropped = await agent.queue("a"), await agent.queue("b")
        assert await agent.unqueue(dropped.seq) and not await agent.unqueue(dropped.seq)
        reasons = [(await agent.run(queued)).reason for queued in (kept, kept, dropped)]
    assert reasons == ["completed", "stopped", "stopped"]
    assert [texts(request.messages) for request in model.requests] == [["a"]]


async def test_a_refused_replys_calls_never_run():
    async with scripted([Completion((call("echo", text="ran"),), "refusal"), "Ok."], echo) as (h, model):
        agent = await h.agent()
        reply = await agent.run("Go.", key="k")
        assert (reply.reason, reply.steps) == ("refusal", 1) and await agent.run("Go.", key="k") == reply
        await agent.run("Next.")
    assert texts(of(ToolResult, agent.session.events)) == ["The reply was refused before this call ran."]
    assert of(ToolCalled, agent.session.events)[0].waiting
    assert_every_provider_accepts(model.requests[-1])


async def test_usage_counts_subagents_at_every_depth_even_in_a_turn_that_raises():
    def costing(tokens, block):
        return Completion((block,), usage=Usage(tokens, 1))

    delegate = call("subagent", prompt="Do it.")
    script = [costing(1, delegate), costing(10, delegate), costing(100, Text("Deep.")), ModelError("Child.")]
    script += [ModelError("Parent."), costing(1000, Text("Done.")), costing(10_000, Text("More."))]
    async with scripted(script, overrides=SUBAGENTS) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(ModelError, match="Parent"):
            await agent.run("Go.", key="k")
        assert agent.usage == agent.last_reply.usage == Usage(111, 3)
        await agent.aclose()
        agent = await harness.agent(session=agent.id)
        assert (await agent.run("Go.", key="k")).usage == Usage(1111, 4)
        assert (await agent.run("Next.")).usage == Usage(10_000, 1)
        assert agent.usage == Usage(11_111, 5)


@pytest.mark.parametrize(
    "block",
    [
        Image("image/png", "abcd"),
        Image("image/png", None),
        Image("image/png", b"text"),
        Text(b"a"),
        Text(None),
    ],
)
async def test_a_malformed_message_is_refused_to_its_sender_and_harms_no_later_turn(block):
    async with scripted(["Ok."]) as (harness, model):
        agent = await harness.agent()
        for send in (agent.run, agent.queue, agent.steer, lambda message: agent.inject(message, "plugin")):
            with pytest.raises(SnaffleError, match="in this message"):
                await send([Text("Look."), block])
        assert len(agent.session.events) == 1
        await agent.run([Image("image/jpg", bytearray(PNG))])
    assert model.requests[0].messages[0].content == (Image("image/png", PNG),)
    assert all(json.loads(adapter.body(model.requests[0])) for adapter in ADAPTERS.values())


async def test_errors_are_masked_before_they_reach_the_log_or_the_caller(home, monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", key := "q7Zp-41xk+93/LmA0vT2")

    def leaky(prompt: Prompt):
        prompt.section("leak", lambda agent: {}[key] if agent.session.history.turn > 1 else None)

    async with scripted(Breaking([Retrying(1, 0, f"Bad key {key}")]), plugins=[leaky]) as (harness, _):
        agent = await harness.agent()
        for error in (ModelError, KeyError):
            with pytest.raises(error) as raised:
                await agent.run("Go.")
            assert key not in repr(raised.value)
    log = (home / f"sessions/{agent.id}.jsonl").read_text()
    assert key not in log and log.count("[secret]") == 2


def looping(run):
    """Return the options that put a loop with this `run` in the place of the default one."""

    def plugin(ctx: Context):
        ctx.provide(Loop, type("Custom", (), {"max_steps": 5, "run": staticmethod(run)})())

    return {"plugins": [plugin], "overrides": [{"id": "agent-loop", "disabled": True}], "allow_waiting": True}


async def test_law_20_a_loop_cannot_run_a_call_twice_or_leave_one_unanswered():
    async def careless(turn):
        first, _ = (await turn.ask_model()).calls
        await turn.run_tools([first])
        with pytest.raises(SnaffleError, match="only once"):
            await turn.run_tools([first])
        await turn.ask_model()
        await turn.ask_model()
        await turn.end("completed", "Enough.")

    script = [[call("echo", text="a"), call("echo", text="b")], "One.", call("echo", text="c")]
    async with scripted(script, echo, **looping(careless)) as (harness, model):
        await harness.tree.ready()
        reply = await (agent := await harness.agent()).run("Go.")
    assert (reply.reason, reply.detail) == ("completed", "Enough.")
    assert [result.is_error for result in of(ToolResult, agent.session.events)] == [False, True, True]
    assert_sound(agent.session.events)
    for request in model.requests:
        assert_every_provider_accepts(request)


async def test_a_reply_in_the_middle_of_a_loop_does_not_pass_for_the_answer_after_a_crash(home):
    async def two_drafts(turn):
        await turn.ask_model()
        if turn.agent.id != "crashed":
            await turn.agent.session.flush()
            crash_copy(home, turn.agent.id)
        turn.agent.inject("Improve it.", "drafts")
        await turn.ask_model()

    async with scripted(["Rough.", "Polished.", "Polished again."], **looping(two_drafts)) as (
        harness,
        model,
    ):
        await harness.tree.ready()
        await (await harness.agent()).run("Write.", key="k")
        reply = await (await harness.agent(session="crashed")).run("Write.", key="k")
    assert reply.text == "Polished again."
    assert texts(model.requests[-1].messages) == ["Write.", "Rough.", "Improve it."]


async def test_a_message_that_could_not_be_stored_is_refused_and_never_said(monkeypatch):
    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    async with scripted(["Ok."]) as (harness, model):
        agent = await harness.agent()
        with monkeypatch.context() as patch:
            patch.setattr("os.pwrite", disk_full)
            for send in (agent.steer, agent.queue):
                with pytest.raises(StoreError, match="No space"):
                    await send("Lost.")
        await agent.run("Go.")
    assert texts(model.requests[-1].messages) == ["Go."] and not agent.session.history.queued


async def test_tokens_spent_on_a_reply_that_is_not_kept_are_counted():
    (error := ModelError("Empty.")).usage = Usage(7, 1)
    async with scripted([error]) as (harness, _):
        agent = await harness.agent()
        with pytest.raises(ModelError):
            await agent.run("Go.")
    assert agent.usage == agent.last_reply.usage == Usage(7, 1)
