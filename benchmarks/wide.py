"""Start-up, and large inputs through each way in: `python -m benchmarks.wide [PART]...`.

A part is `start`, or the name of an input. Each run is a whole process of an installed Snaffle.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.peers import CACHE, PEERS, home, install
from benchmarks.report import figure, table, verdict
from benchmarks.runs import Cost, RunFailed, execute, expect, open_server, traffic_since_last_asked
from benchmarks.workloads import COLD_START, GROWTH, MAX_STEPS, SCRIPTS, WIDE, prompt

DOORS = {"trio": "trio API", "aio": "`snaffle.aio`", "cli": "`snaffle run`"}
INPUTS = [name.removesuffix("-small") for name in WIDE if name.endswith("-small")]
ROUNDS, SECONDS = 7, 2.0
"""A run is repeated until either is reached."""
HELP_GOAL = 0.1

_FOLDER = home(PEERS["snaffle"], CACHE)
_SNAFFLE = str(_FOLDER / "bin/snaffle")


class Rig:
    def __init__(self, scratch: Path, urls: str) -> None:
        self._scratch = scratch
        self._url, self._tls_url = urls.split()

    def run(self, door: str, name: str, *options: str) -> Cost:
        script, patch, tally = SCRIPTS[name], self._scratch / "patch.yml", self._scratch / "tally"
        row = {
            "id": "wide",
            "name": "benchmarks.agents.wide",
            "config": {"script": name, "tally": str(tally)},
        }
        patch.write_text(json.dumps([{"insert": [row]}]))
        tally.write_text("")
        url = self._tls_url if script.tls else self._url
        if door == "cli":
            command = [_SNAFFLE, "run", "--patch", str(patch), "--model", "compatible/x", "--base-url", url]
            command += ["--max-steps", str(MAX_STEPS), *options, prompt(name)]
        else:
            command = [
                str(_FOLDER / "bin/python"),
                "-m",
                "benchmarks.agents.wide",
                door,
                str(patch),
                url,
                name,
            ]
        output, cost = execute(command, _FOLDER, SSL_CERT_FILE=str(self._scratch / "server.pem"))
        calls, steps = script.calls * script.sessions, (script.calls + 1) * script.sessions
        seen = f"{calls} {calls * script.padding} {steps * script.plugins}"
        expect(f"the answer to {name}", output, "".join(script.pieces()))
        expect(f"the tally of calls, arguments and listeners in {name}", tally.read_text(), seen)
        expect(f"the number of requests in {name}", traffic_since_last_asked(self._url).requests, steps)
        return cost

    def best(self, door: str, name: str, *options: str) -> Cost:
        return _least(lambda: self.run(door, name, *options))


def _least(run: Callable[[], Cost]) -> Cost:
    costs = [run()]
    while len(costs) < ROUNDS and sum(cost["cpu"] for cost in costs) < SECONDS:
        costs.append(run())
    return {metric: min(cost[metric] for cost in costs) for metric in costs[0]}


def _start_rows(rig: Rig) -> Iterator[list[str]]:
    def row(title: str, cost: Cost, goal: str = "") -> list[str]:
        return [title, figure(cost["cpu"] * 1000), figure(cost["wall"] * 1000), goal]

    cost = _least(lambda: execute([_SNAFFLE, "--help"], _FOLDER)[1])
    yield row("`snaffle --help`", cost, verdict("100 ms", cost["wall"] <= HELP_GOAL))
    for profile in ("minimal", "default"):
        cost = rig.best("cli", COLD_START, "--profile", profile)
        yield row(f"`snaffle run`, one call, {profile} profile", cost)


def _input_rows(rig: Rig, inputs: Sequence[str]) -> Iterator[list[str]]:
    start = {door: rig.best(door, COLD_START)["cpu"] for door in DOORS}
    for name in inputs:
        doors = [door for door in DOORS if door != "cli" or WIDE[f"{name}-small"].sessions == 1]
        small: dict[str, float] = {}
        for script in (f"{name}-small", f"{name}-large"):
            print(script, file=sys.stderr)
            costs = {door: rig.best(door, script) for door in doors}
            added = {door: cost["cpu"] - start[door] for door, cost in costs.items()}
            yield [
                WIDE[script].title,
                *(figure(added[door]) if door in doors else "" for door in DOORS),
                f"{sum(added.values()) / sum(small.values()):.1f}×" if small else "",
                figure(max(cost["wall"] for cost in costs.values())),
                figure(max(cost["rss"] for cost in costs.values()) / 1e6),
            ]
            small = added


def _certify(pem: Path) -> Path:
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    made = subprocess.run([*command.split(), "-keyout", "/dev/stdout"], check=True, capture_output=True)
    pem.write_bytes(made.stdout)
    return pem


def main(parts: Sequence[str]) -> None:
    if unknown := set(parts) - {"start", *INPUTS}:
        sys.exit(f"There is no part {min(unknown)}. The parts are start, {', '.join(INPUTS)}.")
    install(PEERS["snaffle"], CACHE)
    with tempfile.TemporaryDirectory() as scratch, open_server(_certify(Path(scratch, "server.pem"))) as urls:
        rig = Rig(Path(scratch), urls)
        if "start" in parts:
            print(table(["Command", "CPU, ms", "Wall, ms", "Goal"], _start_rows(rig)), flush=True)
        if inputs := [part for part in parts if part != "start"]:
            columns = [f"{door}, s" for door in DOORS.values()]
            columns += [f"Growth for {GROWTH}× the input", "Wall, s", "Peak MB"]
            print(table(["Input", *columns], _input_rows(rig, inputs)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:] or ["start", *INPUTS])
    except RunFailed as error:
        sys.exit(f"A run failed: {error}")
