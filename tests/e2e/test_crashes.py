"""Sessions reopen after whatever ended their last writer."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from snaffle import tool
from snaffle.services.lines import decode
from snaffle.services.log import ToolCalled, ToolResult, TurnEnd, UserMessage
from snaffle.services.store import NoSession
from snaffle.testing import call
from tests import forks
from tests.agent_rig import assert_sound, of, scripted, texts
from tests.model_server import Hold, ModelServer, Reply

REPO = Path(__file__).parents[2]


def whole_notes(path):
    return [line[:-5] for line in path.read_bytes().split(b"\n") if line.endswith(b" done")]


async def test_law_20_after_200_kills_nothing_acknowledged_is_lost_and_no_call_ran_twice(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tests.e2e.crash_worker", tmp_path], cwd=REPO, capture_output=True
    )
    assert not (tmp_path / "failures").exists(), (tmp_path / "failures").read_text()
    assert done.returncode == 0, done.stderr.decode()
    logs = {}
    async with scripted([]) as (harness, _):
        for info in await harness.sessions.list():
            await (await harness.sessions.open(info.id)).aclose()
            logs[info.id] = events = await harness.sessions.read(info.id)
            assert_sound(events)
            asked = texts(of(UserMessage, events))
            assert asked == [f"Task {n}" for n in range(len(asked))]
    for event in map(decode, whole_notes(tmp_path / "acknowledged")):
        assert logs[event.session][event.seq - 1] == event
    effects = Counter(tuple(line.decode().split()) for line in whole_notes(tmp_path / "effects"))
    assert set(effects.values()) == {1}
    results = {(r.session, r.call_id): r for events in logs.values() for r in of(ToolResult, events)}
    for key, result in results.items():
        if "outcome is unknown" not in texts([result])[0]:
            assert (key in effects) == (not result.is_error)
    assert effects.keys() <= results.keys()
    assert sum("outcome is unknown" in text for text in texts(results.values())) >= 5
    assert sum(end.reason == "interrupted" for events in logs.values() for end in of(TurnEnd, events)) >= 50


async def test_a_log_cut_at_any_byte_resumes(home):
    ran = []

    @tool
    async def act(n: int) -> str:
        """Act."""
        ran.append(n)
        return "北京"

    def model(request):
        return [call("act", n=1), call("act", n=2)] if type(request.messages[-1]) is UserMessage else "Done."

    async with scripted(model, act) as (harness, _):
        agent = await harness.agent(session="s", create=True)
        await agent.run("Go 走", key="k")
        await agent.aclose()
        whole = (path := home / "sessions/s.jsonl").read_bytes()
        lines = whole.splitlines()
        for size in range(len(whole) + 1):
            path.write_bytes(whole[:size])
            kept = [decode(line) for line in whole[:size].split(b"\n") if line in lines]
            try:
                assert await harness.sessions.read("s") == kept
            except NoSession:
                assert not kept
            assert path.read_bytes() == whole[:size]
            around = whole[max(size - 2, 0) : size + 2]
            if size % 10 and around.isascii() and b"\n" not in around:
                continue  # Cuts that leave the same lines, with a rest of the same kind, resume alike.

            ran.clear()
            agent = await harness.agent(session="s", create=True)
            assert (await agent.run("Go 走", key="k")).text == "Done."
            await agent.aclose()
            events = [decode(line) for line in path.read_bytes().splitlines()]
            assert events[: len(kept)] == kept
            assert_sound(events)
            assert texts(of(UserMessage, events)) == ["Go 走"]
            assert not {called.arguments["n"] for called in of(ToolCalled, kept)} & set(ran)


def test_a_second_process_is_refused_until_the_first_is_killed(snaffle, tmp_path):
    with ModelServer([Reply("Half", hold=(hold := Hold())), "Again."]) as server:
        command = ["run", "--json", "--model", "compatible/x", "--base-url", server.url, "First"]
        with forks.Popen(
            [sys.executable, "-m", "snaffle", *command], cwd=tmp_path, stdout=subprocess.PIPE
        ) as first:
            try:
                session = json.loads(first.stdout.readline())["session"]
                hold.wait()
                refused = snaffle("run", "--session", session, "Second", server=server)
                shown = snaffle("sessions", "show", session)
            finally:
                first.kill()
        resumed = snaffle("run", "--continue", "Second", server=server)
    assert refused.returncode == 2 and f"Session {session} is open elsewhere" in refused.stderr
    assert shown.returncode == 0 and "First" in shown.stdout
    assert resumed.stdout == "Again.\n"
    assert "".join(server.requests[-1].user_texts).replace("\n", "") == "FirstSecond"
