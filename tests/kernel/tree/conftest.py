import sys
import textwrap
import types
from contextlib import asynccontextmanager

import attrs
import pytest

from snaffle.kernel import Emit, Serial, open_kernel
from snaffle.kernel.tree import Tree


@attrs.frozen
class Ping(Emit):
    heard: list


@attrs.frozen
class Permit(Serial[str], gate="permits"):
    pass


class Project:
    """A folder of plugins and a patch. Plugins `import probe`, and add to `probe.log`."""

    def __init__(self, folder, probe):
        self.folder, self.probe, self.log = folder, probe, probe.log
        self.patch, self.home = folder / "patch.yml", folder / "home" / "patch.yml"

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
        return path

    def plugin(self, name, body="pass", parameters="", top=""):
        """Write a plugin that logs its start and stop under its row's id, and then runs `body`."""
        return self.write(
            name,
            f"import probe, trio\nfrom snaffle.kernel import Context\n{textwrap.dedent(top)}\n"
            f"async def apply(ctx: Context, {parameters}):\n"
            "    probe.log.append(f'+{ctx.name}')\n"
            "    ctx.defer(lambda: probe.log.append(f'-{ctx.name}'))\n"
            f"{textwrap.indent(textwrap.dedent(body), '    ')}\n",
        )

    def rows(self, *ids, extra=""):
        """Write a patch with a row for each `ID.py`."""
        entries = "".join(f"    - {{id: {id}, name: ./{id}.py}}\n" for id in ids)
        self.patch.write_text(f"- insert:\n{entries}{textwrap.dedent(extra)}", "utf-8")

    def news(self):
        seen, self.log[:] = list(self.log), []
        return seen

    @asynccontextmanager
    async def open(self, profile=(), **options):
        async with open_kernel() as self.kernel:
            tree = Tree(self.kernel, profile, **{"patches": [self.patch], "home_patch": self.home} | options)
            await tree.apply()
            yield tree

    async def error(self, **options):
        """Return the message with which booting fails, with paths relative to the folder."""
        with pytest.raises(Exception) as caught:
            async with self.open(**options) as tree:
                await tree.ready()
        return str(caught.value).replace(f"{self.folder}/", "")


@pytest.fixture
def project(tmp_path, monkeypatch):
    probe = types.ModuleType("probe")
    vars(probe).update(log=[], Ping=Ping, Permit=Permit, Clock=type("Clock", (), {}))
    monkeypatch.setitem(sys.modules, "probe", probe)
    folder = tmp_path / "我的 project"
    folder.mkdir()
    return Project(folder, probe)
