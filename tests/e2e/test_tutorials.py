"""The tutorials in examples/, run as a user runs them: by the command, from another folder."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.e2e.test_chat import chat  # noqa: F401
from tests.model_server import ModelServer, call

ROOT = Path(__file__).parents[2]
GREET = "Use the greet tool to greet Ada."
WEATHER = "北京现在天气怎么样?"
COUNT = 'Use count_codepoints to count the code points in "Agent 工具".'
SUNNY = {"city": "北京", "weather": "sunny", "temperature": 24}


@pytest.fixture
def tutorial(snaffle):
    def run(patch, *arguments, **options):
        done = snaffle(
            "run", "--profile", "minimal", "--patch", ROOT / "examples" / patch, *arguments, **options
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def events(done, kind):
    return [event for event in map(json.loads, done.stdout.splitlines()) if event["type"] == kind]


def repeat_result(request):
    return request.tool_results[-1]


@pytest.mark.parametrize(
    ("patch", "answer"), [("greet/patch.yml", "Hello, Ada!"), ("greet/configurable.yml", "Ahoy, Ada!")]
)
def test_greet(tutorial, patch, answer):
    with ModelServer([call("greet", name="Ada"), repeat_result]) as server:
        done = tutorial(patch, GREET, server=server)
    assert done.stdout == f"{answer}\n"
    assert server.requests[0].tools == ["greet"]
    assert re.search(r"(?i)plugins?\b.*greet", done.stderr)


def test_a_later_patch_changes_the_greeting(tutorial, tmp_path):
    (tmp_path / "mine.yml").write_text("- id: greet\n  config: {greeting: Bonjour}\n")
    with ModelServer([call("greet", name="Ada"), repeat_result]) as server:
        done = tutorial("greet/configurable.yml", "--patch", "mine.yml", GREET, server=server)
    assert done.stdout == "Bonjour, Ada!\n"


def test_weather_and_its_trajectory(tutorial, snaffle):
    with ModelServer([call("get_city_weather", city="北京"), "晴，24 度。"]) as server:
        done = tutorial("weather/patch.yml", "--json", WEATHER, server=server)
    assert server.requests[0].body["tools"][0]["function"]["description"] == "查询指定城市的当前天气。"
    [result] = server.requests[1].tool_results
    assert json.loads(result) == SUNNY
    assert "北京" in result

    shown = snaffle("sessions", "show", events(done, "turn/end")[0]["session"], fresh=True).stdout
    assert re.search(r"查询指定城市的当前天气.*城市名称.*get_city_weather.*北京.*sunny", shown, re.DOTALL)


def test_codepoints_renders_its_value_and_refuses_bad_text(tutorial):
    texts = ["Agent 工具", "😀" * 5000, "😀" * 5000 + "!", " \n"]
    with ModelServer([[call("count_codepoints", text=text) for text in texts], "Done."]) as server:
        done = tutorial("codepoints/patch.yml", "--json", COUNT, server=server)
    short, longest, too_long, blank = server.requests[1].tool_results
    assert (short, longest) == ("Unicode 码点数:8", "Unicode 码点数:5000")
    assert "at most 10,000 UTF-16 code units" in too_long
    assert "must not be blank" in blank
    results = events(done, "tool/result")
    assert [result["is_error"] for result in results] == [False, False, True, True]
    assert results[0]["value"] == 8


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_agent_writes_a_plugin_and_the_user_keeps_it(chat, snaffle, tmp_path):  # noqa: F811
    (tmp_path / "README.md").write_text("just three words")
    count = [call("count_words", path="README.md"), lambda request: f"{repeat_result(request)} words."]

    def write_the_skills_sample(request):
        source = re.search(r"```python\n(.*?)```", repeat_result(request), re.DOTALL)[1]
        return call("write", file_path="word_count.py", content=source)

    script = [call("skill", name="writing-plugins"), write_the_skills_sample]
    script += [call("plugin_load", path="word_count.py"), *count]
    with (
        ModelServer(script) as server,
        chat(server, "--patch", ROOT / "examples/agent_plugin/patch.yml") as tty,
    ):
        tty.type("Write yourself a tool that counts words, and use it on README.md.\r")
        tty.until(
            r"plugin_load needs approval:\n  │ word_count.py\n.*register\(count_words\).*Allow\? \[y/s/n\]"
        )
        tty.send("y", "3 words.")
        tty.send("/keep word_count", "Every session now has word_count")
    (tmp_path / "word_count.py").unlink()
    with ModelServer(count) as server:
        assert snaffle("run", "Count again.", server=server).stdout == "3 words.\n"


@pytest.mark.parametrize(
    "file",
    [
        "agent_plugin/patch.yml",
        "greet/greet.py",
        "greet/configurable.py",
        "weather/weather.py",
        "codepoints/codepoints.py",
    ],
)
def test_the_docs_page_shows_the_file_as_it_is(file):
    page = (ROOT / "docs/tutorials.md").read_text("utf-8")
    assert (ROOT / "examples" / file).read_text("utf-8") in page


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not find_spec("mistralrs"), reason='needs the "local" extra')
@pytest.mark.parametrize(
    ("patch", "prompt", "arguments", "in_answer"),
    [
        ("greet/patch.yml", GREET, {"name": "Ada"}, "Hello, Ada!"),
        ("weather/patch.yml", WEATHER, {"city": "北京"}, "24"),
        ("codepoints/patch.yml", COUNT, {"text": "Agent 工具"}, "8"),
    ],
    ids=["greet", "weather", "codepoints"],
)
def test_on_the_embedded_model(tutorial, patch, prompt, arguments, in_answer):
    done = tutorial(patch, "--json", prompt, timeout=1700)
    assert "local/HuggingFaceTB/SmolLM2-1.7B-Instruct" in done.stderr
    assert [called["arguments"] for called in events(done, "tool/call")] == [arguments]
    assert in_answer in events(done, "assistant/message")[-1]["content"][0]["text"]
