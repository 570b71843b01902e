import gc
import json
import socket

import pytest
import trio

from snaffle import open_harness
from snaffle.plugins.web.logs import Log
from snaffle.services.agents import Agents
from snaffle.services.llm import ModelError, ReasoningDelta, TextDelta
from snaffle.testing import ScriptedModel, call
from tests.model_server import Hold, ModelServer, Reply
from tests.plugins.web.rig import ask_first, eventually, held, open_rig


def texts(events):
    return [event["content"][0]["text"] for event in events]


async def test_a_turn_with_a_tool():
    async with open_rig([call("greet", name="Ada"), "Done."]) as rig:
        id = await rig.session()
        reply = await rig.say(id, "Greet Ada.", wait=True)
        assert (reply["text"], reply["reason"], reply["steps"]) == ("Done.", "completed", 2)
        assert texts(await rig.events(id, "tool/result")) == ["Hello, Ada!"]
        [listed] = await rig.ok("GET", "/api/sessions")
        assert (listed["id"], listed["title"], listed["state"]) == (id, "Greet Ada.", "idle")


async def test_rename_search_fork_export_and_delete():
    async with open_rig(["Paris.", "Rome."]) as rig:
        id, other = await rig.session("France?"), await rig.session("Italy?")
        await rig.ok("PATCH", f"/api/sessions/{id}", title="Capitals")
        assert [s["title"] for s in await rig.ok("GET", "/api/sessions?q=paris")] == ["Capitals"]
        fork = (await rig.ok("POST", f"/api/sessions/{id}/fork"))["id"]
        assert texts(await rig.events(fork, "assistant/message")) == ["Paris."]
        assert "Paris." in (await rig.http.get(f"/api/sessions/{id}/export?format=markdown")).text
        lines = (await rig.http.get(f"/api/sessions/{id}/export")).text.splitlines()
        assert [json.loads(line) for line in lines] == await rig.events(id)
        await rig.ok("DELETE", f"/api/sessions/{id}")
        assert {s["id"] for s in await rig.ok("GET", "/api/sessions")} == {other, fork}
        await rig.refused("GET", f"/api/sessions/{id}", 404)


async def test_bad_requests_name_their_cause(tmp_path):
    async with open_rig() as rig:
        turns = f"/api/sessions/{await rig.session()}/turns"
        assert "unknown field `txt`" in await rig.refused("POST", turns, txt="Hi")
        assert "empty" in await rig.refused("POST", turns, text=" \n")
        assert 'Unknown provider "nope"' in await rig.refused("POST", turns, text="Hi", model="nope/x")
        for folder in (str(tmp_path / "absent"), "a\0b", "~nobody-of-this-name", "x" * 5000):
            assert "not a folder" in await rig.refused("POST", "/api/sessions", workspace=folder)
        for body in (b"{", b'{"text": "\xff"}', b"[" * 100_000):
            assert (await rig.http.post(turns, content=body)).status_code == 400
        await rig.refused("POST", "/api/sessions/absent/turns", 404, text="Hi")
        await rig.refused("GET", "/api/sessions/%00", 404)
        assert "whole number" in await rig.refused("GET", "/api/sessions?limit=-1")


async def test_a_failed_turn_is_reported_and_the_next_one_runs():
    async with open_rig([ModelError("No balance."), "Fine."]) as rig:
        id = await rig.session()
        failed = await rig.say(id, "One", wait=True)
        assert (failed["reason"], failed["detail"]) == ("error", "No balance.")
        assert (await rig.say(id, "Two", wait=True))["text"] == "Fine."


async def test_steering_joins_the_turn_and_queueing_follows_it():
    first, reached, release = held("First.")
    async with open_rig([first, "Steered.", "Queued."]) as rig:
        id = await rig.session()
        await rig.say(id, "Go.")
        await reached.wait()
        dropped = (await rig.say(id, "Never mind."))["queued"]
        await rig.say(id, "Then this.")
        await rig.say(id, "In French.", steer=True)
        assert await rig.ok("DELETE", f"/api/sessions/{id}/queue/{dropped}") == {"unsent": ["Never mind."]}
        assert "Stop it first" in await rig.refused("DELETE", f"/api/sessions/{id}", 409)
        async with rig.stream(f"/api/sessions/{id}/stream") as stream:
            release.set()
            await stream.until("state", state="idle")
        assert texts(await rig.events(id, "user/message")) == ["Go.", "In French.", "Then this."]
        assert len(await rig.events(id, "turn/end")) == 2


async def test_stop_ends_the_turn_and_hands_back_the_queue():
    first, reached, _ = held("Never.")
    async with (
        open_rig([first]) as rig,
        rig.stream(f"/api/sessions/{(id := await rig.session())}/stream") as s,
    ):
        await rig.say(id, "Go.")
        await reached.wait()
        await rig.say(id, "Later.")
        assert await rig.ok("POST", f"/api/sessions/{id}/stop") == {"unsent": ["Later."]}
        assert (await s.until("turn/end"))["reason"] == "stopped"


async def test_a_turn_outlives_its_client_and_a_stream_resumes_with_no_gap_or_duplicate():
    hold = Hold()
    with ModelServer([Reply(["One ", "two ", hold, "three."])]) as server:
        async with open_rig(model="compatible/x", base_url=server.url) as rig:
            path = f"/api/sessions/{(id := await rig.session())}/stream"
            async with rig.stream(path) as first, trio.open_nursery() as nursery:
                nursery.start_soon(lambda: rig.say(id, "Count.", wait=True))
                await first.find(lambda event: event.get("text", "").endswith("two "))
                nursery.cancel_scope.cancel()
            before = [event for event in first.seen if "seq" in event]
            async with rig.stream(path, **{"last-event-id": str(before[-1]["seq"])}) as second:
                assert (await second.until("chunk/text"))["text"] == "One two "
                hold.release()
                assert (await second.until("turn/end"))["reason"] == "completed"
            assert before + [event for event in second.seen if "seq" in event] == await rig.events(id)
            sent = await rig.http.get(f"/api/sessions/{id}/steps/1/request")
            assert sent.content == server.requests[0].raw


async def test_a_stalled_client_holds_up_neither_turns_nor_the_shutdown():
    """It is sent far more than the sockets' buffers hold, and reads none of it."""
    with trio.socket.socket() as stalled:
        async with open_rig(lambda request: "x" * 1_000_000) as rig:
            id = await rig.session()
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await stalled.connect(("127.0.0.1", rig.port))
            head = f"GET /api/sessions/{id}/stream HTTP/1.1\r\nhost: localhost\r\n"
            await stalled.send(f"{head}authorization: Bearer {rig.web.token}\r\n\r\n".encode())
            await stalled.recv(1)
            for _ in range(12):
                assert (await rig.say(id, "More.", wait=True))["reason"] == "completed"
            async with rig.stream(f"/api/sessions/{id}/stream") as stream:
                await stream.until("state")
            [server] = [plugin for plugin in rig.harness.kernel.plugins() if plugin.name == "web"]
            await server.unload()


async def test_an_idle_session_holds_no_lock_and_no_memory_and_keeps_its_model():
    async with open_rig(lambda request: request.model, idle_seconds=0) as rig:
        id = (await rig.ok("POST", "/api/sessions", model="scripted/other"))["id"]
        agents = rig.harness.kernel.get(Agents)
        await eventually(lambda: not agents.find(id))
        async with rig.stream(f"/api/sessions/{id}/stream") as stream:
            assert (await rig.say(id, "Hi.", wait=True))["text"] == "scripted/other"
            await stream.until("turn/end")
        await eventually(lambda: not agents.find(id))
        await (await rig.harness.sessions.open(id)).aclose()

        def forgotten():
            gc.collect()
            return not any(type(thing) is Log and thing.id == id for thing in gc.get_objects())

        await eventually(forgotten)


async def test_a_session_that_another_harness_writes_can_be_watched_but_not_joined():
    model = ScriptedModel(["From elsewhere."])
    async with open_rig() as rig, open_harness(profile="minimal", plugins=[model], model=model.name) as other:
        agent = await other.agent()
        async with rig.stream(f"/api/sessions/{agent.id}/stream") as stream:
            await stream.until("state")
            await agent.run("Hi.")
            assert texts([await stream.until("assistant/message")]) == ["From elsewhere."]
        await rig.refused("POST", f"/api/sessions/{agent.id}/turns", 409, text="Me too.")


@pytest.mark.parametrize(
    ("answer", "result"),
    [({"choice": "once"}, "Hello, Ada!"), ({"choice": "reject", "reason": "Shy."}, "Shy.")],
)
async def test_an_approval(answer, result):
    async with open_rig([call("greet", name="Ada"), "Done."], [ask_first]) as rig:
        async with rig.stream(f"/api/sessions/{(id := await rig.session())}/stream") as stream:
            await rig.say(id, "Greet Ada.")
            asked = await stream.until("approval/request")
            assert (asked["name"], asked["arguments"], asked["session"]) == ("greet", {"name": "Ada"}, id)
            assert await rig.ok("GET", "/api/approvals") == [asked]
            assert (await rig.ok("GET", f"/api/sessions/{id}"))["state"] == "waiting"
            await rig.refused("POST", f"/api/questions/{asked['id']}", 404, text="Yes")
            await rig.ok("POST", f"/api/approvals/{asked['id']}", **answer)
            await rig.refused("POST", f"/api/approvals/{asked['id']}", 404, choice="once")
            await stream.until("approval/closed", id=asked["id"])
            await stream.find(lambda event: event == {"type": "state", "state": "idle"})
        assert result in texts(await rig.events(id, "tool/result"))[0]


async def test_allowing_for_the_session_outlasts_an_idle_spell():
    greet = call("greet", name="Ada")
    async with open_rig([greet, "Done.", greet, "Again."], [ask_first], idle_seconds=0) as rig:
        async with rig.stream(f"/api/sessions/{(id := await rig.session())}/stream") as stream:
            await rig.say(id, "Greet Ada.")
            asked = await stream.until("approval/request")
            await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="session")
        await eventually(lambda: not rig.harness.kernel.get(Agents).find(id))
        assert (await rig.say(id, "Again.", wait=True))["text"] == "Again."


async def test_the_hosts_own_agents_do_not_wait_for_a_browser():
    async with open_rig([call("greet", name="Ada"), "Done."], [ask_first]) as rig:
        agent = await rig.harness.agent()
        await agent.run("Greet Ada.")
        assert "nobody to ask" in texts(await rig.events(agent.id, "tool/result"))[0]


async def test_a_subagents_approval_and_question_come_to_its_parent_which_links_to_it():
    child = [call("greet", name="Ada"), call("ask_user", question="Who next?", options=["Bo"]), "Report."]
    script = [call("subagent", prompt="Greet."), *child, "Done."]
    async with open_rig(script, [ask_first], profile="default") as rig:
        async with rig.stream(f"/api/sessions/{(id := await rig.session())}/stream") as stream:
            await rig.say(id, "Delegate.")
            asked = await stream.until("approval/request")
            assert asked["session"] != id
            assert f"/api/approvals/{asked['id']}" in await rig.html(f"/sessions/{id}")
            [started] = await rig.events(id, "tool/call")
            inspector, link = (
                f"/ui/sessions/{id}/events/{started['seq']}",
                f"/sessions/{asked['session']}/traj",
            )
            assert link in (await rig.ok("GET", inspector))["html"]
            await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="once")
            question = await stream.until("question/request", text="Who next?", options=["Bo"])
            assert "Who next?" in await rig.html(f"/sessions/{id}")
            await rig.ok("POST", f"/api/questions/{question['id']}", text="Cy")
            await stream.until("turn/end")
        assert texts(await rig.events(asked["session"], "tool/result")) == ["Hello, Ada!", "Cy"]
        assert link in (await rig.ok("GET", inspector))["html"]
        assert f'href="/sessions/{id}">Parent' in await rig.html(f"/sessions/{asked['session']}")


async def test_a_session_goes_on_after_any_row_is_reloaded():
    async with open_rig(lambda request: "Here.") as rig:
        id = await rig.session("Hi.")
        for row in ("session-store", "sessions", "llm", "approval", "tools", "agent-loop", "credentials"):
            async with rig.stream(f"/api/sessions/{id}/stream") as stream:
                await stream.until("state")
                await rig.ok("POST", "/ui/plugins", id=row)
                await rig.harness.kernel.settle()
            assert (await rig.say(id, "Still there?", wait=True))["text"] == "Here.", row


async def test_usage_has_its_zeros_and_stopping_an_unknown_session_is_an_error():
    async with open_rig(["Hi."]) as rig:
        id = await rig.session()
        zeros = {"input": 0, "output": 0, "cache_read": 0, "cache_write": 0}
        assert (await rig.ok("GET", f"/api/sessions/{id}"))["usage"] == zeros
        assert (await rig.say(id, "Hi.", wait=True))["usage"].keys() == zeros.keys()
        await rig.refused("POST", "/api/sessions/nothing/stop", 404)


async def test_acknowledged_messages_are_on_disk_and_go_with_the_next_one_after_a_crash(home):
    first, reached, _ = held("Never.")
    async with open_rig([first, "Ok."]) as rig:
        id = await rig.session()
        await rig.say(id, "Go.")
        await reached.wait()
        await rig.say(id, "In French.", steer=True)
        await rig.say(id, "Then this.")
        dropped = (await rig.say(id, "Never mind."))["queued"]
        (home / "sessions/crashed.jsonl").write_bytes((home / f"sessions/{id}.jsonl").read_bytes())
        assert (await rig.html("/sessions/crashed")).count("Waits until you go on") == 3
        assert await rig.ok("DELETE", f"/api/sessions/crashed/queue/{dropped}") == {"unsent": ["Never mind."]}
        await rig.refused("DELETE", f"/api/sessions/crashed/queue/{dropped}", 404)
        await rig.say("crashed", "Next.", wait=True)
        assert texts(await rig.events("crashed", "user/message")) == [
            "Go.",
            "In French.",
            "Then this.",
            "Next.",
        ]
        assert "Goes with" not in await rig.html("/sessions/crashed")


async def test_a_reply_that_fails_halfway_is_kept_and_marked_as_cut():
    async with open_rig() as rig:

        async def breaking(request, on_chunk):
            on_chunk(ReasoningDelta("Pondering"))
            on_chunk(TextDelta("Halfway"))
            raise ModelError("The line dropped.")

        rig.model.stream = breaking
        reply = await rig.say(id := await rig.session(), "Go.", wait=True)
        assert (reply["text"], reply["reason"]) == ("Halfway", "error")
        page = await rig.html(f"/sessions/{id}")
        assert all(words in page for words in ("Pondering", "Halfway", "cut short", "The line dropped."))
