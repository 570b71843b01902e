"""Long sessions, many sessions and endless replies: `python -m benchmarks.sessions`.

The logs are copies of a turn that the real loop wrote. Each figure is the best of a few fresh processes,
with the files in the page cache. It needs Linux, and ten minutes. With the argument `sqlite`, it measures
only the SQLite store.
"""

import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import trio

from snaffle import open_harness, tool
from snaffle.plugins.sqlite_store.store import open_store
from snaffle.services.content import Text
from snaffle.services.llm import ModelError
from snaffle.services.log import SessionEvent, UserMessage
from snaffle.testing import ScriptedModel, call
from tests.model_server import ModelServer, Raw, chunk, sse

ROOT = Path(__file__).parents[1]
RUNS = 3
PER_TURN = 14
EVENTS, SESSIONS = 100_000, 10_000
ENDLESS = {"two characters": "ab", "1,000 characters": "x" * 1000}
SQLITE = {"id": "session-store", "name": "snaffle.plugins.sqlite_store"}
SEARCHES = {
    "a phrase that is in none": ("nowhere to be found", 0),
    "words that are in all, in an order that is in none": ("of ten lines of the file", 0),
    "a phrase that is in one": ("TICKET 31415:", 1),
    "two Chinese characters that are in one": ("北京", 1),
    "a phrase that is in all, for the newest 50": ("ten lines", 50),
}


@tool
async def read(path: str) -> str:
    """Read a file."""
    return "A line of the file, of a usual length for source code.\n" * 10


async def record(home: str) -> Sequence[SessionEvent]:
    step = ["I will look at that file.", call("read", path="src/module.py")]
    model = ScriptedModel([step, step, "It is a module of ten lines. " * 5])
    async with open_harness(profile="minimal", plugins=[model], model=model.name, home=home) as harness:
        harness.tools.register(read)
        agent = await harness.agent()
        await agent.run("What does src/module.py do, and is it tested?")
        return agent.session.events


def write_log(home: str, id: str, events: Iterator[SessionEvent]) -> None:
    with open(f"{home}/sessions/{id}.jsonl", "wb") as file:
        for seq, event in enumerate(events, 1):
            line = msgspec.json.encode(msgspec.structs.replace(event, session=id, seq=seq))
            file.write(line.replace(b'"call_id":"', b'"call_id":"%d_' % ((seq - 2) // PER_TURN)) + b"\n")


async def measure(what: str, argument: str) -> None:
    """In a process of its own: print the seconds, the count to check, and the memory that it took."""
    url = argument if what == "endless" else "http://127.0.0.1:9"
    rows = [SQLITE] if what.startswith("sqlite") else []
    async with open_harness(profile="minimal", model="compatible/x", base_url=url, overrides=rows) as harness:
        before, started = peak(), time.perf_counter()
        if what == "open":
            found: object = len((await harness.agent(session=argument)).session.events)
        elif what == "sqlite search":
            found = len(await harness.sessions.search(argument, limit=50))
        elif what == "sqlite delete":
            found = len(await harness.sessions.delete(argument))
        elif what in ("list", "sqlite list"):
            found = sum(bool(info.title) for info in await harness.sessions.list())
        else:
            try:
                found = await (await harness.agent()).run("Go on for ever.")
            except ModelError as error:
                found = str(error).partition("the limit of ")[2].rstrip(".")
        print(json.dumps([time.perf_counter() - started, found, peak() - before]))


def peak() -> float:
    """In MB. `getrusage` would not do: a process inherits its parent's peak there."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def python(home: str, *arguments: str) -> tuple[float, bytes]:
    command, started = [sys.executable, "-m", *arguments], time.perf_counter()
    environment = os.environ | {"SNAFFLE_HOME": home}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True)
    if done.returncode:
        sys.exit(done.stderr.decode())
    return time.perf_counter() - started, done.stdout


def best(home: str, what: str, argument: str, runs: int = RUNS) -> tuple[float, object, float]:
    return tuple(min(json.loads(python(home, __spec__.name, what, argument)[1]) for _ in range(runs)))


def row(name: str, seconds: float, count: int = 0, megabytes: float | None = None, goal: str = "") -> None:
    each = f"{seconds / count * 1e6:.1f} µs" if count else ""
    memory = "" if megabytes is None else f"{megabytes:.0f} MB"
    print(f"| {name} | {seconds:.2f} s | {each} | {memory} | {goal} |", flush=True)


def long_session(count: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        header, *turn = trio.run(record, home)
        assert len(turn) == PER_TURN
        turns = -(-count // PER_TURN)
        write_log(home, "long", itertools.chain([header], *itertools.repeat(turn, turns)))
        seconds, found, megabytes = best(home, "open", "long")
        assert found == 1 + turns * PER_TURN
        size = os.path.getsize(f"{home}/sessions/long.jsonl") / 2**20
        goal = "under 1 s" if count == EVENTS else "linear"
        row(f"Resume {count:,} events ({size:.0f} MB)", seconds, count, megabytes, goal)


def many_sessions(count: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        events = trio.run(record, home)
        for number in range(count - 1):
            write_log(home, f"{number:016x}", iter(events))
        seconds, found, megabytes = best(home, "list", "")
        assert found == count
        goal = "under 0.5 s" if count == SESSIONS else "linear"
        row(f"List {count:,} sessions", seconds, count, megabytes, goal)
        for verb, lines, runs in ((["list"], count, RUNS), (["search", "nowhere"], 0, 1)):
            seconds, output = min(python(home, "snaffle", "sessions", *verb) for _ in range(runs))
            assert output.count(b"\n") == lines
            row(f"`snaffle sessions {verb[0]}` on them, with start-up", seconds, count)


async def fill_sqlite(home: str, count: int) -> None:
    """Each session gets a prompt of its own: a number, and thirty words of the project's manual."""
    events, rng = await record(home), random.Random(0)
    words = [
        word for page in sorted(ROOT.glob("docs/*.md")) for word in page.read_text().split() if word.isascii()
    ]
    async with open_store(Path(home, "sessions.db")) as store:
        for number in range(count):
            id, place = f"{number:016x}", "我在北京工作" if number == 1000 else "我在上海工作"
            prompt = f"Ticket {number}: {' '.join(rng.choices(words, k=30))} {place}"
            changes = {UserMessage: {"content": (Text(prompt),)}}
            own = [
                msgspec.structs.replace(each, session=id, **changes.get(type(each), {})) for each in events
            ]
            writer = await store.create(id)
            await writer.append([*map(msgspec.json.encode, own)], sync=False, title=prompt[:120])
            await writer.aclose()


def sqlite_sessions(count: int) -> None:
    with tempfile.TemporaryDirectory() as home:
        trio.run(fill_sqlite, home, count)
        size = os.path.getsize(f"{home}/sessions.db") / 2**20
        seconds, found, megabytes = best(home, "sqlite list", "")
        assert found == count
        row(f"SQLite: list {count:,} sessions ({size:.0f} MB)", seconds, count, megabytes)
        for name, (query, hits) in SEARCHES.items():
            seconds, found, megabytes = best(home, "sqlite search", query)
            assert found == hits
            row(f"SQLite: search them for {name}", seconds, 0, megabytes, "under 0.2 s")
        seconds, found, megabytes = best(home, "sqlite delete", f"{1000:016x}", runs=1)
        assert found == 1
        row("SQLite: delete one of them", seconds, 0, megabytes)


def endless_reply(name: str, piece: str) -> None:
    body = itertools.repeat(sse(chunk(content=piece)) * 100)
    with tempfile.TemporaryDirectory() as home, ModelServer([Raw(body)]) as server:
        seconds, limit, megabytes = best(home, "endless", server.url, runs=1)
    assert limit
    row(f"Refuse an endless reply, {name} at a time", seconds, 0, megabytes, f"stops at {limit}")


def main(only_sqlite: bool) -> None:
    print("| Work | Time | Each | Added memory | Goal |\n|---|--:|--:|--:|---|")
    sqlite_sessions(SESSIONS * 10)
    if only_sqlite:
        return
    for scale in (1, 10):
        long_session(EVENTS * scale)
    for scale in (1, 10):
        many_sessions(SESSIONS * scale)
    for name, piece in ENDLESS.items():
        endless_reply(name, piece)


if __name__ == "__main__":
    trio.run(measure, *sys.argv[1:]) if sys.argv[2:] else main(sys.argv[1:] == ["sqlite"])
