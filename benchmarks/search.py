"""The workspace tools in a repository of 50,000 files, beside bare programs: `python -m benchmarks.search`.

Each call goes through the default profile's whole pipeline, sandbox included.
"""

import itertools
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

from snaffle import open_harness
from snaffle.services.content import text_of
from snaffle.testing import ScriptedModel

FILES = 50_000
RUNS = 7
RG = ["rg", "--no-config", "--hidden", "--glob=!.git"]
FLOOD = "yes 'a line of a log that never ends' | head -c 1000000000; echo end"


def make_repository(folder: Path) -> None:
    """Files of about 2 KB, in 1,000 folders. One in 1,000 has a rare word."""
    choose = random.Random(0)
    lines = [f"    value_{n} = compute({choose.random()}, limit)\n" for n in range(5000)]
    for n in range(FILES):
        path = folder / f"package_{n % 40}/module_{n % 1000}/file_{n}.{choose.choice(['py', 'ts', 'md'])}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(choose.choices(lines, k=40)) + "rare_word\n" * (n % 1000 == 7))
    (folder / ".gitignore").write_text("*.txt\n")
    (folder / "small.txt").write_text("".join(lines[:300]) + "marker 0\n")
    (folder / "big.txt").write_text("".join(lines) * 40 + "marker 0\n", newline="\r\n")
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)


async def measure(folder: Path, home: Path) -> None:
    model = ScriptedModel()
    async with open_harness(plugins=[model], model=model.name, workspace=folder, home=home) as harness:
        agent = await harness.agent()

        async def row(title, tool, arguments, expected, bare=None, runs=RUNS):
            ours, theirs = [], []
            for run in range(runs):
                started = time.perf_counter()
                given = arguments(run) if callable(arguments) else arguments
                result = await harness.tools.call(tool, given, agent)
                ours.append(time.perf_counter() - started)
                if expected not in (said := text_of(result.content)):
                    sys.exit(f"{title}: {said[-500:]}")
                if bare:
                    started = time.perf_counter()
                    await trio.run_process(bare, cwd=folder, stdout=subprocess.DEVNULL, check=True)
                    theirs.append(time.perf_counter() - started)
            cells = [f"{statistics.median(times) * 1000:,.1f}" if times else "" for times in (ours, theirs)]
            print(f"| {title} | {cells[0]} | {cells[1]} |", flush=True)

        print("| Call | Snaffle, ms | Bare `rg` or `bash`, ms |\n|---|---:|---:|")
        await row("`bash`, 1 GB of output", "bash", {"command": FLOOD}, "end", ["bash", "-c", FLOOD], runs=1)
        peak = peak_memory()
        rare, files = [*RG, "-n", "rare_word", "."], [*RG, "--files"]
        await row("`grep`, 50 matches", "grep", {"pattern": "rare_word"}, ":41:rare_word", rare)
        arguments = {"pattern": "rare_word", "glob": "*.py"}
        await row("`grep` in `*.py`", "grep", arguments, ".py:41:", [*rare, "--type=py"])
        arguments = {"pattern": "compute", "output_mode": "files_with_matches"}
        await row("`grep`, every file matches", "grep", arguments, "of 50,000", [*RG, "-l", "compute", "."])
        await row("`glob`, one file", "glob", {"pattern": "file_7.*"}, "file_7.", [*files, "-gfile_7.*"])
        await row("`glob`, every file", "glob", {"pattern": "**/*"}, "of 50,001", files)
        await row(
            "`glob`, a path", "glob", {"pattern": "package_7/**"}, "of 1,250", [*files, "-gpackage_7/**"]
        )
        await row("`bash`, `true`", "bash", {"command": "true"}, "No output", ["bash", "-c", "true"])
        for name, size in (("small.txt", "15 KB"), ("big.txt", "10 MB with CRLF")):
            await row(f"`read`, {size}", "read", {"file_path": name}, "value_0")
            numbers = itertools.pairwise(f"marker {n}\n" for n in itertools.count())
            edits = [
                {"file_path": name, "old_string": a, "new_string": b}
                for a, b in itertools.islice(numbers, RUNS)
            ]
            await row(f"`edit`, {size}", "edit", edits.__getitem__, "Edited")
        print(f"\nMedians of {RUNS}. Peak memory after the 1 GB, run once: {peak:.0f} MB.")


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        make_repository(folder := Path(name).resolve() / "repository")
        trio.run(measure, folder, folder.parent / "home")


if __name__ == "__main__":
    main()
