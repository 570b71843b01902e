import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.plugins.workspace.rig import open_bench


@pytest.fixture
def scratch(monkeypatch):
    """Not under /tmp, all of which a sandbox hides: a test there would pass with nothing else hidden."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name).resolve()
        for each in ("work", "outside", "user", "state"):
            (folder / each).mkdir()
        monkeypatch.setenv("HOME", str(folder / "user"))
        monkeypatch.setenv("SNAFFLE_HOME", str(folder / "state"))
        monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
        yield folder


@pytest.fixture
def work(scratch):
    return scratch / "work"


@pytest.fixture
def outside(scratch):
    return scratch / "outside"


@pytest.fixture
async def bench(work):
    async with open_bench(work) as bench:
        yield bench


@pytest.fixture
def few_programs(scratch, monkeypatch):
    """A PATH with neither bubblewrap nor ripgrep."""
    (folder := scratch / "bin").mkdir()
    for name in ("bash", "true", "find", "touch"):
        os.symlink(shutil.which(name), folder / name)
    monkeypatch.setenv("PATH", str(folder))
