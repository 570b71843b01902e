"""The type checker knows each event's listeners, dispatch call and result."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import snaffle.kernel

PROGRAM = """
from typing import Protocol, assert_type
import attrs
from snaffle.kernel import Context, Emit, Kernel, Next, Parallel, Serial, Waterfall

@attrs.frozen
class Saved(Emit, name="saved"): ...
@attrs.frozen
class Flush(Parallel, name="flush"): ...
@attrs.frozen
class Find(Serial[str], name="find"): ...
@attrs.frozen
class Send(Waterfall[int], name="send"): ...

class Store(Protocol):
    def read(self) -> str: ...

def observe(event: Saved) -> None: ...
async def observe_later(event: Saved) -> None: ...
async def flush(event: Flush) -> None: ...
def flush_now(event: Flush) -> None: ...
def find(event: Find) -> str | None: return None
async def find_later(event: Find) -> str: return ""
def find_number(event: Find) -> int: return 1
async def wrap(event: Send, next: Next[Send, int]) -> int: return await next(event)
async def wrap_text(event: Send, next: Next[Send, int]) -> str: return ""
async def last(event: Send) -> int: return 1

async def apply(ctx: Context, kernel: Kernel, store: Store) -> None:
    ctx.on(Saved, observe)
    ctx.on(Flush, flush)
    ctx.on(Find, find)
    ctx.on(Find, find_later)
    ctx.on(Send, wrap)
    ctx.emit(Saved())
    await ctx.parallel(Flush())
    assert_type(await ctx.serial(Find()), str | None)
    assert_type(await ctx.waterfall(Send(), last), int)
    ctx.provide(Store, store)
    assert_type(kernel.get(Store), Store)
    ctx.spawn(flush, Flush())

    ctx.provide(Store, 42)  # wrong
    ctx.on(Saved, flush_now)  # wrong
    ctx.on(Saved, observe_later)  # wrong
    ctx.on(Flush, flush_now)  # wrong
    ctx.on(Find, find_number)  # wrong
    ctx.on(Send, last)  # wrong
    ctx.on(Send, wrap_text)  # wrong
    ctx.on("saved", observe)  # wrong
    ctx.emit(Find())  # wrong
    await ctx.parallel(Saved())  # wrong
    await ctx.serial(Send())  # wrong
    await ctx.waterfall(Find(), last)  # wrong
    await ctx.waterfall(Send(), find_later)  # wrong
    ctx.spawn(flush, Saved())  # wrong
"""


def test_mypy_rejects_the_wrong_lines_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"]
    environment = {**os.environ, "MYPYPATH": str(tmp_path)}
    # Only the kernel, so that mypy does not read every library that the rest of the package uses.
    (package := tmp_path / "snaffle").mkdir()
    (package / "__init__.py").touch()
    (package / "kernel").symlink_to(Path(snaffle.kernel.__path__[0]).resolve())
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    rejected = {int(number) for number in re.findall(r"^program\.py:(\d+): error", output, re.MULTILINE)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, output
