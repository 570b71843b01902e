import math
import threading

import pytest
import trio

from snaffle import Call, ToolError, tool
from snaffle.testing import call
from tests.plugins.core.tools.rig import open_rig, text


def asked(arguments):
    return arguments.get("timeout")


@pytest.mark.parametrize(
    ("own", "config", "arguments", "seconds"),
    [
        (None, {}, {}, 120),
        (None, {"default": 7}, {}, 7),
        (3, {"default": 7}, {}, 3),
        (3, {"tools": {"wait": 9}}, {}, 9),
        (asked, {}, {"timeout": 500}, 500),
        (asked, {}, {}, 120),
        (asked, {"tools": {"wait": 9}}, {"timeout": 500}, 9),
        (math.inf, {}, {}, None),
    ],
)
async def test_which_timeout_applies(own, config, arguments, seconds, autojump_clock):
    @tool(timeout=own)
    async def wait(call: Call, timeout: float | None = None) -> str:
        call.progress("Started.")
        await trio.sleep(1000)
        return "Done."

    async with open_rig(wait, timeouts=config) as rig:
        began = trio.current_time()
        said = await rig.says("wait", **arguments)
        assert trio.current_time() - began == (seconds or 1000)
    assert said.startswith(f"wait timed out after {seconds} s. It was cancelled" if seconds else "Done.")
    assert said.endswith("so far:\nStarted." if seconds else "Done.")


@pytest.mark.parametrize("by", ["timeout", "stop"])
async def test_a_task_that_ignores_cancellation_does_not_hold_the_session(by, autojump_clock):
    released = trio.Event()

    @tool(timeout=1)
    async def stubborn():
        if by == "stop":
            rig.agent.stop()
        with trio.CancelScope(shield=True):
            await released.wait()

    async with open_rig(stubborn) as rig:
        [result] = await rig.turn(call("stubborn"))
        released.set()
    assert result.is_error and "outcome is unknown" in text(result)


async def test_a_thread_is_abandoned_and_can_tell(autojump_clock):
    released, calls = threading.Event(), []

    @tool(timeout=1)
    def stubborn(call: Call):
        calls.append(call)
        released.wait()

    async with open_rig(stubborn) as rig:
        said = await rig.says("stubborn")
        released.set()
        while not calls:
            await trio.lowlevel.checkpoint()
        assert "could not be stopped" in said and calls[0].cancelled


@pytest.mark.parametrize(
    ("idempotent", "errors", "attempts", "fails"),
    [
        (True, [OSError(), OSError()], 3, False),
        (True, [OSError()] * 5, 3, True),
        (True, [ToolError("No.")], 1, True),
        (False, [OSError()], 1, True),
    ],
)
async def test_retry_is_for_idempotent_tools(idempotent, errors, attempts, fails, autojump_clock):
    given = []

    @tool(idempotent=idempotent)
    async def flaky(items: list[int]):
        given.append(items.pop())
        if len(given) <= len(errors):
            raise errors[len(given) - 1]

    async with open_rig(flaky) as rig:
        assert (await rig.call("flaky", items=[1])).is_error == fails
    assert given == [1] * attempts
