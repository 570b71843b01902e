from contextlib import asynccontextmanager

import pytest
import trio

from snaffle import ConfigError, Llm, SnaffleError, Tools, open_harness, tool
from snaffle.plugins.models.compaction import INSTRUCTIONS
from snaffle.services.commands import Commands
from snaffle.services.history import PRUNED, request_at
from snaffle.services.llm import ContextOverflow, ModelError
from snaffle.services.log import Compaction, RequestRetry, RequestRewrite, StepStart, ToolResult
from tests.agent_rig import assert_sound, of, scripted, texts
from tests.model_server import Hold, ModelServer, Reply, call, failure

OVERFLOW = failure(400, "This model's maximum context length is exceeded.")


@tool(parallel=True)
async def dump(size: int, page: int = 0) -> str:
    """Return some text."""
    return "word " * (size // 5)


def apply(tools: Tools):
    tools.register(dump)


class SmallModel:
    """Counts a token for every four bytes, and refuses what is over its context."""

    def __init__(self, window, replies, summary="SUMMARY"):
        self.window, self.replies, self.summary = window, list(replies), summary
        self.refused, self.read = 0, []

    def __call__(self, request):
        if (tokens := len(request.raw) // 4) > self.window:
            self.refused += 1
            return OVERFLOW
        if request.system.startswith(INSTRUCTIONS):
            self.read.append(request.user_texts[0])
            return Reply(self.summary, usage=(tokens, 7)) if isinstance(self.summary, str) else self.summary
        text, *calls = self.replies.pop(0)
        return Reply(text, calls, usage=(tokens, len(text) // 4))


@asynccontextmanager
async def talking_to(model, *, told, notices=None):
    overrides = [{"id": "providers", "config": {"compatible": {"context_window": model.window}}}] * told
    options = {"on_notice": notices.append} if notices is not None else {}
    with ModelServer(model) as server:
        async with open_harness(
            profile="minimal",
            plugins=[apply],
            model="compatible/x",
            base_url=server.url,
            overrides=overrides,
            **options,
        ) as harness:
            agent = await harness.agent()
            yield harness, agent, server
            events = await harness.sessions.read(agent.id)
            assert_sound(events)
            adapter = harness.kernel.get(Llm).provider("compatible").adapter
            sent = [n for n, e in enumerate(events) if type(e) in (StepStart, RequestRewrite)]
            steps = [(of(StepStart, events[: n + 1])[-1].step, events[: n + 1]) for n in sent]
            rebuilt = {adapter.body(request_at(so_far, step)) for step, so_far in steps}
            assert {request.raw for request in server.requests} <= rebuilt  # Law 19 holds for summaries too.


@pytest.mark.parametrize("told", [True, False], ids=["near the limit", "on overflow"])
async def test_old_output_is_pruned_first_and_the_log_keeps_it(told):
    model = SmallModel(8000, [*[("", call("dump", size=3000, page=n)) for n in range(20)], ("Done.",)])
    async with talking_to(model, told=told) as (_, agent, server):
        assert (await agent.run("Read it all.")).text == "Done."
    assert (model.refused == 0) == told
    assert model.read == []
    results = server.requests[-1].tool_results
    assert (results[0], len(results[-1]), len(results)) == (PRUNED[0].text, 3000, 20)
    assert {len(text) for text in texts(of(ToolResult, agent.session.events))} == {3000}


@pytest.mark.parametrize("told", [True, False], ids=["near the limit", "on overflow"])
async def test_a_long_turn_is_summarised_with_its_request_kept_and_no_call_parted(told):
    steps = [
        (f"Thought {n}. " + "hm " * 500, call("dump", size=50, page=n), call("dump", size=60, page=n))
        for n in range(40)
    ]
    model = SmallModel(6000, [*steps, ("Done.",)])
    async with talking_to(model, told=told) as (_, agent, server):
        reply = await agent.run("Count the 北京 files.")
    assert reply.text == "Done."  # The server refuses a history with a call or a result left alone.
    assert (model.refused == 0) == told
    assert 2 <= len(model.read) <= 12
    assert "Thought 0." in model.read[0]
    [opening] = server.requests[-1].user_texts
    assert "SUMMARY" in opening and opening.endswith("Count the 北京 files.")
    assert "Thought 39." in server.requests[-1].raw.decode()
    assert reply.usage.output == sum(len(step[0]) // 4 for step in steps) + 1 + 7 * len(model.read)


async def test_a_history_far_over_the_context_is_read_in_parts():
    model = SmallModel(10**6, [(f"Fact {n}. " + "so " * 600,) for n in range(21)])
    async with talking_to(model, told=False) as (_, agent, _):
        for n in range(20):
            await agent.run(f"Question {n}")
        model.window = 2500  # As after a change to a smaller model.
        assert (await agent.run("And now?")).reason == "completed"
    assert all(f"Fact {n}." in "".join(model.read) for n in range(15))
    assert all("SUMMARY" in part for part in model.read[1:])


async def test_one_result_that_is_too_long_is_pruned():
    model = SmallModel(3000, [("", call("dump", size=25_000)), ("Done.",)])
    async with talking_to(model, told=True) as (_, agent, server):
        assert (await agent.run("Go.")).text == "Done."
    assert server.requests[-1].tool_results == [PRUNED[0].text]


async def test_a_prompt_that_cannot_fit_fails_and_the_session_goes_on():
    model = SmallModel(3000, [("One.",), ("Two.",)])
    async with talking_to(model, told=False) as (_, agent, server):
        await agent.run("Hello.")
        with pytest.raises(ContextOverflow):
            await agent.run("long " * 100_000)
        assert len(server.requests) == 2
        assert (await agent.run("Never mind.")).text == "Two."


async def test_a_failed_summary_loses_nothing_and_is_reported():
    notices, model = [], SmallModel(6000, [("so " * 700,)] * 11, summary="")
    async with talking_to(model, told=True, notices=notices) as (_, agent, server):
        for n in range(11):
            await agent.run(f"Question {n}")
    assert "could not be summarised: compatible/x sent an empty reply" in notices[0].text
    assert len(server.requests[-1].user_texts) == 11


async def test_compact_now_outlasts_the_process():
    model = SmallModel(10**6, [("One.",), ("Two.",)])
    async with talking_to(model, told=False) as (harness, agent, server):
        commands = harness.kernel.get(Commands)
        assert await commands.run(agent, "/compact") == "Nothing was compacted."
        await agent.run("First")
        assert await commands.run(agent, "/compact the names") == "The history is summarised."
        assert server.requests[-1].system.endswith("the names")
        assert not await agent.compact()
        await agent.aclose()
        await (await harness.agent(session=agent.id)).run("Second")
    said = "".join(server.requests[-1].user_texts)
    assert "SUMMARY" in said and "Second" in said and "First" not in said


async def test_stop_ends_a_compaction_and_leaves_the_history():
    model = SmallModel(10**6, [("One.",)], summary=Reply("Half", hold=(hold := Hold())))
    async with talking_to(model, told=False) as (_, agent, _), trio.open_nursery() as nursery:
        await agent.run("First")
        nursery.start_soon(agent.compact)
        await hold.wait_async()
        agent.stop()
    assert not of(Compaction, agent.session.events)


async def test_without_the_plugin_compact_says_so():
    async with scripted([], overrides=[{"id": "compaction", "disabled": True}]) as (harness, _):
        with pytest.raises(SnaffleError, match="Enable the row"):
            await (await harness.agent()).compact()


async def test_keeping_more_than_the_threshold_is_refused():
    with pytest.raises(ConfigError, match="keep must be less than threshold"):
        async with scripted([], overrides=[{"id": "compaction", "config": {"keep": 0.9}}]):
            pass


@pytest.mark.parametrize(
    "summary",
    [
        Reply("The user", finish="length"),
        Reply("No.", finish="refusal"),
        Reply("<think>Hm</think>"),
        Reply(" "),
        Reply("<tool_call>{}</tool_call>"),
    ],
    ids=["cut", "refused", "only thinking", "empty", "a call"],
)
async def test_only_a_whole_summary_replaces_the_history(summary):
    model = SmallModel(10**6, [("One.",), ("Two.",)], summary=summary)
    async with talking_to(model, told=False) as (_, agent, server):
        await agent.run("Never touch prod.")
        with pytest.raises(ModelError, match=r"summary|no answer|empty reply"):
            await agent.compact()
        assert agent.usage.output == 1 + 5 * len(model.read)
        await agent.run("Next.")
    assert server.requests[-1].user_texts == ["Never touch prod.", "Next."]


async def test_an_overflow_in_unknown_words_is_found_out_by_a_shorter_request():
    def answer(request):
        return failure(400, "Error 1261") if len(request.raw) > 12_000 else "word " * 300

    answer.window = None
    async with talking_to(answer, told=False) as (_, agent, server):
        for _ in range(12):
            assert (await agent.run("more " * 100)).reason == "completed"
    assert of(Compaction, agent.session.events)
    assert agent.usage.output == 5 * sum(len(request.raw) <= 12_000 for request in server.requests)


async def test_a_rejection_that_is_not_about_length_leaves_the_history():
    def answer(request):
        return failure(400, "Error 7") if b"Forbidden" in request.raw else "word " * 300

    answer.window = None
    async with talking_to(answer, told=False) as (_, agent, _):
        for _ in range(6):
            await agent.run("more " * 100)
        with pytest.raises(ModelError, match="Error 7"):
            await agent.run("Forbidden")
    assert not of(Compaction, agent.session.events)


def like_ollama(request):
    """Drops the oldest messages until the rest fit in 4,096 tokens, and counts what is left."""
    sizes = [len(str(message["content"])) // 4 + 4 for message in request.messages]
    whole = sum(sizes) <= 4096
    while sum(sizes) > 4096 and len(sizes) > 2:
        del sizes[1]
    return Reply("Read all." if whole else "Guessed.", usage=(min(sum(sizes), 4096), 3))


@pytest.mark.parametrize("settings", [{}, {"context_window": 32768}])
async def test_no_answer_stands_that_ollama_gave_to_part_of_the_history(server, settings):
    server.script, overrides = like_ollama, [{"id": "providers", "config": {"ollama": settings}}]
    async with open_harness(
        profile="minimal", model="ollama/x", base_url=server.url, overrides=overrides
    ) as harness:
        agent = await harness.agent()
        for _ in range(20):
            assert (await agent.run("some ordinary words here " * 100)).text == "Read all."
        assert len(of(RequestRetry, agent.session.events)) == 1  # From then on, the context is known.
        with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"):
            await agent.run("word " * 9000)
        assert (await agent.run("Never mind.")).text == "Read all."
        assert "Guessed." not in str(agent.session.events)
