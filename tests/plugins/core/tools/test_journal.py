"""Law 20, as `Tools.run_calls` keeps it for any loop."""

import threading

import pytest
import trio
import trio.testing

from snaffle import Call, tool
from snaffle.services.content import ToolCall
from snaffle.services.history import History
from snaffle.services.log import AssistantMessage, ToolCalled, ToolResult
from snaffle.services.sessions import Sessions
from snaffle.services.store import StoreError
from snaffle.services.tools import Ask, Execute, PostExecute, PreExecute
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, recorder, text


async def reply(rig, *whats):
    """Log a reply that calls `act` with each of these, which is also that call's id."""
    calls = tuple(ToolCall(what, "act", f'{{"what": "{what}"}}') for what in whats)
    rig.agent.session.append(AssistantMessage(calls), "model")
    await rig.agent.session.flush()
    return calls


async def stored(rig):
    """Return the events that a crash at this moment would leave."""
    return await rig.kernel.get(Sessions).read(rig.agent.id)


def story(events):
    marks = {"tool/start": "start", "tool/result": "result", "tool/call": "call"}
    return [
        f"{'wait' if getattr(event, 'waiting', False) else marks[event.type]} {event.call_id}"
        for event in events
        if event.type in marks
    ]


def watch_flushes(rig, monkeypatch, fail=False):
    session, syncs = rig.agent.session, []
    flush = session.flush

    async def watched(*, sync=False):
        if fail:
            raise StoreError("The disk is full.")
        await flush(sync=sync)
        syncs.extend([story(session.events)] if sync else [])

    monkeypatch.setattr(session, "flush", watched)
    return syncs


def ask_about(what):
    return lambda event: Ask("Sure?") if event.call.arguments["what"] == what else None


@pytest.mark.parametrize("whats", ["a", "abcd"])
async def test_calls_that_ask_nothing_cost_one_sync_and_two_events_each(whats, monkeypatch):
    seen = []

    @tool(parallel=True)
    async def act(what: str) -> None:
        seen.append(f"call {what}" in syncs[-1])

    async with open_rig(act) as rig:
        calls, syncs = await reply(rig, *whats), watch_flushes(rig, monkeypatch)
        results = await rig.tools.run_calls(calls, rig.agent)
        assert (seen, len(syncs)) == ([True] * len(whats), 1)
        assert [result.call_id for result in results] == list(whats)
        assert story(rig.agent.session.events) == [
            f"{kind} {w}" for kind in ("call", "result") for w in whats
        ]


async def test_the_log_shows_a_call_as_not_started_until_it_is_approved(monkeypatch):
    act, runs = recorder(parallel=True)
    answered = trio.Event()

    async def approve(_):
        await answered.wait()
        return True

    async with open_rig(act, approve=approve) as rig:
        await rig.listen(PreExecute, ask_about("a"))
        calls, syncs = await reply(rig, "a", "b"), watch_flushes(rig, monkeypatch)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.tools.run_calls, calls, rig.agent)
            await trio.testing.wait_all_tasks_blocked()
            history = History(await stored(rig))
            assert (history.waiting, history.started, list(history.unanswered)) == ({"a"}, set(), ["a"])
            answered.set()
        assert runs == ["b", "a"]
        assert syncs[-1][-1] == "start a"


@pytest.mark.parametrize("held_by", ["a policy", "its place"])
async def test_a_call_that_is_held_up_is_not_logged_as_started(held_by):
    @tool(parallel=True)
    async def act(what: str) -> None:
        if what == "b":
            await trio.sleep_forever()

    async def slow(event):
        if event.call.call_id == "c" and held_by == "a policy":
            await trio.sleep_forever()

    async with open_rig(act, tools={"max_parallel": 1 if held_by == "its place" else 3}) as rig:
        await rig.listen(PreExecute, slow)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.tools.run_calls, await reply(rig, *"abc"), rig.agent)
            await trio.testing.wait_all_tasks_blocked()
            assert sorted(story(await stored(rig))) == ["call a", "call b", "result a"]
            nursery.cancel_scope.cancel()
        _, running, held = [event for event in rig.agent.session.events if type(event) is ToolResult]
        assert "was running" in text(running) and "before this call ran" in text(held)


async def test_a_call_that_the_log_has_as_waiting_is_asked_about_again():
    (act, runs), asked = recorder(), []
    async with open_rig(act, approve=lambda request: asked.append(request) or True) as rig:
        await rig.listen(PreExecute, ask_about("a"))
        calls = await reply(rig, "a")
        rig.agent.session.append(ToolCalled("a", "act", {"what": "a"}, waiting=True), "model")
        await rig.tools.run_calls(calls, rig.agent)
        assert (len(asked), runs) == (1, ["a"])
        assert story(rig.agent.session.events) == ["wait a", "start a", "result a"]


@pytest.mark.parametrize("parallel", [False, True])
async def test_no_tool_runs_if_the_log_cannot_be_stored(parallel, monkeypatch):
    act, runs = recorder(parallel=parallel)
    async with open_rig(act) as rig:
        calls = await reply(rig, "a", "b")
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="disk is full"):
            watch_flushes(rig, patch, fail=True)
            await rig.tools.run_calls(calls, rig.agent)
        results = [event for event in rig.agent.session.events if type(event) is ToolResult]
        assert (runs, [text(each) for each in results]) == ([], ["The turn ended before this call ran."] * 2)


def printing(*pieces):
    @tool(timeout=5)
    async def build(call: Call) -> None:
        for piece in pieces:
            call.progress(piece)
        await trio.sleep_forever()

    return build


@pytest.mark.parametrize("end", ["stop", "timeout", "tool unloads", "middleware unloads"])
async def test_output_so_far_is_kept_masked_limited_and_marked(end, monkeypatch, autojump_clock):
    monkeypatch.setenv("BUILD_TOKEN", "tok-0123456789abcdef")
    build = printing("first tok-01234", "56789abcdef\n", "x" * 100_000, "\nlast tok-0123456789")

    async def wrap(event, next):
        return await next(event)

    async with open_rig(build) as rig, trio.open_nursery() as nursery:
        wrapper = await rig.listen(Execute, wrap)

        async def interrupt():
            await trio.sleep(1)
            if end == "stop":
                rig.agent.stop()
            elif end != "timeout":
                await (rig.kit if end == "tool unloads" else wrapper).unload()

        nursery.start_soon(interrupt)
        [result] = await rig.turn(call("build"))
        assert result.is_error and len(text(result)) <= 30_000
        assert "It was cut short. Its output so far:\nfirst [secret]\n" in text(result)
        assert text(result).endswith("\nlast [secret]")
        assert "tok-0" not in repr(await stored(rig))
        await rig.turn()
        assert result in rig.model.requests[-1].messages


async def test_a_stop_does_not_wait_long_for_a_policy_or_go_around_it(autojump_clock):
    async with open_rig(printing("private")) as rig:
        await rig.listen(PostExecute, lambda _: trio.sleep_forever())
        started = trio.current_time()
        with trio.move_on_after(1):
            await rig.turn(call("build"))
        assert trio.current_time() - started < 10
        assert "private" not in repr(rig.agent.session.events)


async def test_a_stop_during_the_review_does_not_lose_a_finished_result():
    async def review(_):
        rig.agent.stop()
        await trio.lowlevel.checkpoint()

    async with open_rig(recorder()[0]) as rig:
        await rig.listen(PostExecute, review)
        [result] = await rig.turn(call("act"))
        assert (text(result), rig.reply.reason) == ("did", "stopped")


async def test_sync_approvals_and_tools_do_not_use_trios_threads():
    @tool
    def act(what: str) -> bool:
        return threading.current_thread() is not threading.main_thread()

    async with open_rig(act, approve=lambda _: True) as rig:
        await rig.listen(PreExecute, ask_about("a"))
        limiter = trio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        async with limiter:
            with trio.fail_after(20):
                assert await rig.says("act", what="a") == "true"
