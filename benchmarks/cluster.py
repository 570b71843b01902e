"""Stores, batches and workers, through `snaffle batch`: `python -m benchmarks.cluster`.

It starts its own PostgreSQL, Temporal and scripted model, which all share this machine with the workers.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from benchmarks.runs import ROOT, open_server
from benchmarks.workloads import COLD_START, prompt
from tests.cluster.servers import open_postgres, open_temporal, store_row

SNAFFLE = [sys.executable, "-m", "snaffle"]
SLOTS = 4


def batch(title: str, script: str, count: int, options: Sequence[str], folder: Path) -> None:
    """Time the whole command, start-up included. CPU and memory are the command's own."""
    tasks = folder / f"{uuid.uuid4().hex}.jsonl"
    tasks.write_text("".join(json.dumps({"id": n, "prompt": prompt(script)}) + "\n" for n in range(count)))
    with open(folder / "errors", "w") as errors:
        started = time.perf_counter()
        process = subprocess.Popen([*SNAFFLE, "batch", str(tasks), *options], cwd=ROOT, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit((folder / "errors").read_text())
    results = [json.loads(line) for line in tasks.with_suffix(".results.jsonl").read_text().splitlines()]
    if [result["id"] for result in results if result["text"].endswith("done.")] != [*range(count)]:
        sys.exit(f"{title}: not every task completed.")
    steps = sum(result["steps"] for result in results)
    print(
        f"| {title} | {count:,} | {steps // count} | {seconds:.1f} | {count / seconds:.1f}"
        f" | {seconds / steps * 1e3:.2f} | {cpu:.1f} | {usage.ru_maxrss >> 10} |",
        flush=True,
    )


def main() -> None:
    for name in [name for name in os.environ if name.startswith(("PG", "TEMPORAL_"))]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_server() as model,
        open_postgres(fsync=True) as postgres,
    ):
        folder = Path(scratch)
        os.environ |= {"SNAFFLE_HOME": scratch, "TEMPORAL_CONFIG_FILE": f"{scratch}/temporal.toml"}
        os.environ["PYTHONPATH"] = str(ROOT)
        (patch := folder / "postgres.yml").write_text(json.dumps([store_row(postgres.new_database())]))
        files = ["--profile", "minimal", "--patch", "benchmarks/agents/patch.yml"]
        files += ["--model", "compatible/x", "--base-url", model]
        shared = [*files, "--patch", str(patch)]
        print("| Run | Tasks | Steps each | Seconds | Tasks a second | ms a step | CPU seconds | Peak MB |")
        print("|---|--:|--:|--:|--:|--:|--:|--:|")
        for store, options in (("File store", files), ("PostgreSQL", shared)):
            batch(f"{store}, one at a time", "steps-20", 100, [*options, "-j", "1"], folder)
            for count in (1, 1000, 5000):
                batch(f"{store}, 32 at a time", COLD_START, count, [*options, "-j", "32"], folder)
        with open_temporal() as address:
            for count in (1, 2):
                with contextlib.ExitStack() as stack:
                    where = ["--temporal", address, "--queue", f"benchmark-{count}"]
                    for _ in range(count):
                        command = [*SNAFFLE, "worker", *where, *shared, "-j", str(SLOTS)]
                        worker = stack.enter_context(
                            subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE)
                        )
                        stack.callback(worker.kill)
                        if not any(b"Taking turns" in line for line in worker.stderr or ()):
                            sys.exit("A worker did not start.")
                    title = f"Workers of {SLOTS} slots: {count}"
                    batch(f"{title}, 50 ms a reply", "sessions", 200, [*where, "-j", "32"], folder)
                    batch(f"{title}, instant replies", COLD_START, 200, [*where, "-j", "32"], folder)


if __name__ == "__main__":
    main()
