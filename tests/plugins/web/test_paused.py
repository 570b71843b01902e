import base64

import trio

from snaffle.plugins.context import ask_user
from snaffle.services.llm import ModelError
from snaffle.testing import call
from tests.plugins.web.rig import NO_LOCAL, ask_first, open_rig

LATER = {"insert": [{"id": "answer-later", "name": "snaffle.plugins.answer_later"}]}


async def test_one_server_pauses_and_another_takes_the_answer():
    async with (
        open_rig([call("greet", name="Ada")], [ask_first], overrides=[NO_LOCAL, LATER]) as first,
        open_rig(["Done."], [ask_first]) as second,
    ):
        id = await first.session()
        path = f"/api/sessions/{id}"
        [waiting] = (await first.say(id, "Greet Ada.", wait=True))["pending"]
        assert await second.ok("GET", f"{path}/pending") == [waiting]
        assert (waiting["name"], waiting["arguments"]) == ("greet", {"name": "Ada"})
        assert "No call" in await first.refused("POST", f"{path}/resume", 409, answers={"x": True})
        assert "approval" in await first.refused("POST", f"{path}/resume", answers={waiting["call_id"]: "y"})
        answers = {waiting["call_id"]: {"choice": "once"}}
        reply = await second.ok("POST", f"{path}/resume", answers=answers, wait=True)
        assert (reply["text"], reply["pending"], reply["cost"]) == ("Done.", [], None)
        await second.refused("POST", f"{path}/resume", 409, answers=answers)
        assert len(await second.events(id, "tool/start")) == 1


async def test_an_open_question_can_be_put_off():
    async with open_rig([call("ask_user", question="Who?"), "Done."], [ask_user]) as rig:
        path = f"/api/sessions/{(id := await rig.session())}"
        async with rig.stream(f"{path}/stream") as stream:
            await rig.say(id, "Go.")
            asked = await stream.until("question/request", can_wait=True)
            await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="later")
            await stream.until("turn/end", reason="paused")
            while (await rig.ok("GET", path))["state"] != "idle":
                await trio.sleep(0.01)
            await rig.ok("POST", f"{path}/resume", answers={asked["call_id"]: "Ada"})
            assert (await stream.until("tool/result"))["content"][0]["text"] == "Ada"
            await stream.until("turn/end", reason="completed")


async def test_one_later_puts_off_all_the_calls_of_the_turn():
    calls = [call("greet", name=name) for name in ("Ada", "Bo", "Cy")]
    async with open_rig([calls, call("greet", name="Di")], [ask_first]) as rig:
        path = f"/api/sessions/{(id := await rig.session())}"
        async with rig.stream(f"{path}/stream") as stream:
            await rig.say(id, "Go.")
            asked = await stream.until("approval/request")
            await rig.ok("POST", f"/api/approvals/{asked['id']}", choice="later")
            await stream.until("turn/end", reason="paused")
            while (await rig.ok("GET", path))["state"] != "idle":
                await trio.sleep(0.01)
            answers = {each["call_id"]: True for each in await rig.ok("GET", f"{path}/pending")}
            assert len(answers) == 3
            await rig.ok("POST", f"{path}/resume", answers=answers)
            await stream.until("approval/request", arguments={"name": "Di"})


async def test_a_failed_turn_goes_on_with_no_new_message_and_a_finished_one_does_not():
    def fail(request):
        raise ModelError("No credit.")

    async with open_rig([fail, "Done."]) as rig:
        path = f"/api/sessions/{(id := await rig.session())}/resume"
        await rig.refused("POST", path, 409)
        files = [{"name": "a.txt", "data": base64.b64encode(b"One.").decode()}]
        assert (await rig.say(id, "Read it.", files=files, wait=True))["reason"] == "error"
        assert (await rig.ok("POST", path, wait=True))["text"] == "Done."
        await rig.refused("POST", path, 409)
        [said] = await rig.events(id, "user/message")
    assert [block["text"] for block in said["content"]] == [
        "Read it.",
        '\n\n<file name="a.txt">\nOne.\n</file>',
    ]
