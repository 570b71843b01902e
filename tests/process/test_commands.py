"""`plugins new`, `plugins` and `replay` work for each place where a plugin can run."""

import subprocess
import sys

import pytest

from snaffle.testing import call, replay
from tests.process.rig import opened


@pytest.mark.trio
@pytest.mark.parametrize(
    ("options", "shown"),
    [
        (["--runtime", "asyncio"], "runs on: asyncio"),
        (["--process"], "runs in: a process of its own (on trio)"),
    ],
)
async def test_a_new_plugin_is_listed_with_its_place_and_replays(tmp_path, options, shown):
    def snaffle(*words):
        environment = {"SNAFFLE_HOME": str(tmp_path / "home")}
        return subprocess.check_output([sys.executable, "-m", "snaffle", *words], env=environment, text=True)

    patch = tmp_path / "greeter" / "patch.yml"
    snaffle("plugins", "new", str(patch.parent), *options)
    assert shown in snaffle("plugins", "--profile", "minimal", "--patch", str(patch))
    async with opened(tmp_path, patches=[patch]) as rig:
        rig.model.script[:] = [call("greet", name="Ada"), "Done."]
        await (await rig.harness.agent()).run("Greet Ada.")
    [log] = (tmp_path / "home").rglob("*.jsonl")
    replayed = {"profile": "minimal", "patches": [patch], "workspace": tmp_path / "workspace"}
    assert not (await replay(log, **replayed)).differences
    patch.write_text(patch.read_text().replace("Hi", "Bye"))
    assert (await replay(log, **replayed)).differences
