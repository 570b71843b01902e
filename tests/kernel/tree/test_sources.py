"""Plugins that are files: how they are imported, and imported again."""

import gc
import os
import sys
import weakref

import pytest
import trio


async def test_two_files_of_one_name_each_have_their_own_siblings(project):
    for folder in ("a", "b"):
        project.write(f"{folder}/words.py", f"WORD = '{folder}'")
        project.write(
            f"{folder}/my plugin.v2.py", "import probe, words\napply = lambda: probe.log.append(words.WORD)"
        )
    project.write(
        "patch.yml", "- insert: [{id: a, name: a/my plugin.v2.py}, {id: b, name: ./b/my plugin.v2.py}]"
    )
    before = list(sys.path), list(sys.meta_path)
    async with project.open():
        assert project.log == ["a", "b"]
        assert sys.path == before[0]
        assert "words" not in sys.modules
    assert sys.meta_path == before[1]
    assert not [name for name in sys.modules if name.startswith("_snaffle_")]
    assert not list(project.folder.rglob("__pycache__"))


@pytest.mark.parametrize(
    ("plugin", "statement", "part"),
    [
        ("a.py", "import part", "part.py"),
        ("a.py", "from . import part", "part.py"),
        ("a.py", "import lib.part as part", "lib/part.py"),
        ("a.py", "from lib import part", "lib/part.py"),
        ("a.py", "import middle as part", "part.py"),
        ("a/__init__.py", "from . import part", "a/part.py"),
        ("a/__init__.py", "from a.deep import part", "a/deep/part.py"),
        ("a/__init__.py", "import importlib; part = importlib.import_module('.part', __name__)", "a/part.py"),
    ],
)
@pytest.mark.parametrize("late", [False, True], ids=["at the top", "in apply"])
async def test_a_plugin_reloads_when_any_of_its_files_changes(project, plugin, statement, part, late):
    use = "probe.log.append(part.N)"
    project.plugin(plugin, *((f"{statement}; {use}",) if late else (use, "", statement)))
    project.write("middle.py", "from part import N")
    project.plugin("b.py")
    path = project.write(part, "N = 1")
    project.write(
        "patch.yml", f"- insert: [{{id: a, name: ./{plugin.split('/')[0]}}}, {{id: b, name: b.py}}]"
    )
    async with project.open() as tree:
        assert 1 in project.news()
        assert {project.patch, project.home, path, project.folder / plugin} <= tree.files()
        saved = path.stat()
        path.write_text("N = 2")
        os.utime(path, ns=(saved.st_atime_ns, saved.st_mtime_ns))  # Bytecode would take it for the same.
        await tree.apply()
        assert project.news() == ["-a", "+a", 2]


async def test_plugins_in_one_folder_share_service_types(project):
    project.write("contract.py", "class Clock: ...")
    project.plugin("clock.py", "ctx.provide(Clock, Clock())", top="from contract import Clock")
    project.plugin("user.py", parameters="clock: Clock", top="from .contract import Clock")
    project.rows("clock", "user")
    async with project.open() as tree:
        assert project.news() == ["+clock", "+user"]
        await tree.reload("user")
        assert project.news() == ["-user", "+user"]
        project.write("contract.py", "class Clock: 'new'")
        await tree.apply()
        assert project.news() == ["-user", "-clock", "+clock", "+user"]


async def test_a_rollback_brings_back_the_old_siblings_too(project):
    project.write("part.py", "N = 1")
    project.plugin("a.py", "import part; probe.log.append(1 / part.N)")
    project.rows("a")
    async with project.open() as tree:
        project.write("part.py", "N = 0")
        with pytest.raises(ZeroDivisionError):
            await tree.apply()
        assert project.log[-2:] == ["+a", 1.0]


async def test_a_missing_sibling_is_watched_for(project):
    project.plugin("a.py")
    project.rows("a")
    async with project.open() as tree:
        project.plugin("a.py", top="import part")
        with pytest.raises(ModuleNotFoundError, match="No module named 'part'"):
            await tree.apply()
        assert not tree.edited()
        part = project.write("part.py", "")
        assert list(tree.edited()) == [part]
        await tree.apply()


async def test_a_file_beside_a_plugin_cannot_stand_in_for_a_library(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    project.plugin("colorsys.py", "colorsys.rgb_to_hls", top="import colorsys")
    project.rows("colorsys")
    async with project.open() as tree:
        assert tree.plugins["colorsys"].active


async def test_a_file_as_people_save_it(project):
    source = """from __future__ import annotations
import dataclasses, pickle, probe
@dataclasses.dataclass
class Config:
    word: str = "你好"
def apply(config: Config): probe.log.append(pickle.loads(pickle.dumps(config)).word)
"""
    (project.folder / "插件.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    project.rows("插件")
    async with project.open():
        assert project.log == ["你好"]


async def test_pointing_a_link_elsewhere_is_a_change(project):
    link = project.folder / "a.py"
    link.symlink_to(project.plugin("v1/a.py"))
    project.rows("a")
    async with project.open() as tree:
        link.unlink()
        link.symlink_to(project.plugin("v2/a.py", "probe.log.append(2)"))
        assert tree.edited()
        await tree.apply()
        assert project.log[-1] == 2


async def test_a_thousand_reloads_leave_memory_and_descriptors_flat(project):
    top = (
        "import attrs, part\n@attrs.frozen\nclass Config:\n    n: int = 0\n    inner: part.Part | None = None"
    )
    project.write("part.py", "import dataclasses\n@dataclasses.dataclass\nclass Part: ...")
    project.plugin("a.py", parameters="config: Config", top=top)
    project.rows("a", extra="- {id: a, config: {n: 1, inner: {}}}")

    async def reload(times):
        for n in range(times):
            project.plugin("a.py", f"ctx.on(probe.Ping, print); {n}", "config: Config", top)
            await tree.apply()
            versions.add(tree.plugins["a"].target.apply)
            assert project.news()[-1] == "+a"
        gc.collect()
        return (
            # trio keeps up to a thousand spent deadlines, each a tuple with its scope.
            sum(type(item) not in (tuple, trio.CancelScope) for item in gc.get_objects()),
            len(os.listdir("/dev/fd")),
            len(sys.modules),
            project.kernel.statistics(),
        )

    versions = weakref.WeakSet()
    async with project.open() as tree:
        objects, *counts = await reload(150)  # Enough to fill the bounded caches.
        later, *same = await reload(850)
    assert same == counts
    assert later - objects < 500
    assert len(versions) < 150
