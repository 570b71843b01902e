"""Runs batches and workers with the `act` plugin, and a model that calls it once for each prompt."""

import json
import sys
from collections import Counter
from pathlib import Path

from tests import forks
from tests.model_server import call


def script(request):
    if request.messages[-1]["role"] == "tool":
        return request.tool_results[-1]
    return call("act", name=request.user_texts[-1])


def traces(folder):
    return Counter(path.read_text().splitlines() if (path := folder / "effects").exists() else [])


def options(folder, server, *rows):
    patch = [{"insert": [{"id": "effects", "name": str(Path(__file__).with_name("act.py"))}]}, *rows]
    (folder / "patch.yml").write_text(json.dumps(patch))
    return [
        "--profile",
        "minimal",
        "--patch",
        "patch.yml",
        "--model",
        "compatible/x",
        "--base-url",
        server.url,
    ]


def write_tasks(folder, *tasks):
    lines = [json.dumps({"prompt": task} if isinstance(task, str) else task) + "\n" for task in tasks]
    (folder / "tasks.jsonl").write_text("".join(lines))


def results(folder):
    data = path.read_bytes() if (path := folder / "tasks.results.jsonl").exists() else b""
    return [json.loads(line) for line in data.split(b"\n")[:-1]]


def start(stack, folder, *arguments, **more):
    """Start the command, to be killed when `stack` closes."""
    command = [sys.executable, "-m", "snaffle", *map(str, arguments)]
    process = stack.enter_context(forks.Popen(command, cwd=folder, **more))
    stack.callback(process.kill)
    return process
