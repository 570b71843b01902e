"""Reads a plugin's file for the card on which the user approves it."""

import io
import os
import re
import stat
import tokenize
from pathlib import Path

from snaffle.services.sandbox import Sandbox, covering
from snaffle.services.tools import Call, ToolError

MAX_BYTES = 64 * 1024
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")


def read_source(sandbox: Sandbox, call: Call, path: str) -> str:
    """Return the text as Python will read it, or raise `ToolError`.

    No policy has seen the call yet, so this reads only what the agent's commands could.
    """
    file, workspace, named = sandbox.locate(call, path), sandbox.workspace(call), Path(path)
    if not (named.suffix == file.suffix == ".py" and NAME.fullmatch(named.stem)):
        raise ToolError("A plugin is one file with a name such as word_count.py.")
    if not file.is_relative_to(workspace) or covering(file, sandbox.secrets(workspace), workspace):
        raise ToolError(f"{path} must be in the workspace, and not in a hidden folder.")
    try:
        data = _read(file)
    except OSError as error:
        raise ToolError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ToolError(f"{path} is over the limit of {MAX_BYTES >> 10} KiB, as the user has to read it.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        # Under another coding, Python would run something other than what the user sees.
        if tokenize.detect_encoding(io.BytesIO(text.encode()).readline)[0] == "utf-8" and text.strip():
            return text
    except (UnicodeError, SyntaxError):
        pass
    raise ToolError(f"{path} must hold Python in UTF-8, and name no other coding.")


def _read(file: Path) -> bytes:
    with open(file, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as opened:
        # A running command may have put a link on the way since the path was resolved.
        moved = Path(f"/proc/self/fd/{opened.fileno()}").readlink() != file
        if moved or not stat.S_ISREG(os.fstat(opened.fileno()).st_mode):
            raise ToolError(f"{file} is not a regular file.")
        return opened.read(MAX_BYTES + 1)
