"""`snaffle config` and `snaffle plugins`, as processes."""

import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from snaffle import ConfigError, open_harness

CLOCK = """
from snaffle import Context

class Clock: ...

def apply(ctx: Context, config: dict):
    ctx.provide(Clock, Clock())
"""
USER = "from clock import Clock\n\ndef apply(clock: Clock): ..."
PATCH = """\
- insert:
    - id: 'a "group"'
      isolate: [Clock]
      rows:
        - id: clock
          name: ./clock.py
          config:
            zone: ${ZONE}
            api_key: sk-12345678
            odd: "true\\n\\e[31m: #"
        - id: user
          name: ./user.py
"""


def write(folder, **files):
    for name, text in files.items():
        (folder / name.replace("_", ".")).write_text(text)


def test_config_shows_where_each_value_came_from_and_no_secret(snaffle, tmp_path, home, monkeypatch):
    monkeypatch.setenv("ZONE", "Atlantis")
    write(tmp_path, clock_py=CLOCK, user_py=USER, patch_yml=PATCH)
    write(home, patch_yml="- id: retry\n  disabled: true")
    done = snaffle("config", "--patch", "patch.yml", "--model", "compatible/x", fresh=True)
    assert done.returncode == 0, done.stderr
    lines = {" ".join(line.split()) for line in done.stdout.splitlines()}
    assert {
        'zone: "${ZONE}" # patch.yml:8',
        'api_key: "[secret]" # patch.yml:9',
        f"disabled: true # {home}/patch.yml:2",
        "default: compatible/x # options",
        "name: snaffle.plugins.core.llm # profile",
    } <= lines
    assert not any(text in done.stdout for text in ("Atlantis", "12345678", "\x1b"))
    assert YAML(typ="safe").load(done.stdout)[-1]["rows"][0]["config"]["odd"] == "true\n\x1b[31m: #"


def test_plugins_lists_and_draws(snaffle, tmp_path, monkeypatch):
    monkeypatch.setenv("ZONE", "")
    write(tmp_path, clock_py=CLOCK, user_py=USER, patch_yml=PATCH)
    assert snaffle("plugins", "--patch", "patch.yml").stdout.endswith(
        'a "group"  active  a group\n'
        "    isolates: Clock\n"
        "    clock  active  ./clock.py\n"
        "        provides: Clock\n"
        "    user  active  ./user.py\n"
        "        needs: Clock (clock)\n"
    )
    graph = [
        line.strip() for line in snaffle("plugins", "--patch", "patch.yml", "--mermaid").stdout.split("\n")
    ]
    clock, user = (line.partition("[")[0] for line in graph if line.endswith(('["clock"]', '["user"]')))
    assert graph[0] == "flowchart LR"
    assert f'{user} -->|"Clock"| {clock}' in graph
    assert any(line.startswith("subgraph") and line.endswith('["a #34;group#34;"]') for line in graph)


def test_plugins_shows_what_a_row_waits_for(snaffle, tmp_path):
    write(tmp_path, clock_py=CLOCK, user_py=USER, patch_yml="- insert: [{id: user, name: ./user.py}]")
    done = snaffle("plugins", "--patch", "patch.yml")
    assert done.stdout.endswith("user  waiting  ./user.py\n    waits for: Clock\n")
    assert (done.returncode, "patch.yml:1: user waits for Clock" in done.stderr) == (2, True)


def test_a_mistake_stops_each_command_with_status_2(snaffle, tmp_path):
    write(tmp_path, patch_yml="- id: retry\n  config:\n    retrys: 1")
    for command in (["config"], ["plugins"], ["run", "--model", "compatible/x", "Hi."]):
        done = snaffle(*command, "--patch", "patch.yml")
        assert done.returncode == 2
        assert (
            'patch.yml:3: retry: config.retrys: unknown key "retrys". Did you mean "retries"?' in done.stderr
        )
        assert "Traceback" not in done.stderr


def test_a_plugins_own_error_shows_its_line_and_its_row(snaffle, tmp_path):
    write(tmp_path, a_py="x = 1\nx / 0", patch_yml="- insert: [{id: a, name: ./a.py}]")
    done = snaffle("plugins", "--patch", "patch.yml")
    assert done.returncode == 2
    assert done.stderr.replace(f"{tmp_path}/", "").splitlines() == [
        "error: ZeroDivisionError: division by zero",
        'In the row "a" (patch.yml:1).',
        "  a.py:2: x / 0",
    ]


def test_nothing_is_loaded_from_the_workspace_unasked(snaffle, tmp_path, home):
    code = "open('ran', 'w')\ndef apply(): ..."
    write(tmp_path, cattrs_py=code, mine_py=code, patch_yml="- insert: [{id: a, name: ./mine.py}]")
    assert snaffle("plugins", "--model", "compatible/x", fresh=True).returncode == 0
    write(home, patch_yml="- insert: [{id: mine, name: mine}]")
    assert "neither an installed module" in snaffle("plugins").stderr
    assert not (tmp_path / "ran").exists()


def test_a_new_plugin_passes_its_own_test_and_is_not_written_over(snaffle, tmp_path):
    assert snaffle("plugins", "new", "my 工具").returncode == 0
    tested = subprocess.run([sys.executable, "-m", "pytest", "my 工具"], cwd=tmp_path, capture_output=True)
    assert tested.returncode == 0, tested.stdout
    (plugin := tmp_path / "my 工具" / "my_工具.py").write_text("mine")
    again = snaffle("plugins", "new", "my 工具")
    assert (again.returncode, plugin.read_text()) == (2, "mine")


def test_config_hides_a_known_key_under_any_name(snaffle, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "Correct-Horse")
    write(tmp_path, patch_yml="- id: model\n  config: {default: Correct-Horse}")
    shown = snaffle("config", "--patch", "patch.yml").stdout
    assert 'default: "[secret]"' in shown
    assert "Horse" not in shown


def test_a_plugin_given_as_a_patch_is_told_the_patch_to_write(snaffle, tmp_path):
    write(tmp_path, mine_py="def apply(): pass")
    done = snaffle("plugins", "--patch", "mine.py")
    assert done.returncode == 2
    write(tmp_path, patch_yml=done.stderr.partition("\n")[2])
    assert "mine  active" in snaffle("plugins", "--patch", "patch.yml", "--patch", "./patch.yml").stdout


@pytest.mark.parametrize("option", ["--patch", "--workspace"])
def test_a_path_that_starts_with_a_tilde_gives_no_traceback(snaffle, option):
    done = snaffle("plugins", option, "~no-such-user")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "~no-such-user" in done.stderr


def test_a_patch_from_a_pipe_is_not_lost_when_the_files_are_read_again(snaffle):
    done = snaffle("config", "--patch", "/dev/stdin", input="- {id: retry, config: {tries: 1}}")
    assert done.returncode == 2
    assert 'unknown key "tries"' in done.stderr


@pytest.mark.parametrize("given", [{"patches": "patch.yml"}, {"overrides": {"id": "retry"}}])
async def test_one_patch_in_place_of_a_list_is_explained(given):
    with pytest.raises(ConfigError, match="takes a list"):
        async with open_harness(**given):
            pass
