"""asyncio is an equal: the same methods and types as on trio, with no markers."""

import asyncio
import inspect
import json
import os
import signal
import subprocess
import sys
import threading

import attrs
import pytest
import trio

import snaffle
from snaffle import Answer, Call, Role, aio
from snaffle.asking import AskOptions, HarnessOptions
from snaffle.kernel.runtimes.loop import LoopSide
from snaffle.kernel.runtimes.sides import TrioSide
from snaffle.plugins.core.agents.feed import MAX_PROGRESS
from snaffle.services.agents import RunOptions
from snaffle.services.streams import StreamEvent
from snaffle.services.tools import Ask, PreExecute
from snaffle.testing import ScriptedModel, call
from tests.e2e.test_aio import harness_with, in_asyncio, results


@attrs.frozen
class Ticket:
    title: str


@pytest.mark.parametrize("face, source", [(aio.Agent, snaffle.Agent), (aio.Harness, snaffle.Harness)])
def test_a_method_that_asyncio_overrides_takes_what_the_trio_one_takes(face, source):
    def shape(method):
        parameters = inspect.signature(method, eval_str=True).parameters.values()
        return [(each.name, each.kind, each.default, each.annotation) for each in parameters]

    shared = [name for name, member in vars(face).items() if inspect.isfunction(member) and name != "call"]
    assert shared
    for name in shared:
        assert shape(getattr(face, name)) == shape(getattr(source, name)), name


@in_asyncio
async def test_every_member_is_there_and_the_async_ones_stay_async():
    async with harness_with([]) as harness, harness.agent() as agent:
        assert (await asyncio.create_task(harness.agent())).id != agent.id
        faces = {snaffle.Harness: harness, snaffle.Agent: agent, snaffle.Kernel: harness.kernel}
        faces |= {snaffle.Sessions: harness.sessions, snaffle.Tools: harness.tools}
        for source, face in faces.items():
            for name, member in inspect.getmembers(source):
                if not name.startswith("_"):
                    crossed = getattr(face, name)
                    assert inspect.iscoroutinefunction(crossed) >= inspect.iscoroutinefunction(member), name
            for name, member in inspect.getmembers(source, inspect.isfunction):
                if "on_event" in inspect.signature(member).parameters:
                    assert name in vars(aio.Agent), "its on_event would not be awaited"


def test_ask_takes_every_option():
    assert {*inspect.signature(snaffle.open_harness).parameters} == {
        *HarnessOptions.__optional_keys__,
        *("model", "workspace"),
    }
    of_run = {*inspect.signature(snaffle.Agent.run).parameters, *RunOptions.__optional_keys__} - {"self"}
    assert of_run <= {*inspect.signature(snaffle.ask).parameters, *AskOptions.__optional_keys__}


def test_each_events_declared_type_is_its_tag():
    for kind in StreamEvent.__args__:
        if kind.__name__ != "ToolProgress":
            assert f"Literal['{kind.__struct_config__.tag}']" in str(kind.__annotations__["type"])


@in_asyncio
async def test_a_coroutine_in_tools_runs_on_the_hosts_loop_and_uses_its_call_freely():
    loop, deps, threads = asyncio.get_running_loop(), {"queue": asyncio.Queue()}, []

    async def work(call: Call) -> str:
        """Work."""
        assert asyncio.get_running_loop() is loop and call.deps is deps is call.agent.deps
        assert snaffle.current_call() is call and call.agent == agent
        call.progress("half ")
        await call.agent.steer("Be quick.")
        await call.agent.session.flush()
        call.progress("done")
        return "worked"

    def plain() -> str:
        """Block."""
        threads.append(threading.current_thread())
        return "blocked"

    async with (
        harness_with([call("work"), call("plain"), "Done."]) as harness,
        harness.agent(tools=[work, plain], deps=deps, metadata={"tenant": "a"}) as agent,
    ):
        async with agent.stream("Go.") as stream:
            events = [event async for event in stream]
        assert results(events) == [(False, "worked"), (False, "blocked")]
        assert "".join(event.text for event in events if event.type == "tool/progress") == "half done"
        assert stream.reply.text == "Done." and threads != [threading.current_thread()]
        assert {"role": "user", "content": "Be quick."} in agent.messages()
        assert [info.id for info in await harness.sessions.list(metadata={"tenant": "a"})] == [agent.id]


@in_asyncio
async def test_roles_a_pause_and_a_typed_answer():
    async def refund(amount: int) -> str:
        """Refund."""
        await asyncio.sleep(0)
        return f"Refunded {amount}."

    async def policy(event):
        await asyncio.sleep(0)
        return Ask("It costs money.") if event.call.name == "refund" else None

    async def on_event(event):
        events.append(event)

    billing, events = Role("billing", "Refunds.", tools=[refund]), []
    roles = [billing, Role("sales", "Sells.", handoffs=[billing])]
    answer = lambda request: call(request.tools[-1].name, title="Paid")  # noqa: E731
    script = [call("transfer_to_billing"), call("refund", amount=5), answer]
    async with harness_with(script, approve=lambda request: Answer("later")) as harness:
        harness.kernel.on(PreExecute, policy)
        async with harness.agent(handoffs=roles) as agent:
            [pending] = (await agent.run("Refund me.", output=Ticket)).pending
            reply = await agent.resume({pending.call_id: True}, output=Ticket, on_event=on_event)
    assert reply.output == Ticket("Paid") and results(events)[0] == (False, "Refunded 5.")


async def test_a_stream_gets_its_own_progress_and_drops_what_a_reader_cannot_keep_up_with():
    async def flood(call: Call, word: str) -> str:
        """Report a lot."""
        for _ in range(3000):
            call.progress(word * 1000)
        return "ok"

    async def read(word):
        async with harness.agent(tools=[flood]) as agent, agent.stream(word) as events:
            seen[word] = "".join([event.text async for event in events if event.type == "tool/progress"])

    def script(request):
        return (
            "Done." if len(request.messages) > 1 else call("flood", word=request.messages[0].content[0].text)
        )

    model, seen = ScriptedModel(script), {}
    async with (
        snaffle.open_harness(profile="minimal", plugins=[model], model=model.name) as harness,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(read, "a")
        nursery.start_soon(read, "b")
    for word, text in seen.items():
        assert set(text) == {word} and MAX_PROGRESS <= len(text) < 2 * MAX_PROGRESS


@in_asyncio
async def test_a_tool_call_costs_one_wake_up_each_way_and_events_never_wake_trio(monkeypatch):
    wakes = []
    for side in (TrioSide, LoopSide):
        wake = side.wake
        monkeypatch.setattr(side, "wake", lambda s, job, wake=wake: (wakes.append(type(s)), wake(s, job)))

    async def noop() -> str:
        """Do nothing."""
        return "ok"

    turn = [*[call("noop")] * 10, "word " * 100]
    async with harness_with(turn * 2) as harness, harness.agent(tools=[noop]) as agent:
        wakes.clear()
        await agent.run("Go.")
        assert wakes.count(TrioSide) <= 11 and 10 <= wakes.count(LoopSide) <= 11
        wakes.clear()
        await agent.run("Go.", on_event=lambda event: None)
        assert wakes.count(TrioSide) <= 12


@pytest.mark.parametrize("host", ["script", "asyncio", "trio"])
def test_ask_works_with_or_without_a_running_loop(host):
    async def double(number: int) -> int:
        """Double."""
        return await asyncio.sleep(0, number * 2)

    def ask():
        model = ScriptedModel(
            [call("double", number=4), lambda request: request.messages[-1].content[0].text]
        )
        return snaffle.ask("Go.", tools=[double], plugins=[model], model=model.name).text

    async def in_loop():
        return ask()

    runs = {"script": ask, "asyncio": lambda: asyncio.run(in_loop()), "trio": lambda: trio.run(in_loop)}
    assert runs[host]() == "8"


def test_ask_names_a_wrong_option_and_unloads_on_ctrl_c():
    with pytest.raises(TypeError, match='Did you mean "instructions"'):
        snaffle.ask("Go.", instruction="Be brief.")
    with pytest.raises(TypeError, match="snaffle auth set"):
        snaffle.ask("Go.", api_key="sk-0123456789")
    log = []

    async def interrupt() -> str:
        """Press Ctrl-C."""
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            log.append("cleaned")

    model = ScriptedModel([call("interrupt")])
    with pytest.raises(KeyboardInterrupt):
        snaffle.ask("Go.", tools=[interrupt], plugins=[model], model=model.name)
    assert log == ["cleaned"]


TYPED = """
from typing import assert_type

import snaffle
from snaffle import Reply, aio
from snaffle.services.llm import TextDelta
from snaffle.services.log import ToolResult, TurnEnd
from snaffle.services.streams import ToolProgress


async def on_asyncio() -> None:
    async with aio.open_harness(profile="minimal") as harness, harness.agent(instructions="Hi") as agent:
        assert_type((await agent.run("Go.", output=list[int])).output, list[int])
        assert_type(await agent.compact(), bool)
        assert_type(await harness.sessions.fork("a"), str)
        assert_type((await harness.kernel.load(print)).name, str)
        async with agent.stream("Go.", output=int) as events:
            async for event in events:
                if event.type == "chunk/text":
                    assert_type(event, TextDelta)
                elif event.type == "tool/progress":
                    assert_type(event, ToolProgress)
                elif isinstance(event, TurnEnd):
                    print(event.text)  # wrong
            assert_type(events.reply, Reply[int] | None)
        _ = harness.agent(instruction="Hi")  # wrong
        print(agent.bussy)  # wrong
    aio.open_harness(profile=3)  # wrong


async def on_trio(agent: snaffle.Agent) -> None:
    async with agent.stream("Go.") as events:
        async for event in events:
            if event.type == "tool/result":
                assert_type(event, ToolResult)


assert_type(snaffle.ask("Go.", output=int, profile="default").output, int)
assert_type(snaffle.ask("Go.").output, str)
snaffle.ask("Go.", max_steps="3")  # wrong
"""


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_narrow_events_and_know_the_options(checker, tmp_path, pytestconfig):
    (program := tmp_path / "program.py").write_text(TYPED)
    if checker == "mypy":
        options = ["--strict", "--follow-imports=silent", "--output=json"]
    else:
        options = ["--outputjson", "--pythonpath", sys.executable]
    command = [sys.executable, "-m", checker, *options, program]
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # It would look for a newer version.
    done = subprocess.run(command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True)
    if checker == "mypy":
        flagged = {json.loads(line)["line"] for line in done.stdout.splitlines() if line}
    else:
        flagged = {
            each["range"]["start"]["line"] + 1 for each in json.loads(done.stdout)["generalDiagnostics"]
        }
    wrong = {number for number, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, done.stdout
