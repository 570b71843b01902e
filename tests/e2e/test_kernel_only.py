"""Config, hot reload and the leak checker, in programs that have only the kernel."""

import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "embedding" / "configured"

NO_AGENT = """
import sys

class Refuse:
    def find_spec(self, name, path, target=None):
        package, part, *_ = *name.split("."), ""
        if package == "snaffle" and part not in ("", "kernel", "support", "testing"):
            raise ImportError(f"{name} is not the kernel's")

sys.meta_path.insert(0, Refuse())
"""


def test_saves_are_applied_and_a_broken_one_is_reported(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "app")
    command = [sys.executable, "-c", f"{NO_AGENT}\nimport runpy; runpy.run_path('main.py')"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def save(name, old, new):
        (folder / name).write_text((folder / name).read_text().replace(old, new))

    def until(text):
        shown = ""
        while text not in shown:
            line = process.stdout.readline()
            assert line, shown
            shown += line
        return shown

    with subprocess.Popen(command, cwd=folder, text=True, **pipes) as process:
        try:
            until("Hello, Ada.")
            save("app.yml", "Ada", "Bo")
            assert until("Reloaded") == "Goodbye, Ada.\nHello, Bo.\nReloaded greeter.\n"
            save("app.yml", "{name:", "{nmae:")
            assert until("app.yml:4").startswith("The change was not applied, and the old version stays.")
            save("app.yml", "{nmae:", "{name:")
            assert "Goodbye" not in until("back to what is running")
            save("greeter.py", "Hello, {config.name}", "{1 / 0}")
            shown = until("ZeroDivisionError")
            assert "Hello, Bo.\nThe change was not applied" in shown and 'greeter.py", line 14' in shown
        finally:
            process.kill()


CHECK = """
import trio
from snaffle import Context
from snaffle.testing import CheckFailed, check_plugin

kept = []

class Reader:
    def __init__(self, ctx):
        self.ctx = ctx

    async def read(self):
        with self.ctx.call("read"):
            kept.append(file := open(sys.executable, "rb"))
            try:
                await trio.sleep(0)
                file.close()
            finally:
                if careful:
                    file.close()

def apply(ctx: Context):
    ctx.provide(Reader, Reader(ctx))

async def exercise(kernel):
    await kernel.get(Reader).read()

careful = True
print(check_plugin(apply, profile=None, exercise=exercise, sequences=3).waits > 0)
print(check_plugin("./greeter.py", {"name": "Ada"}, profile=None, sequences=0).sequences > 0)
careful = False
try:
    check_plugin(apply, profile=None, exercise=exercise, grace=0.05)
except CheckFailed as failure:
    print(failure)
"""


def test_the_checker_passes_a_clean_plugin_and_finds_a_leak():
    command = [sys.executable, "-c", NO_AGENT + CHECK]
    done = subprocess.run(command, cwd=EXAMPLE, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines().count("True") == 2, done.stderr
    assert "leaked file descriptor" in done.stdout
    assert "2. run the exercise, and " in done.stdout
