"""Changes that are saved to the home patch."""

import pytest

from snaffle.kernel import ConfigError
from snaffle.kernel.tree import ChangeFailed, Row

HOME = """\
# My settings.
- insert:
    - id: mine  # An experiment.
      name: "../a.py"
      config:
        # 注释
        text: |
          # Not a comment.
            - nor a list

- id: a
  config:
    key: ${PATH}  # Not the value.
    n: 1
    words: [x, 'y']
"""


@pytest.fixture
def profile(project):
    body = "probe.log.append(config); assert config.get('n') != 13"
    project.patch.touch()
    return [Row("a", str(project.plugin("a.py", body, "config: dict")))]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("text", [HOME, "# A.\n- id: a\n  config:\n    n: 1\n    words:\n    - x  # B.\n"])
async def test_an_edit_is_applied_and_changes_only_its_own_line(project, profile, text, newline):
    project.write("home/patch.yml", "").write_bytes(text.replace("\n", newline).encode())
    async with project.open(profile) as tree:
        await tree.edit("a", config={"n": 2})
        assert project.log[-1]["n"] == 2
        assert tree.edited() == {}
    assert project.home.read_bytes().decode() == text.replace("n: 1", "n: 2").replace("\n", newline)


@pytest.mark.parametrize("before", [None, "", "# Only a comment.\n"])
async def test_the_first_edit(project, profile, before):
    if before is not None:
        project.write("home/patch.yml", before)
    async with project.open(profile) as tree:
        await tree.edit("a", config={"deep": {"list": ["true", 1]}})
        assert project.log[-1] == {"deep": {"list": ["true", 1]}}
        await tree.edit("a", disabled=True, unset=[("deep", "list")])
        assert tree.plugins == {}
    assert project.home.read_text() == f"{before or ''}- id: a\n  optional: true\n  disabled: true\n"
    assert before is not None or project.home.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "text", ["a: b", "- x", "# y", "two\nlines\n", " 1", "\x1b[0m", "null", "*a", "é\x85\u2028"]
)
async def test_text_stays_text(project, profile, text):
    async with project.open(profile) as tree:
        await tree.edit("a", config={text: text})
    async with project.open(profile):
        assert project.log[-1] == {text: text}


async def test_a_row_from_another_patch_can_be_edited_and_done_without(project, profile):
    project.plugin("b.py")
    project.rows("b")
    async with project.open(profile) as tree:
        await tree.edit("b", disabled=True)
    for patches in ([project.patch], []):
        async with project.open(profile, patches=patches) as tree:
            assert list(tree.plugins) == ["a"]


async def test_nothing_is_saved_if_the_edit_fails(project, profile):
    project.write("home/patch.yml", HOME)
    async with project.open(profile) as tree:
        failures = []
        project.kernel.on(ChangeFailed, failures.append)
        with pytest.raises(AssertionError):
            await tree.edit("a", config={"n": 13})
        with pytest.raises(ConfigError, match='Did you mean "mine"'):
            await tree.edit("mime", disabled=True)
        with pytest.raises(ConfigError, match="NOT_SET is not set"):
            await tree.edit("a", config={"n": "${NOT_SET}"})
        assert (project.log[-1]["n"], len(failures), tree.failure) == (1, 3, None)
    assert project.home.read_text() == HOME


async def test_an_edit_that_cannot_be_saved_is_rolled_back(project, profile):
    meddle = f"if config: open({str(project.write('home/patch.yml', ''))!r}, 'w').write('# Mine.')"
    project.plugin("a.py", f"probe.log.append(config)\n{meddle}", "config: dict")
    async with project.open(profile) as tree:
        with pytest.raises(ConfigError, match="changed by something else"):
            await tree.edit("a", config={"n": 2})
        assert project.log[-1] == {}
    assert project.home.read_text() == "# Mine."


async def test_an_edit_that_would_have_no_effect_or_too_much_is_refused(project, profile):
    shared = "- {id: a, config: &c {m: 1}}\n- insert: [{id: b, name: ../a.py, config: *c}]"
    project.write("home/patch.yml", shared)
    project.write("patch.yml", "- id: a\n  config: {n: 1}")
    async with project.open(profile) as tree:
        with pytest.raises(ConfigError, match=r"config\.n .* is set by .*project/patch.yml:2"):
            await tree.edit("a", config={"n": 2})
        with pytest.raises(ConfigError, match="alias"):
            await tree.edit("a", config={"m": 2})


async def test_a_linked_home_patch_stays_a_link_with_its_mode(project, profile):
    real = project.write("dotfiles/snaffle.yml", "")
    real.chmod(0o640)
    project.home.parent.mkdir()
    project.home.symlink_to(real)
    async with project.open(profile) as tree:
        await tree.edit("a", disabled=True)
    assert project.home.is_symlink()
    assert ("disabled" in real.read_text(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert list(real.parent.iterdir()) == [real]


async def test_lines_that_move_up_to_block_text_do_not_join_it(project, profile):
    project.write("home/patch.yml", "- id: a\n  config:\n    text: |+\n      A.\n\n    n: 1\n\n      # B.\n")
    async with project.open(profile) as tree:
        await tree.edit("a", unset=[("n",)])
        assert project.log[-1] == {"text": "A.\n\n"}
    assert "# B." in project.home.read_text()


@pytest.mark.parametrize("last", ["1", "1  # Beside.", "[1]", "\n      - 1", "|\n      text"])
async def test_the_comment_on_the_next_entry_stays_with_it(project, profile, last):
    start, end = "- id: a\n  config:\n    n: 1\n", "\n# About the next.\n- insert: []\n"
    words = f"    words: {last}\n".replace(" \n", "\n")
    project.write("home/patch.yml", start + words + end)
    async with project.open(profile) as tree:
        await tree.edit("a", config={"more": 2})
        assert project.home.read_text() == f"{start}{words}    more: 2\n{end}"
        await tree.edit("a", unset=[("more",)])
        assert project.home.read_text() == start + words + end
        await tree.edit("a", unset=[("words",)])
        assert project.home.read_text() == start + end


async def test_an_edit_is_only_for_the_plugin_that_a_patch_named(project):
    project.plugin("a.py", "probe.log.append(config)", "config: dict")
    project.plugin("plain.py")
    project.rows("a")
    async with project.open() as tree:
        await tree.edit("a", config={"n": 2})
    other = project.write("other.yml", "- insert: [{id: a, name: ./plain.py}]")
    async with project.open(patches=[other]) as tree:
        assert tree.rows[0].config == {}
    async with project.open():
        assert project.log[-1] == {"n": 2}


async def test_a_broken_row_in_the_home_patch_holds_no_edit_back_and_is_kept(project, profile):
    async with project.open(profile) as tree:
        project.write("broken.py", "def apply(:")
        project.write("home/patch.yml", "- insert: [{id: broken, name: ../broken.py}]\n")
        with pytest.raises(SyntaxError):
            await tree.apply()
        await tree.edit("a", config={"n": 2})
        await tree.reload("a")
        assert project.log[-1] == {"n": 2} and tree.failure
        project.plugin("broken.py")
        await tree.apply()
        assert {row.id: row.config for row in tree.rows} == {"a": {"n": 2}, "broken": {}}
