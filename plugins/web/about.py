"""What the Plugins view says of a plugin: what it does, and where it runs."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import sys
from pathlib import Path

from snaffle.kernel import Plugin, manifest_of
from snaffle.kernel.tree import Row
from snaffle.kernel.tree.merge import plugin_of
from snaffle.services.tools import Execute, Guard, PostExecute, PreExecute

HERE = "In Snaffle's process"
_STAGES = {("listener", stage.event_name) for stage in (PreExecute, Guard, Execute, PostExecute)}


def summary(plugin: Plugin | None, row: Row | None) -> str:
    """Return the first paragraph of a plugin's docstring. One that is not loaded here is not imported."""
    if plugin and not (row and (row.process or not row.name)):
        target = getattr(plugin.target, "func", plugin.target)  # A partial has the docstring of its class.
        text = inspect.getdoc(target) or (inspect.getdoc(target.apply) if hasattr(target, "apply") else None)
    else:
        text = _unloaded_docstring(plugin_of(row)) if row and row.name else None
    return " ".join((text or "").partition("\n\n")[0].split())


def _unloaded_docstring(name: str) -> str | None:
    name = name.partition(":")[0]
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):
        if (path := Path(name)).is_absolute():
            path = path / "__init__.py" if path.is_dir() else path
        elif name.startswith("snaffle.") or name.rpartition(".")[0] in ("", *sys.modules):
            # Finding a module imports the packages around it.
            path = Path(getattr(importlib.util.find_spec(name), "origin", None) or "")
        return _docstring_in(path, path.stat().st_mtime_ns)
    return None


@functools.lru_cache(maxsize=64)
def _docstring_in(path: Path, version: int) -> str | None:
    return ast.get_docstring(ast.parse(path.read_bytes()))


def place(plugin: Plugin | None, row: Row | None) -> str:
    """Say where a plugin's code runs. It is empty for a group, and for a disabled row without `process`."""
    if row and row.process:
        options = row.process if isinstance(row.process, dict) else {}
        details = [
            f"with {options['python']}" if options.get("python") else "",
            f"capped at {options['memory']}" if options.get("memory") else "",
            "in the sandbox" if options.get("sandbox") else "",
        ]
        return ", ".join(["In its own process", *filter(None, details)])
    if plugin and (apart := dict(plugin.holdings()).get("runs in")):
        return f"In {apart}"
    if not plugin or (row and not row.name):
        return ""
    return f"{HERE}, on {manifest_of(plugin.target).runtime}"


def is_policy(plugin: Plugin, row: Row | None) -> bool:
    """Say whether a plugin checks or changes tool calls. A built-in one may not listen until it has rules."""
    built_in = row is not None and row.name.startswith("snaffle.plugins.policies.")
    return built_in or any(_STAGES.intersection(each.holdings()) for each in (plugin, *plugin.descendants()))
