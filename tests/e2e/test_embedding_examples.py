import json
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import pytest

from tests.model_server import Hold, ModelServer, Reply, call, failure

EXAMPLES = Path(__file__).parents[2] / "examples" / "embedding"


@pytest.fixture
def server(home):
    """The examples name no model, so they take the default from the home patch."""
    with ModelServer() as server:
        patch = [
            {"id": "model", "config": {"default": "compatible/x"}},
            {"id": "providers", "config": {"compatible": {"base_url": server.url}}},
        ]
        (home / "patch.yml").write_text(json.dumps(patch))
        yield server


def output_of(name):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name], capture_output=True, encoding="utf-8", check=False
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def test_script(server):
    server.script += [call("greet", name="Ada"), lambda request: request.tool_results[0]]
    assert output_of("script.py") == ["Hello, Ada!"]


def test_trio_program(server):
    server.script = lambda request: request.user_texts[0].upper()
    assert sorted(output_of("trio_program.py")) == [
        f"{city}: DESCRIBE {city.upper()} IN ONE SENTENCE." for city in ["Lisbon", "Nairobi", "北京"]
    ]


def test_kernel_only():
    assert output_of("kernel_only.py") == [
        "armed at 30",
        "disarmed",
        "armed at 20",
        "25 is over 20",
        "disarmed",
    ]


@pytest.fixture
def app_url(server, request):
    app = getattr(request, "param", "fastapi_app")
    command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--port", "0", f"{app}:app"]
    with subprocess.Popen([*command, "--no-access-log"], stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


def test_fastapi_streams_a_turn_and_a_disconnect_cancels_it(server, app_url, home):
    server.script += [call("order_status", number=7), Reply(["It has ", "shipped."])]
    response = httpx2.post(f"{app_url}/ask", json={"prompt": "Where is order 7?"}, timeout=60)
    events = [json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n") if frame]
    assert events == [
        {"type": "chunk/text", "text": "It has "},
        {"type": "chunk/text", "text": "shipped."},
        {"type": "turn/end", "reason": "completed"},
    ]
    assert server.requests[1].tool_results == ["Order 7 has shipped."]

    server.script.append(failure(400, "Account 42 has no credit."))
    response = httpx2.post(f"{app_url}/ask", json={"prompt": "And order 8?"}, timeout=60)
    assert response.text == 'data: {"type": "turn/end", "reason": "error"}\n\n'

    server.script.append(Reply(["Let me think", Hold(), " some more."]))
    with httpx2.stream("POST", f"{app_url}/ask", json={"prompt": "Think."}, timeout=60) as response:
        frames = (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)
        next(frame for frame in frames if frame["type"] == "chunk/text")
    (log,) = (path for path in home.rglob("*.jsonl") if "Think." in path.read_text())
    while '"turn/end"' not in log.read_text():
        time.sleep(0.05)
    *_, said, end = map(json.loads, log.read_text().splitlines())
    assert (said["content"][0]["text"], end["reason"]) == ("Let me think", "stopped")


@pytest.mark.parametrize("app_url", ["ag_ui_app"], indirect=True)
def test_the_ag_ui_app_keeps_a_thread(server, app_url):
    server.script += [call("order_status", number=7), "Shipped.", lambda request: request.tool_results[0]]
    for prompt in ("Where is order 7?", "Say again?"):
        run = {"threadId": "t", "runId": "r", "messages": [{"id": "1", "role": "user", "content": prompt}]}
        frames = httpx2.post(f"{app_url}/agent", json=run, timeout=60).text.split("\n\n")
    events = [json.loads(frame.removeprefix("data: ")) for frame in frames if frame]
    assert "".join(event.get("delta", "") for event in events) == "Order 7 has shipped."
