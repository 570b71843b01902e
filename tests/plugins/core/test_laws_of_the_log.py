"""Laws 19 and 20, over conversations that Hypothesis makes up, against a real server."""

import contextlib
import tempfile

import attrs
import msgspec
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from snaffle import Call, Context, Llm, Tools, Unloaded, tool
from snaffle.plugins.models.compaction import INSTRUCTIONS
from snaffle.services.content import Image, Text
from snaffle.services.history import request_at
from snaffle.services.llm import ModelError, Stream
from snaffle.services.log import StepStart, ToolResult
from snaffle.services.prompt import Prompt
from snaffle.services.tools import map_text
from snaffle.testing import call
from tests import model_server
from tests.agent_rig import assert_sound, of, scripted, texts
from tests.model_server import ModelServer, Raw, Reply, failure
from tests.plugins.models import test_messages, test_responses

MODELS = ["compatible/x", "compatible/y", "claude/x", "gpt/x"]
APIS = {"compatible": {}, "claude": {"api": "messages"}, "gpt": {"api": "responses"}}


@tool(parallel=True)
async def act(call: Call, how: str) -> list[Text | Image]:
    """Do as told."""
    match how:
        case "raise":
            raise ValueError("It broke.")
        case "stop":
            call.agent.stop()
            await trio.sleep_forever()
        case "steer":
            call.agent.steer("A secret change of plan.")
        case "picture":
            return [Image("image/png", b"png")]
    return [Text(f"{how} 北京 secret " * 30)]


def redact(request):
    hidden = map_text(tuple(request.messages), lambda text: text.replace("secret", "***"))
    return attrs.evolve(request, messages=hidden)


def reorder(request):
    turned = [
        msgspec.structs.replace(t, parameters=dict(reversed(t.parameters.items()))) for t in request.tools
    ]
    return attrs.evolve(request, tools=tuple(turned))


REWRITES = {
    "plain": lambda request: request,
    "redact": redact,
    "reorder": reorder,
    "reroute": lambda request: attrs.evolve(request, model="compatible/z", system="", tools=()),
}

TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
CALLS = st.builds(
    model_server.Call,
    st.sampled_from(["act", "act", "act", "no such tool"]),
    st.sampled_from([*({"how": how} for how in ("work", "raise", "stop", "steer", "picture")), {}, '{"ho']),
    st.sampled_from([None, "", "same"]),
)
REPLIES = st.one_of(
    st.builds(Reply, TEXT, st.lists(CALLS, min_size=1, max_size=3), TEXT),
    st.builds(Reply, TEXT, st.lists(CALLS, max_size=2), finish=st.sampled_from([None, "length"])),
    st.sampled_from(
        [
            Reply("Half", cut=True),
            failure(503),
            failure(401),
            failure(400, "This model's maximum context length is exceeded."),
            failure(500, "image input is not supported"),
        ]
    ),
)
CHANGES = st.sampled_from(["inject", "compact", "reopen", "section", "tool", *MODELS, *REWRITES])
TURNS = st.tuples(st.lists(CHANGES, max_size=3), TEXT, st.lists(REPLIES, max_size=4))


async def converse(turns, home):
    """Return the log as it is on disk, and for each step the last body received and the one rebuilt."""
    replies, received, rewrite = [], {}, REWRITES["plain"]

    def answer(request):
        received[agent.session.history.step] = request.raw
        if request.path.endswith("/messages"):
            thought = test_messages.thinking("Hm", "signed")
            return Raw(test_messages.stream(thought, test_messages.HELLO))
        if request.path.endswith("/responses"):
            return Raw(test_responses.STREAM)
        return replies.pop(0) if replies and not request.system.startswith(INSTRUCTIONS) else "Done."

    async def middleware(event, next):
        return await next(attrs.evolve(event, request=rewrite(event.request)))

    with ModelServer(answer) as server:
        overrides = [
            {
                "id": "providers",
                "config": {name: {"base_url": server.url} | api for name, api in APIS.items()},
            },
            {"id": "retry", "config": {"first_delay": 0}},
        ]
        options = {"on": {Stream: middleware}, "overrides": overrides, "model": MODELS[0], "home": home}
        async with scripted([], act, **options) as (harness, _):
            agent = await harness.agent(session="s", create=True, max_steps=4)
            for number, (changes, prompt, script) in enumerate(turns):
                for change in dict.fromkeys(changes):
                    if change == "inject":
                        agent.inject("Some context.", "test")
                    elif change == "compact" and agent.model.startswith("compatible"):
                        await agent.compact()
                    elif change == "reopen":
                        await agent.aclose()
                        agent = await harness.agent(session="s", max_steps=4)
                    elif change == "section":
                        harness.kernel.get(Prompt).section(f"s{number}", f"Rule {number}.")
                    elif change == "tool":
                        harness.tools.register(tool(name=f"more_{number}")(spare))
                    agent.model = change if change in MODELS else agent.model
                    rewrite = REWRITES.get(change, rewrite)
                replies[:] = script
                try:
                    await agent.run(f"A secret {prompt}")
                except ModelError as error:
                    assert "invalid history" not in str(error)
            events, llm = await harness.sessions.read("s"), harness.kernel.get(Llm)
            requests = {step.step: request_at(events, step.step) for step in of(StepStart, events)}
            return events, received, {n: llm.provider(r.model).adapter.body(r) for n, r in requests.items()}


async def spare(a: int, b: str = "") -> str:
    """Do nothing."""
    return ""


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(TURNS, min_size=1, max_size=5))
def test_law_19_and_law_20_each_rebuilt_request_is_what_the_server_received(turns):
    with tempfile.TemporaryDirectory() as home:
        events, received, rebuilt = trio.run(converse, turns, home)
    assert received == rebuilt
    assert_sound(events)


async def test_law_19_a_rewritten_request_is_stored_before_it_is_sent():
    async def hide(event, next):
        return await next(attrs.evolve(event, request=redact(event.request)))

    async def from_the_log(request):
        return texts(request_at(await harness.sessions.read("s"), 1).messages)

    async with scripted([from_the_log], on={Stream: hide}) as (harness, _):
        agent = await harness.agent(session="s", create=True)
        assert (await agent.run("A secret.")).text == "A ***."


async def test_law_19_a_redactor_does_not_log_the_history_at_every_step(home):
    async def hide(event, next):
        return await next(attrs.evolve(event, request=redact(event.request)))

    async with scripted([*[call("act", how="work")] * 40, "Done."], act, on={Stream: hide}) as (harness, _):
        await (await harness.agent(session="s", create=True)).run("A secret.")
    assert (home / "sessions/s.jsonl").read_bytes().count(b"A ***.") == 1


@pytest.mark.parametrize("how", ["cancel", "close", "unload the tool", "unload the loop", "unload the store"])
async def test_law_20_a_running_call_gets_one_result_whatever_ends_it(how):
    running = trio.Event()

    @tool
    async def wait() -> str:
        """Wait."""
        running.set()
        await trio.sleep_forever()

    def apply(ctx: Context, tools: Tools):
        tools.register(wait)

    async def run():
        with contextlib.suppress(Unloaded):
            await agent.run("Go.")

    async with scripted([[call("wait"), call("wait")], "Done."]) as (harness, _):
        plugin = await harness.kernel.load(apply)
        agent = await harness.agent(session="s", create=True)
        rows = harness.tree.plugins
        ends = {
            "close": agent.aclose,
            "unload the tool": plugin.unload,
            "unload the loop": rows["agent-loop"].unload,
            "unload the store": rows["session-store"].unload,
        }
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await running.wait()
            await ends[how]() if how in ends else nursery.cancel_scope.cancel()
    async with scripted([]) as (harness, _):
        events = await harness.sessions.read("s")
    assert_sound(events)
    assert [result.is_error for result in of(ToolResult, events)] == [True, True]
