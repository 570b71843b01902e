"""Give the tasks to a model through one harness: `python -m benchmarks.tasks HARNESS --model NAME`."""

import argparse
import importlib
import json
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.tasks.tasks import HALVES

HARNESSES = {"snaffle": "with_snaffle", "pydantic-ai": "with_pydantic_ai"}


def main() -> None:
    names = [task.name for tasks in HALVES.values() for task in tasks]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("harness", choices=HARNESSES)
    parser.add_argument("--model", required=True, help="PROVIDER/NAME")
    parser.add_argument("--base-url", help="the server, which pydantic-ai asks for chat completions")
    parser.add_argument("--only", nargs="+", choices=[*HALVES, *names], metavar="HALF_OR_TASK")
    parser.add_argument("--max-steps", type=int, default=6, help="requests for each task")
    parser.add_argument("--body", type=json.loads, default={}, help="JSON fields to add to each request")
    parser.add_argument("--log", type=Path, help="a file to add each task's transcript to, as a JSON line")
    options = parser.parse_args()
    attempt = importlib.import_module(f"benchmarks.tasks.{HARNESSES[options.harness]}").attempt

    # The prompt names the folder. With one name for every run, a server's prompt cache covers all tasks.
    folder = Path(tempfile.gettempdir()).resolve() / "snaffle-task"
    for half, tasks in HALVES.items():
        verdicts = []
        for task in tasks:
            if options.only and not {half, task.name} & {*options.only}:
                continue
            started, transcript = time.monotonic(), list[str]()
            try:
                folder.mkdir(mode=0o700)
            except FileExistsError:
                parser.error(f"{folder} exists. Wait for the run that uses it, or remove it.")
            try:
                task.set_up(folder)
                answer = attempt(task.prompt, folder, options, transcript)
                verdicts.append(solved := task.is_done(folder, answer))
            finally:
                shutil.rmtree(folder)
            seconds = round(time.monotonic() - started)
            print(f"{task.name:16}{'solved' if solved else 'failed':8}{seconds:4} s", flush=True)
            if options.log:
                with options.log.open("a") as log:
                    print(json.dumps({"task": task.name, "solved": solved, "steps": transcript}), file=log)
        if verdicts:
            print(f"{half}: {sum(verdicts)} of {len(verdicts)}", flush=True)


main()
