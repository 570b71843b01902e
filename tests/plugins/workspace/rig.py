"""A real harness on the default profile, in a scratch workspace."""

import functools
import shutil
import subprocess
from contextlib import asynccontextmanager

import psutil
import pytest
import trio

from snaffle import open_harness
from snaffle.services.approval import Answer
from snaffle.testing import ScriptedModel
from tests.plugins.core.tools.rig import Rig


@functools.cache
def _bubblewrap_works():
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    return bool(shutil.which("bwrap")) and not subprocess.run(trial, capture_output=True).returncode


needs_sandbox = pytest.mark.skipif(not _bubblewrap_works(), reason="needs a working bubblewrap")
needs_ripgrep = pytest.mark.skipif(not shutil.which("rg"), reason="needs ripgrep")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


class Bench(Rig):
    choice = "reject"
    """The user's answer to every question."""

    async def bash(self, command, **more):
        return await self.says("bash", command=command, **more)

    async def edit(self, path, old, new, **more):
        return await self.says("edit", file_path=str(path), old_string=old, new_string=new, **more)

    async def read(self, path, **more):
        return await self.says("read", file_path=str(path), **more)

    async def write(self, path, content):
        return await self.says("write", file_path=str(path), content=content)


@asynccontextmanager
async def open_bench(workspace, *, overrides=(), patches=(), plugins=(), **configs):
    """Each further keyword is a row's id, and its config."""
    model, asked, notices = ScriptedModel(), [], []

    async def approve(request):
        asked.append(request)
        return Answer(bench.choice)

    async with open_harness(
        plugins=[model, *plugins],
        model=model.name,
        workspace=workspace,
        patches=patches,
        approve=approve,
        on_notice=lambda notice: notices.append(notice.text),
        overrides=[
            {"id": "session-store", "name": "snaffle.plugins.memory_store"},
            {"id": "watchdog", "disabled": True},
            *({"id": row, "config": config} for row, config in configs.items()),
            *overrides,
        ],
    ) as harness:
        bench = Bench(harness, model, await harness.agent(), notices)
        bench.asked = asked
        yield bench
    assert notices == []


def put(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True)


def sleepers(seconds):
    """Return the live processes of `sleep SECONDS`. Each test sleeps for a time of its own."""
    return [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", seconds]]


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.01)
