"""One line of config replaces a part of the spine, under every way of running Snaffle."""

import asyncio
import json
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx2
import pytest

from snaffle import aio, open_harness
from tests import forks
from tests.model_server import ModelServer, call

EXAMPLES = Path(__file__).parents[2] / "examples"
PROMPT = "Greet Ada."
GREET = '''
from snaffle import Tools, tool

@tool
def greet(name: str) -> str:
    """Greet someone. Be warm."""
    return f"Hello, {name}!"

def apply(tools: Tools):
    tools.register(greet)
'''

SWAPS = {
    "loop": EXAMPLES / "plan_then_act/patch.yml",
    "prompt": EXAMPLES / "tagged_prompt/patch.yml",
    "registry": EXAMPLES / "tool_registry/patch.yml",
    "store": Path("sqlite.yml"),
}


def script(request):
    if "numbered plan" in str(request.messages[-1]):
        return "1. Greet her."
    return "Greeted." if request.tool_results else call("greet", name="Ada")


def options(patches, server):
    model = ["--model", "compatible/x", "--base-url", server.url]
    return ["--profile", "minimal", *(word for patch in patches for word in ("--patch", patch)), *model]


def under_run(snaffle, patches, server):
    done = snaffle("run", *options(patches, server), PROMPT)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def under_chat(snaffle, patches, server):
    done = snaffle("chat", *options(patches, server), input=f"{PROMPT}\n")
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def under_batch(snaffle, patches, server):
    Path("tasks.jsonl").write_text(json.dumps({"prompt": PROMPT}))
    done = snaffle("batch", "tasks.jsonl", *options(patches, server))
    assert done.returncode == 0, done.stderr
    return json.loads(Path("tasks.results.jsonl").read_text())["text"]


def under_web(snaffle, patches, server):
    command = [sys.executable, "-m", "snaffle", "web", "--port", "0", "--no-open", *options(patches, server)]
    with forks.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx2.URL(process.stdout.readline().strip())
            bearer = {"authorization": f"Bearer {url.params['token']}"}
            with httpx2.Client(base_url=url.join("/"), headers=bearer, timeout=60, trust_env=False) as http:
                id = http.post("/api/sessions", json={}).json()["id"]
                reply = http.post(f"/api/sessions/{id}/turns", json={"text": PROMPT, "wait": True}).json()
                assert "Hello, Ada!" in http.get(f"/sessions/{id}").text
                return reply["text"]
        finally:
            process.terminate()


def under_aio(snaffle, patches, server):
    async def main():
        model = {"model": "compatible/x", "base_url": server.url}
        async with aio.open_harness(profile="minimal", patches=patches, **model) as harness:
            return (await (await harness.agent()).run(PROMPT, on_event=lambda event: None)).text

    return asyncio.run(main())


@pytest.mark.parametrize("under", [under_run, under_chat, under_web, under_batch, under_aio])
@pytest.mark.parametrize("swap", SWAPS)
def test_a_swap_changes_its_own_part_and_no_other(swap, under, snaffle, home, tmp_path, monkeypatch):
    if under is under_web and swap == next(iter(SWAPS)):
        monkeypatch.setenv("SNAFFLE_NO_FORKS", "1")
    monkeypatch.chdir(tmp_path)
    Path("greet.py").write_text(GREET)
    Path("greet.yml").write_text("- insert: [{id: greet, name: ./greet.py}]")
    Path("sqlite.yml").write_text("- {id: session-store, name: snaffle.plugins.sqlite_store}")
    with ModelServer(script) as server:
        assert under(snaffle, [SWAPS[swap], Path("greet.yml")], server) == "Greeted."
    last = server.requests[-1]
    assert "Hello, Ada!" in str(last.tool_results)
    assert {
        "loop": "1. Greet her." in str(last.messages),
        "prompt": last.system.startswith("<system>"),
        "registry": "Be warm." not in str(last.body["tools"]),
        "store": (home / "sessions.db").exists() and not list(home.rglob("*.jsonl")),
    } == {name: name == swap for name in SWAPS}


async def test_an_installed_package_is_loaded_by_its_entry_point_and_only_when_asked(tmp_path, monkeypatch):
    package = EXAMPLES / "plugin_package"
    [(group, entries)] = tomllib.loads((package / "pyproject.toml").read_text())["project"][
        "entry-points"
    ].items()
    (info := tmp_path / "snaffle_word_count-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: snaffle-word-count\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(package)
    async with open_harness(profile="minimal") as harness:
        assert "count_words" not in [schema.name for schema in harness.tools.schemas()]
    async with open_harness(profile="minimal", patches=[package / "patch.yml"]) as harness:
        assert (await harness.tools.call("count_words", {"text": "a b c"})).content[0].text == "3"


def test_a_prompt_of_three_methods_will_do(snaffle, tmp_path):
    (tmp_path / "fixed.py").write_text(
        "from snaffle import Context, Prompt, Tools\n"
        "from snaffle.services.log import Section\n"
        "class Fixed:\n"
        "    def __init__(self, tools): self.tools = tools.schemas\n"
        "    def section(self, name, text, *, order=0): pass\n"
        "    def sections(self, agent): return (Section('fixed', 'Be brief.', 'prompt'),)\n"
        "def apply(ctx: Context, tools: Tools): ctx.provide(Prompt, Fixed(tools))"
    )
    (tmp_path / "fixed.yml").write_text("- {id: prompt, name: ./fixed.py}")
    with ModelServer(["Aye."]) as server:
        done = snaffle("run", "--patch", "fixed.yml", "Hello.", server=server)
    assert (done.stdout, server.requests[0].system) == ("Aye.\n", "Be brief."), done.stderr
