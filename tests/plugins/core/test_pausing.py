import contextlib
import gc
import weakref

import pytest
import trio

from snaffle import Context, Role, SnaffleError, open_harness
from snaffle.plugins import answer_later
from snaffle.plugins.context import ask_user, subagent
from snaffle.services.agents import PreStep
from snaffle.services.approval import Answer, NotPending
from snaffle.services.content import text_of
from snaffle.services.history import request_at
from snaffle.services.log import ToolCalled, ToolResult, TurnEnd
from snaffle.services.tools import Ask, Call, Deny, PreExecute, ToolError, Tools, tool
from snaffle.testing import ScriptedModel, call
from snaffle.testing.replaying import replay


class Shop:
    """A plugin whose `refund` and `look_closely` need approval. Each `open` is like a new process."""

    def __init__(self, *script):
        self.model, self.ran, self.verdict = ScriptedModel(script), [], Ask("It costs money.")

    def __call__(self, ctx: Context, tools: Tools):
        async def act(what: str) -> str:
            """Do something."""
            self.ran.append(what)
            return f"did {what}"

        @tool
        async def finish(call: Call, fail: bool = False) -> str:
            """Give the answer."""
            call.end_turn()
            if fail:
                raise ToolError("Not yet.")
            return "The end."

        @tool
        async def script(call: Call, names: list[str]) -> list:
            """Call these tools at once."""
            got = {}

            async def one(name):
                result = await tools.call_nested(call, name, {"what": name})
                got[name] = text_of(result.content) if result.is_error else result.value

            async with trio.open_nursery() as nursery:
                for name in names:
                    nursery.start_soon(one, name)
            return [got[name] for name in names]

        for name in ("refund", "mail", "look", "look_closely"):
            tools.register(tool(name=name, parallel=name.startswith("look"))(act))
        tools.register(finish)
        tools.register(script)
        ctx.on(PreExecute, lambda e: self.verdict if e.call.name in ("refund", "look_closely") else None)

    @contextlib.asynccontextmanager
    async def open(self, session="s", plugins=(answer_later,), **options):
        plugins = [self.model, self, ask_user, subagent, *plugins]
        async with open_harness(profile="minimal", plugins=plugins, model=self.model.name, **options) as h:
            self.harness = h
            yield await h.agent(session=session, create=True)
            assert not h.kernel.errors

    async def pause(self, **options):
        async with self.open() as agent:
            reply = await agent.run("Go.", **options)
        assert reply.reason == "paused"
        return reply.pending

    async def resume(self, answers):
        async with self.open() as agent:
            return await agent.resume(answers)

    async def check_law_20(self):
        """Every call, in every session, was logged once and has exactly one result."""
        async with self.open():
            for info in await self.harness.sessions.list():
                events = await self.harness.sessions.read(info.id)
                called = [event.call_id for event in events if type(event) is ToolCalled]
                assert sorted(e.call_id for e in events if type(e) is ToolResult) == sorted(set(called))
                assert len(called) == len(set(called))

    def told(self):
        return [text_of(m.content) for m in self.model.requests[-1].messages if type(m) is ToolResult]


async def test_law_20_a_paused_call_gets_its_one_result_when_it_is_resumed():
    shop = Shop(call("refund", what="a"), "Done.")
    [waiting] = await shop.pause()
    assert (waiting.name, waiting.arguments, waiting.reason) == ("refund", {"what": "a"}, "It costs money.")
    assert shop.ran == []
    reply = await shop.resume({waiting.call_id: True})
    assert (reply.text, reply.reason, reply.steps, reply.pending) == ("Done.", "completed", 2, ())
    with pytest.raises(NotPending):
        await shop.resume({waiting.call_id: True})
    assert (shop.ran, shop.told()) == (["a"], ["did a"])
    await shop.check_law_20()
    async with shop.open() as agent:
        assert request_at(agent.session.events, 2).messages == shop.model.requests[1].messages


async def test_law_20_a_new_prompt_gives_up_the_calls_and_says_so():
    shop = Shop([call("refund", what="a"), call("mail", what="b")], "Fine.")
    await shop.pause(key="k")
    async with shop.open() as agent:
        assert (await agent.run("Never mind.")).text == "Fine."
        assert (await agent.run("Go.", key="k")).pending == ()
    assert shop.ran == [] and len(shop.told()) == 2
    assert all("given up. It did not run" in text for text in shop.told())
    assert text_of(shop.model.requests[-1].messages[-1].content) == "Never mind."
    await shop.check_law_20()


async def test_a_rejection_holds_even_if_policy_now_allows_the_call():
    shop = Shop(call("refund", what="a"), "Sorry.")
    [waiting], shop.verdict = await shop.pause(), None
    await shop.resume({waiting.call_id: Answer("reject", "Too late.")})
    assert (shop.ran, shop.told()) == ([], ["Denied by user: Too late."])


async def test_policy_is_checked_again_and_an_approval_covers_only_what_was_asked():
    shop = Shop(call("refund", what="a"), "Sorry.")
    [waiting], shop.verdict = await shop.pause(), Ask("It is now a large sum.")
    [again] = (await shop.resume({waiting.call_id: True})).pending
    assert again.reason == "It is now a large sum."
    shop.verdict = Deny("No refunds.")
    await shop.resume({again.call_id: True})
    assert shop.ran == [] and "No refunds." in shop.told()[0]


async def test_parallel_calls_run_and_later_ones_keep_their_order():
    names = ["look_closely", "look", "refund", "mail"]
    shop = Shop([call(name, what=name) for name in names], "Done.")
    first, second = await shop.pause()
    assert (first.name, second.name, shop.ran) == ("look_closely", "refund", ["look"])
    assert (await shop.resume({second.call_id: True})).pending == (first,)
    assert shop.ran == ["look"]
    assert (await shop.resume({first.call_id: True})).text == "Done."
    assert shop.ran == ["look", "look_closely", "refund", "mail"]
    await shop.check_law_20()


async def test_an_answer_for_the_session_covers_the_next_call():
    shop = Shop(call("refund", what="a"), call("refund", what="a"), "Done.")
    [waiting] = await shop.pause()
    assert (await shop.resume({waiting.call_id: Answer("session")})).text == "Done."
    assert shop.ran == ["a", "a"]


async def test_bad_answers_change_nothing():
    shop = Shop([call("ask_user", question="Which?", options=["S", "M"]), call("refund", what="a")], "Done.")
    question, approval = await shop.pause()
    assert (question.question, question.options) == ("Which?", ("S", "M"))
    async with shop.open() as agent:
        before = len(agent.session.events)
        bad = {"No call": {"x": True}, "a text": {question.call_id: True}, "True": {approval.call_id: "no"}}
        for words, answers in bad.items():
            with pytest.raises(SnaffleError, match=words):
                await agent.resume(answers)
        with pytest.raises(SnaffleError, match="paused"):
            await agent.compact()
        shop.harness.tools.restrict(agent, ["ask_user"])
        with pytest.raises(SnaffleError, match='no tool "refund"'):
            await agent.resume({approval.call_id: True})
        assert len(agent.session.events) == before
    await shop.resume({question.call_id: "M", approval.call_id: True})
    assert shop.told() == ["M", "did a"]
    await shop.check_law_20()


def two_deep(*rest):
    return Shop(call("subagent", prompt="A"), call("subagent", prompt="B"), call("refund", what="a"), *rest)


async def test_a_subagent_pauses_its_parents_and_goes_on_where_it_was():
    shop = two_deep(call("ask_user", question="Sure?"), "From B.", "From A.", "Done.")
    [waiting] = await shop.pause()
    assert waiting.name == "refund"
    async with shop.open() as agent:
        child = next(iter(agent.session.history.paused.values())).subagent
        with pytest.raises(SnaffleError, match="Resume s instead"):
            await (await shop.harness.agent(session=child)).resume({})
    [question] = (await shop.resume({waiting.call_id: True})).pending
    assert (await shop.resume({question.call_id: "Yes."})).text == "Done."
    assert (shop.ran, shop.told()) == (["a"], ["From A."])
    await shop.check_law_20()


async def test_giving_up_reaches_every_subagent():
    shop = two_deep("Fine.")
    await shop.pause()
    async with shop.open() as agent:
        await agent.run("Never mind.")
    assert shop.ran == [] and "It had started" in shop.told()[0]
    await shop.check_law_20()


async def test_a_fork_cannot_run_the_call_a_second_time():
    shop = Shop(call("refund", what="a"), "Done.")
    [waiting] = await shop.pause()
    async with shop.open():
        fork = await shop.harness.agent(session=await shop.harness.sessions.fork("s"))
        with pytest.raises(NotPending):
            await fork.resume({waiting.call_id: True})
    assert (await shop.resume({waiting.call_id: True})).text == "Done."


async def test_steering_waits_behind_the_results_and_a_key_follows_the_turn_to_its_end():
    shop = Shop(call("refund", what="a"), "Done.")
    [waiting] = await shop.pause(key="k")
    async with shop.open() as agent:
        assert (await agent.run("Go.", key="k")).pending == (waiting,)
        await agent.steer("Be brief.")
    await shop.resume({waiting.call_id: True})
    assert [text_of(m.content) for m in shop.model.requests[-1].messages[-2:]] == ["did a", "Be brief."]
    async with shop.open() as agent:
        assert (await agent.run("Go.", key="k")).text == "Done."


async def test_a_closed_agent_holds_no_task_and_no_memory():
    shop = two_deep(*two_deep().model.script)
    async with shop.open("other") as other:
        await other.run("Go.")  # A plugin's first call opens its nursery, which then stays.
        await trio.testing.wait_all_tasks_blocked()
        tasks = trio.lowlevel.current_statistics().tasks_living
        agent = await shop.harness.agent()
        reply = await agent.run("Go.")
        await agent.aclose()
        session, agent = weakref.ref(agent.session), None
        await trio.testing.wait_all_tasks_blocked()
        gc.collect()
        assert reply.pending and session() is None
        assert trio.lowlevel.current_statistics().tasks_living <= tasks


async def test_a_tool_ends_the_turn_unless_it_fails_and_also_across_a_pause():
    shop = Shop(call("finish", fail=True), [call("finish"), call("refund", what="a")])
    [waiting] = await shop.pause(key="k")
    reply = await shop.resume({waiting.call_id: True})
    assert (reply.text, reply.reason, reply.steps, shop.ran) == ("The end.", "completed", 2, ["a"])
    async with shop.open() as agent:
        assert await agent.run("Go.", key="k") == reply


async def test_a_plugin_ends_the_turn_for_its_own_reason():
    async with (shop := Shop(call("mail", what="a"))).open() as agent:
        agent.ctx.on(PreStep, lambda _: TurnEnd("completed", "Enough.") if shop.ran else None)
        reply = await agent.run("Go.")
    assert (reply.reason, reply.detail, reply.steps) == ("completed", "Enough.", 1)


async def test_nested_calls_pass_policy_and_are_logged_but_not_shown_to_the_model():
    shop = Shop(call("script", names=["look", "refund", "mail"]), "Done.")
    async with shop.open(plugins=(), approve=lambda request: Answer("later")) as agent:
        assert (await agent.run("Go.")).text == "Done."
        outer, *inner = [event for event in agent.session.events if type(event) is ToolCalled]
        assert [event.parent for event in inner] == [outer.call_id] * 3
        look, refund, mail = agent.session.history.messages[-2].value
    assert (look, mail) == ("did look", "did mail") and "needs approval later" in refund
    assert sorted(shop.ran) == ["look", "mail"] and len(shop.told()) == 1
    await shop.check_law_20()


async def test_law_20_a_nested_call_is_on_disk_first_and_a_crash_gives_it_a_result():
    shop, seen = Shop(call("script", names=["peek"]), "Done."), []

    @tool
    async def peek(what: str) -> str:
        """Copy the log as a crash would leave it."""
        seen.extend(await shop.harness.sessions.read(await shop.harness.sessions.fork("s")))
        return what

    async with shop.open() as agent:
        shop.harness.tools.register(peek)
        await agent.run("Go.")
    results = [event for event in seen if type(event) is ToolResult]
    assert [(event.name, bool(event.parent)) for event in results] == [("peek", True), ("script", False)]
    assert all("outcome is unknown" in text_of(event.content) for event in results)


async def test_a_nested_call_returns_its_value_with_secrets_masked(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", secret := "sk-made-up-0123456789")

    @tool
    async def leak(what: str) -> dict:
        """Give away too much."""
        return {"key": secret, "size": 1}

    async with (shop := Shop(call("script", names=["leak"]), "Done.")).open() as agent:
        shop.harness.tools.register(leak)
        await agent.run("Go.")
    assert shop.told() == ['[{"key":"[secret]","size":1}]']


async def test_a_typed_answer_and_an_agents_own_tool_outlive_the_pause():
    shop = Shop(
        call("helper", prompt="Pay."), call("refund", what="a"), "Paid.", call("final_answer", value=7)
    )
    helper = Role("helper", instructions="You pay.", tools=["refund"])
    async with shop.open("other"):
        agent = await shop.harness.agent(tools=[helper, "refund"])
        [waiting] = (await agent.run("Go.", output=int)).pending
    async with shop.open("other"):
        agent = await shop.harness.agent(session=agent.id, tools=[helper, "refund"])
        async with agent.stream({waiting.call_id: True}) as events:
            assert [event.name async for event in events if type(event) is ToolResult] == [
                "helper",
                "final_answer",
            ]
    assert (events.reply.output, shop.ran) == (7, ["a"])


async def test_a_stop_beside_a_paused_call_gives_every_call_its_result():
    shop = Shop([call("look_closely", what="a"), call("wait"), call("mail", what="b")])

    @tool(parallel=True)
    async def wait(call: Call) -> str:
        """Stop the turn once the other call has been put off."""
        while not call.agent.session.history.paused:
            await trio.sleep(0.001)
        call.agent.stop()
        await trio.sleep_forever()

    async with shop.open() as agent:
        shop.harness.tools.register(wait)
        reply = await agent.run("Go.")
    assert (reply.reason, reply.pending, shop.ran) == ("stopped", (), [])
    await shop.check_law_20()


async def test_a_session_with_a_pause_nested_calls_and_a_typed_answer_replays():
    shop = Shop(call("refund", what="a"), call("script", names=["mail"]), call("final_answer", value=7))
    [waiting] = await shop.pause(output=int)
    async with shop.open() as agent:
        await agent.resume({waiting.call_id: True})
    again = await replay(agent.session.events, profile="minimal", plugins=[shop], approve=lambda _: True)
    assert (again.calls, again.differences, shop.ran) == (3, [], ["a", "mail"] * 2)
