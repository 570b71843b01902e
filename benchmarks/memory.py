"""What an open session holds in memory: `python -m benchmarks.memory`.

Each figure is the resident memory that one fresh process adds. The events are copies of a turn that the real
loop wrote, with a summary after every hundred turns. It needs Linux, and a minute on an idle machine.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import trio

from benchmarks.sessions import ROOT, SQLITE, peak, record
from snaffle import open_harness
from snaffle.services.log import Compaction, SessionEvent
from snaffle.testing import ScriptedModel, call

EVENTS, COMMANDS, TURNS_IN_VIEW = 1_000_000, 100, 100
STORES = {"JSONL": [], "SQLite": [SQLITE]}


def resident() -> float:
    """In MB."""
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) / 1024


def turns(turn: Sequence[SessionEvent]) -> Iterator[list[SessionEvent]]:
    """Yield copies of a turn. They share no strings, and their calls have ids of their own."""
    text, decode = msgspec.json.encode(turn), msgspec.json.Decoder(list[SessionEvent]).decode
    for number in itertools.count():
        yield decode(text.replace(b'"call_id":"', b'"call_id":"%d_' % number))


async def long_session(what: str, store: str) -> dict[str, float]:
    """Grow the session `long` or resume it, and then run a turn in it."""
    model, home = ScriptedModel(["Done."]), os.environ["SNAFFLE_HOME"]
    _, *turn = await record(home)
    options = {"plugins": [model], "model": model.name, "overrides": STORES[store], "workspace": home}
    async with open_harness(**options) as harness:
        before, started = resident(), time.perf_counter()
        if what == "grow":
            await (await harness.sessions.create(Path(home), id="long")).aclose()
        agent = await harness.agent(session="long")
        seconds, session, copies = time.perf_counter() - started, agent.session, turns(turn)
        while len(session.events) < EVENTS:
            for event in itertools.chain(*itertools.islice(copies, TURNS_IN_VIEW)):
                session.append(event, event.source)
            session.append(Compaction(len(session.events), "The module has ten lines."), "compaction")
            await session.flush()
        assert (await agent.run("Go on.")).text == "Done."
        held = resident() - before
    return {"held": held, "peak": peak() - before, "seconds": seconds}


async def commands() -> dict[str, float]:
    """Run commands of 7 MB each. The model keeps 30,000 characters of each in view, and that counts too."""
    replies = itertools.cycle([call("bash", command="seq 1000000"), "Done."])
    model = ScriptedModel(list(itertools.islice(replies, 2 * (COMMANDS + 5))))
    rows = [{"id": "compaction", "disabled": True}]
    options = {"plugins": [model], "model": model.name, "overrides": rows, "approve": lambda request: True}
    with tempfile.TemporaryDirectory() as workspace:
        async with open_harness(workspace=workspace, **options) as harness:
            agent, sizes = await harness.agent(), []
            tracemalloc.start()  # Resident memory moves by more than these commands hold.
            for _ in range(COMMANDS + 5):
                await agent.run("Count.")
                sizes.append(tracemalloc.get_traced_memory()[0] / 2**20)
            assert sum(len(event.data["text"]) for event in agent.session.events.named("result/kept")) > 1e8
    return {"each": (sizes[-1] - sizes[4]) / COMMANDS}


def fresh(home: str, *arguments: str) -> dict[str, float]:
    """Measure in a process of its own."""
    command, environment = (
        [sys.executable, "-m", __spec__.name, *arguments],
        os.environ | {"SNAFFLE_HOME": home},
    )
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def main() -> None:
    print("| Work | Held | Peak | Goal |\n|---|--:|--:|---|")
    for store in STORES:
        with tempfile.TemporaryDirectory() as home:
            grown, resumed = fresh(home, "grow", store), fresh(home, "resume", store)
        for how, found in (
            ("grown in the process", grown),
            (f"resumed in {resumed['seconds']:.1f} s", resumed),
        ):
            memory = f"{found['held']:.0f} MB | {found['peak']:.0f} MB"
            print(f"| {EVENTS:,} events on {store}, {how} | {memory} | 150 MB |", flush=True)
    with tempfile.TemporaryDirectory() as home:
        each = fresh(home, "commands")["each"]
    print(f"| Each cut output of a command, on the heap | {each:.2f} MB | | only what the model sees |")


if __name__ == "__main__":
    if arguments := sys.argv[1:]:
        found = trio.run(commands) if arguments == ["commands"] else trio.run(long_session, *arguments)
        print(json.dumps(found))
    else:
        main()
