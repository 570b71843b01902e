"""Writes plugins to files, and opens a harness that runs them where a test says."""

import contextlib
import textwrap

import psutil
import trio

from snaffle import open_harness
from snaffle.services.content import text_of
from snaffle.testing import ScriptedModel

HEAD = "import os, trio\nfrom snaffle import *\nfrom snaffle.services.tools import *\n"


def write(folder, name, source):
    (path := folder / f"{name}.py").write_text(HEAD + textwrap.dedent(source))
    return path


def row(path, process=True, **more):
    return {"id": path.stem, "name": str(path), "process": process, **more}


class Rig:
    def __init__(self, harness, model, notices):
        self.harness, self.model, self.notices = harness, model, notices
        self.kernel, self.tree = harness.kernel, harness.tree

    async def call(self, name, /, **arguments):
        return await self.harness.tools.call(name, arguments)

    async def text(self, name, /, **arguments):
        return text_of((await self.call(name, **arguments)).content)


@contextlib.asynccontextmanager
async def opened(folder, *rows, overrides=(), profile="minimal", **options):
    model, notices = ScriptedModel(), []
    (workspace := folder / "workspace").mkdir(exist_ok=True)
    async with open_harness(
        profile=profile,
        home=folder / "home",
        workspace=workspace,
        plugins=[model],
        model=model.name,
        overrides=[{"insert": list(rows)}, *overrides],
        on_notice=lambda notice: notices.append(notice.text),
        **options,
    ) as harness:
        yield Rig(harness, model, notices)


async def until(condition):
    with trio.fail_after(30):
        while not condition():
            await trio.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
