"""One run: one peer does one workload in a new process, and its work is checked."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers import COMMAND, ROOT, Peer, home
from benchmarks.workloads import (
    AGENT,
    COLD_START,
    DURABLE,
    KERNEL,
    SCRIPTS,
    TOOL_RESULT,
    WARM_UP,
    Traffic,
    prompt,
)

Cost = dict[str, float]
"""Seconds of `cpu` and `wall`; bytes of peak `rss`, `stored` in the home folder and, for a kernel, `heap`.

`extended` is the share of requests that start with the whole of the one before.
"""

_NO_TELEMETRY = {
    "AGNO_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class RunFailed(Exception):
    """A peer crashed, or did other work than the rest."""


@contextlib.contextmanager
def open_server(*certificate: Path) -> Iterator[str]:
    """Start the scripted server in a process of its own, and give its URL, or its two."""
    command = [sys.executable, "-m", "benchmarks.server", *certificate]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def traffic_since_last_asked(url: str) -> Traffic:
    with contextlib.closing(http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)) as connection:
        connection.request("GET", "/")
        return Traffic(*json.load(connection.getresponse()))


def _command(peer: Peer, workload: str, folder: Path, url: str) -> list[str]:
    if peer.node:
        size = KERNEL[workload]
        driver = ROOT / f"benchmarks/kernels/{peer.driver}.mjs"
        return ["node", "--expose-gc", str(driver), workload, str(size.per), str(size.width)]
    if peer.driver == COMMAND:
        options = ["--profile", "minimal", "--patch", str(ROOT / "benchmarks/agents/patch.yml")]
        options += ["--model", "compatible/x", "--base-url", url]
        return [str(folder / "bin/snaffle"), "run", *options, prompt(workload)]
    module = f"benchmarks.{'agents' if workload in AGENT else 'kernels'}.{peer.driver}"
    return [str(folder / "bin/python"), "-m", module, workload, url]


def execute(command: list[str], folder: Path, **variables: str) -> tuple[str, Cost]:
    """Run a command in `folder`, and return its output and the cost of its whole process."""
    # Beside the environment, and not in /tmp, where a session log might never reach a disk.
    with (
        tempfile.TemporaryDirectory(dir=folder) as state,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        # Built from nothing, so that no key, proxy or base URL of the user's gets through.
        env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), "HOME": state, "SNAFFLE_HOME": state}
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=env | _NO_TELEMETRY | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RunFailed(f"it exited with status {process.returncode}:\n{errors.read()[-3000:]}")
        rss = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        stored = sum(path.stat().st_size for path in Path(state).rglob("*") if path.is_file())
        cost = {"cpu": usage.ru_utime + usage.ru_stime, "wall": wall, "rss": rss, "stored": stored}
        return output.read().strip(), cost


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise RunFailed(f"{what} was {found!r:.300}, not {expected!r:.300}.")


def run(peer: Peer, workload: str, cache: Path, url: str) -> Cost:
    """Return what the workload cost the peer. Raises `RunFailed`."""
    folder = home(peer, cache)
    traffic_since_last_asked(url)
    output, cost = execute(_command(peer, workload, folder, url), folder)
    if workload == COLD_START:
        expect("the answer", output, "".join(AGENT[workload].pieces()))
    else:
        cost |= json.loads(output.splitlines()[-1])
    if workload in KERNEL:
        expect("the number of calls", cost.pop("hits"), KERNEL[workload].per * KERNEL[workload].hits)
    else:
        played = [SCRIPTS[name] for name in ([workload] if workload == COLD_START else [WARM_UP, workload])]
        requests = sum((script.calls + 1) * script.sessions * script.turns for script in played)
        traffic, ours = traffic_since_last_asked(url), peer.driver.startswith("snaffle")
        expect("the number of requests", traffic.requests, requests)
        if ours:
            expect(
                "the number of requests that extend the one before", traffic.extensions, traffic.follow_ups
            )
        if traffic.follow_ups:
            cost["extended"] = traffic.extensions / traffic.follow_ups
        results = sum(script.calls * script.sessions * script.turns for script in played)
        if (ours or workload == DURABLE) and cost["stored"] < results * len(TOOL_RESULT):
            raise RunFailed("its session logs are too small to hold the tool results.")
    return cost
