"""Forks an agent and kills it at a random point, again and again. Forking saves 200 start-ups."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import msgspec
import trio

from snaffle import Call, tool
from snaffle.services.llm import Chunk
from snaffle.services.log import UserMessage
from snaffle.testing import call
from tests.agent_rig import scripted

KILLS, SESSIONS = 200, 20
folder = Path(sys.argv[1])


def note(name, line):
    with open(folder / name, "ab", buffering=0) as file:
        file.write(b"\n" + line)


@tool(parallel=True)
async def act(call: Call, size: int) -> str:
    """Have an effect."""
    note("effects", f"{call.agent.id} {call.call_id} done".encode())
    await trio.sleep(0.002)
    return "x" * size


def model(request):
    if type(request.messages[-1]) is UserMessage:
        return ["On it.", call("act", size=10), call("act", size=20_000)]
    return "Done."


async def work(session, turns, on_progress):
    def acknowledge(event):
        if not isinstance(event, Chunk):
            note("acknowledged", msgspec.json.encode(event) + b" done")
            on_progress()

    async with scripted(model, act) as (harness, _):
        on_progress()
        agent = await harness.agent(session=session, create=True)
        for n in turns:
            await agent.run(f"Task {n}", key=str(n), on_event=acknowledge)


def main():
    chance = random.Random(5)
    trio.run(work, "warm-up", range(1), lambda: None)
    for kill in range(KILLS):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                trio.run(work, f"s{kill % SESSIONS}", itertools.count(), lambda w=writer: os.write(w, b"."))
            except BaseException as error:
                note("failures", repr(error).encode())
            os._exit(1)
        os.close(writer)
        for _ in range(chance.randint(1, 14)):
            os.read(reader, 1)
        time.sleep(chance.random() ** 2 * 0.004)
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        os.close(reader)


main()
