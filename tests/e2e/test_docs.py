"""The manual's samples work, and its links lead somewhere."""

import json
import re
import sys
from pathlib import Path

import pytest

from snaffle import open_kernel
from snaffle.harness import build_tree
from tests import forks
from tests.model_server import ModelServer, call

REPO = Path(__file__).parents[2]
MANUAL = sorted((REPO / "docs").glob("*.md"))
PAGES = [*sorted(REPO.glob("*.md")), *MANUAL]
CHINESE = REPO / "docs/tutorials.zh.md"
BLOCK = re.compile(r"^(<!-- fragment -->\n+)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def samples(language):
    return [
        pytest.param(found[3], id=f"{page.name}:{found.string.count(chr(10), 0, found.start()) + 1}")
        for page in PAGES
        if page != CHINESE  # Its samples are the English ones, as a test below checks.
        for found in BLOCK.finditer(page.read_text())
        if found[2] == language and not found[1]
    ]


def answer(request):
    """Say "Done.", or give a typed answer where a sample asks for one."""
    for offered in request.body.get("tools", ()):
        if offered["function"]["name"] == "final_answer":
            return call("final_answer", **example(offered["function"]["parameters"]))
    return "Done."


def example(schema):
    if "enum" in schema:
        return schema["enum"][0]
    if schema["type"] == "object":
        return {name: example(schema["properties"][name]) for name in schema.get("required", ())}
    return {"string": "Done.", "integer": 1, "number": 1, "boolean": True, "array": []}[schema["type"]]


@pytest.mark.parametrize("source", samples("python"))
def test_python_sample_runs(source, tmp_path, home):
    """A program is run, a test file goes to pytest, and a plugin is loaded as well."""
    (tmp_path / "examples").symlink_to(REPO / "examples")
    (sample := tmp_path / "sample.py").write_text(source)
    is_test = re.search(r"^(async )?def test_|^class Test", source, re.MULTILINE)
    with ModelServer(answer) as server:
        patch = [
            {"id": "model", "config": {"default": "compatible/x"}},
            {"id": "providers", "config": {"compatible": {"base_url": server.url}}},
        ]
        (home / "patch.yml").write_text(json.dumps(patch))
        commands = [["-m", "pytest", "-o", "trio_mode=true", sample] if is_test else [sample]]
        if re.search(r"^(async )?def apply", source, re.MULTILINE) and not (is_test or ".run(" in source):
            swap, insert = "- {id: agent-loop, name: ./sample.py}", "- insert: [{id: x, name: ./sample.py}]"
            (tmp_path / "load.yml").write_text(swap if "provide(Loop" in source else insert)
            commands.append(["-m", "snaffle", "run", "--patch", "load.yml", "Hello."])
        for command in commands:
            done = forks.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("source", samples("yaml"))
async def test_yaml_sample_is_a_valid_patch(source, tmp_path, home, monkeypatch):
    """One that names only built-in plugins has its config checked too."""
    for variable in re.findall(r"\$\{(\w+)", source):
        monkeypatch.setenv(variable, "1")
    (patch := tmp_path / "patch.yml").write_text(source)
    async with open_kernel() as kernel:
        tree = build_tree(kernel, home, "default", [patch], None, None)
        if all(row.name.startswith("snaffle.") for row in tree.read() if row.name):
            tree.check()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_in_the_readme_and_the_site():
    readme, site = (REPO / "README.md").read_text(), (REPO / "docs/site.yml").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []
    assert [page.name for page in MANUAL if page.name not in re.findall(r"[\w.-]+\.md", site)] == []


def test_the_chinese_tutorials_show_the_files_and_commands_of_the_first_three_english_ones():
    english = re.split(r"^## ", (REPO / "docs/tutorials.md").read_text(), flags=re.MULTILINE)
    first_three = "".join(part for part in english if re.match(r"[123]\. ", part))
    assert "count_codepoints" in first_three
    assert BLOCK.findall(CHINESE.read_text()) == BLOCK.findall(first_three)
