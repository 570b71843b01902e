"""Keys, retries and changes of provider, from the command line."""

import json

import pytest

from tests.model_server import Call, ModelServer, Raw, Reply, failure
from tests.plugins.models import test_messages, test_responses

KEY = "sk-0123456789abcdef"
PLUGIN = '''
from snaffle import Tools, tool

@tool
def weather(a: int = 0) -> str:
    """Get the weather."""
    with open("calls", "a") as file:
        file.write("x")
    return "Sunny"

def apply(tools: Tools) -> None:
    tools.register(weather)
'''


@pytest.fixture
def weather(home):
    (home / "weather.py").write_text(PLUGIN)
    (home / "patch.yml").write_text("- insert: [{id: weather, name: ./weather.py}]\n")


def test_a_stored_key_reaches_its_provider_and_nothing_else(snaffle, home):
    with ModelServer(["Hello", failure(401, f"Incorrect API key: {KEY}")]) as server:
        runs = [
            snaffle("auth", "set", "deepseek", "--base-url", server.url, input=f"{KEY}\n"),
            snaffle("auth"),
        ]
        assert [line.split()[0] for line in runs[1].stdout.splitlines() if "stored" in line] == ["deepseek"]
        for _ in range(2):
            runs.append(snaffle("run", "Hi", "--model", "deepseek", "--base-url", server.url))
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert [run.returncode for run in runs] == [0, 0, 0, 1]
    assert "snaffle auth set deepseek" in runs[-1].stderr.splitlines()[-1]
    assert not any(KEY in run.stdout + run.stderr for run in runs)
    holders = [path.name for path in home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert holders == ["credentials.json"]
    assert [snaffle("auth", "remove", "deepseek").returncode for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    "arguments, says",
    [(["deepsek"], 'Did you mean "deepseek"'), ([KEY], "not a built-in"), (["openai", KEY], "command line")],
)
def test_a_mistake_stores_nothing_and_shows_no_key(snaffle, home, arguments, says):
    run = snaffle("auth", "set", *arguments, input=KEY)
    assert (run.returncode, says in run.stderr, KEY in run.stderr) == (2, True, False)
    assert not list(home.iterdir())


def test_a_retry_is_shown_and_doubles_no_text_and_no_call(snaffle, weather, tmp_path):
    script = [
        Reply(calls=[Call("weather")], cut=True),
        Call("weather"),
        failure(429, "Slow down", {"retry-after": "0"}),
        Reply("It is", cut=True),
        "It is sunny.",
    ]
    with ModelServer(script) as server:
        run = snaffle("run", "Weather?", server=server)
    assert (run.returncode, run.stdout) == (0, "It is sunny.\n")
    assert "Slow down" in run.stderr
    assert (tmp_path / "calls").read_text() == "x"


def test_a_session_moves_through_all_three_apis(snaffle, weather, monkeypatch):
    done = test_responses.event("completed", response={"output": [test_responses.MESSAGE]})
    scripts = {
        "deepseek": [Reply(reasoning="Hm", calls=[Call("weather", id="functions.weather:0")]), "Sunny."],
        "anthropic": [
            Raw(test_messages.stream(test_messages.thinking("Hm", "sig"), test_messages.use("toolu_1"))),
            Raw(test_messages.stream(test_messages.HELLO)),
        ],
        "openai": [Raw(test_responses.STREAM), Raw(test_responses.sse(done))],
    }
    last = {}
    for provider, script in [*scripts.items(), ("deepseek", ["Still sunny."])]:
        monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
        with ModelServer(script) as server:
            options = ["--model", provider, "--base-url", server.url, *(["--continue"] if last else [])]
            run = snaffle("run", "Weather?", *options)
        assert run.returncode == 0, run.stderr
        last[provider] = server.requests[-1]
    assert b'"signature":"sig"' in last["anthropic"].raw
    assert b"functions.weather" not in last["anthropic"].raw
    assert test_responses.REASONING in last["openai"].body["input"]
    assert "Hm" not in json.dumps(last["openai"].body)
    assert last["deepseek"].tool_results == ["Sunny"] * 3
    replies = [message for message in last["deepseek"].messages if message["role"] == "assistant"]
    assert [reply["reasoning_content"] for reply in replies] == ["Hm", "", "", "", "", ""]
