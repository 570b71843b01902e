"""The first release saved config in the home patch without saying which plugin it was for."""

import attrs
import pytest

from snaffle.kernel import ConfigError, open_kernel
from snaffle.kernel.tree import Tree

SAVED = "- id: greet\n  optional: true\n  config:\n    greeting: Hi\n    deny: rm\n"
PLUGIN = "import attrs\n@attrs.frozen\nclass Config:\n    {}\ndef apply(config: Config): pass\n"


def tree_of(kernel, folder, fields, config="{}"):
    (folder / "greet.py").write_text(PLUGIN.format(fields) if fields else "def apply(): pass")
    (folder / "patch.yml").write_text(f"- insert: [{{id: greet, name: ./greet.py, config: {config}}}]")
    (folder / "home.yml").write_text(SAVED)
    return Tree(kernel, patches=[folder / "patch.yml"], home_patch=folder / "home.yml")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [("greeting: str; deny: str", {"greeting": "Hi", "deny": "rm"}), ("deny: str", {"deny": "rm"}), ("", {})],
)
async def test_only_the_keys_that_the_plugin_lacks_are_skipped(tmp_path, caplog, fields, expected):
    async with open_kernel() as kernel:
        tree = tree_of(kernel, tmp_path, fields)
        await tree.apply()
        plugin = tree.plugins["greet"]
        await tree.apply()
        assert tree.plugins["greet"] is plugin and plugin.active
        assert (attrs.asdict(plugin.config) if fields else {}) == expected
    assert caplog.text.count("is skipped") == 2 - len(expected)
    assert (tmp_path / "home.yml").read_text() == SAVED


@pytest.mark.parametrize(
    ("fields", "config", "message"),
    [
        ("denys: str = ''", "{}", 'Did you mean "denys"'),
        ("deny: int = 1", "{}", 'add "for: PATH"'),
        ("times: int = 1", "{other: 2}", r"patch\.yml:1.*other"),
    ],
)
async def test_a_typo_a_wrong_value_and_a_key_from_elsewhere_are_errors(tmp_path, fields, config, message):
    async with open_kernel() as kernel:
        with pytest.raises(ConfigError, match=message):
            await tree_of(kernel, tmp_path, fields, config).apply()


async def test_an_edit_beside_it_is_still_checked_and_leaves_it_as_it_is(tmp_path):
    async with open_kernel() as kernel:
        tree = tree_of(kernel, tmp_path, "times: int = 1")
        await tree.apply()
        with pytest.raises(ConfigError, match="other"):
            await tree.edit("greet", config={"other": 3})
        await tree.edit("greet", config={"times": 3})
        assert tree.plugins["greet"].config.times == 3
    assert (tmp_path / "home.yml").read_text().startswith(SAVED + "- id: greet\n  optional: true\n  for: ")
