"""Checks an installed copy of Snaffle: `python -m tests.installed VENV`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.model_server import ModelServer, call

REPO = Path(__file__).parents[1]


def shipped_files():
    """Everything that git tracks in the package's folders, by its path in the package."""
    folders = ["kernel", "services", "plugins", "src/snaffle"]
    tracked = subprocess.check_output(["git", "ls-files", *folders], cwd=REPO, text=True).splitlines()
    return [name.removeprefix("src/snaffle/") for name in tracked if not (REPO / name).is_symlink()]


def check(venv, folder):
    (package,) = venv.glob("lib/*/site-packages/snaffle")
    assert not (absent := [name for name in shipped_files() if not (package / name).is_file()]), absent
    assert not [name for name in ["kernel", "services", "plugins"] if (package.parent / name).exists()]

    shutil.copytree(REPO / "examples" / "greet", folder / "greet")
    with ModelServer([call("greet", name="Ada"), lambda request: request.tool_results[0]]) as server:
        command = [venv / "bin" / "snaffle", "run", "--patch", "greet/patch.yml", "Use the greet tool."]
        command += ["--model", "compatible/x", "--base-url", server.url]
        environment = os.environ | {"SNAFFLE_HOME": str(folder / "home")}
        answer = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    assert answer == "Hello, Ada!\n", answer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        check(Path(sys.argv[1]), Path(folder))
