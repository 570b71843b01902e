"""Install Snaffle and its peers, run the same workloads on each, and print the ratios against the goals."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import chart, report
from benchmarks.peers import CACHE, PEERS, describe, install
from benchmarks.runs import Cost, RunFailed, open_server, run
from benchmarks.workloads import AGENT, GOALS, WORKLOADS

_QUICK = ["snaffle", "agno", "cordispy", "floor"]
_OUTPACED = 1.5


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help=f"one round of {', '.join(_QUICK)}")
    add("--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help=", ".join(WORKLOADS))
    add("--peers", nargs="+", choices=PEERS, metavar="NAME", help=", ".join(PEERS))
    add("--repeats", type=int, metavar="N", help="rounds to run (default: 3)")
    add("--cache", type=Path, default=CACHE, metavar="DIR", help="for the environments; on a real disk")
    add("--save", type=Path, metavar="FILE", help="write the cost of every run as JSON")
    add("--load", type=Path, metavar="FILE", help="report on saved JSON, and run nothing")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios as SVG")
    options = parser.parse_args()
    if options.repeats is not None and options.repeats < 1:
        parser.error("--repeats must be 1 or more")
    options.repeats = options.repeats or (1 if options.quick else 3)
    options.peers = options.peers or (_QUICK if options.quick else list(PEERS))
    options.workloads = options.workloads or list(WORKLOADS)
    return options


def _outpaced(name: str, costs: dict[str, list[Cost]]) -> bool:
    """Say whether a framework is too far behind the best to bear on a ratio. Its runs are the longest."""
    cpu = {peer: min(run["cpu"] for run in runs) for peer, runs in costs.items() if PEERS[peer].rival}
    named = any(name in goal.rivals for goal in GOALS)
    return name in cpu and not named and cpu[name] > _OUTPACED * min(cpu.values())


def compare(names: list[str], workloads: list[str], repeats: int, cache: Path) -> report.Results:
    pairs = [
        (workload, name) for workload in workloads for name in names if workload in PEERS[name].workloads
    ]
    if not pairs:
        sys.exit("None of those peers runs any of those workloads.")
    peers = {name: PEERS[name] for _, name in pairs}
    if "cordis" in peers and not shutil.which("npm"):
        sys.exit("The peer cordis needs Node and npm. Install them, or name the others with --peers.")
    results = report.Results(machine=report.machine(), rounds=repeats, peers={}, costs={}, failures=[])
    for name, peer in {name: peer for name, peer in PEERS.items() if name in peers}.items():
        if peer.packages not in (PEERS[other].packages for other in results["peers"]):
            install(peer, cache)
            results["peers"][name] = describe(peer, cache)
    with open_server() as url:
        for number in range(1, repeats + 1):
            for workload, name in list(pairs):
                costs = results["costs"].setdefault(workload, {})
                if workload in AGENT and _outpaced(name, costs):
                    continue
                try:
                    cost = run(peers[name], workload, cache, url)
                except RunFailed as error:
                    print(f"{name} failed {workload}: {error}", file=sys.stderr)
                    results["failures"].append(f"{name} on {workload}")
                    pairs.remove((workload, name))
                else:
                    costs.setdefault(name, []).append(cost)
                    print(
                        f"{number}/{repeats} {workload:<10} {name:<20} {cost['cpu']:7.3f} s", file=sys.stderr
                    )
            pairs.reverse()  # so that no peer always goes first
    return results


def main() -> None:
    options = _options()
    try:
        if options.load:
            results = json.loads(options.load.read_bytes())
        else:
            results = compare(options.peers, options.workloads, options.repeats, options.cache.resolve())
        print(results["machine"], file=sys.stderr)
        print(report.markdown(results), end="")
        if options.save:
            options.save.write_text(json.dumps(results, indent=1))
        if options.chart:
            options.chart.write_text(chart.svg(report.ratios(results)), "utf-8")
    except (OSError, subprocess.CalledProcessError, json.JSONDecodeError) as error:
        sys.exit(f"The comparison stopped: {error}")
    if results["failures"]:
        sys.exit("Some runs failed, so the figures are incomplete.")


if __name__ == "__main__":
    main()
