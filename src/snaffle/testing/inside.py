"""What a plugin's process runs for `Processes.check`: the whole checker, with the plugin in that process."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import trio

from snaffle.kernel.tree.files import Files
from snaffle.kernel.tree.rows import Origin
from snaffle.kernel.tree.sources import Sources
from snaffle.kernel.tree.targets import load
from snaffle.process.ends import Start, remember_source
from snaffle.process.link import Link
from snaffle.services.content import ToolCall
from snaffle.services.processes import Verdict
from snaffle.support.tracebacks import describe


def _check(start: Start, options: dict[str, Any]) -> Verdict:
    from snaffle.testing import CheckFailed, check_plugin

    def read(path: Path) -> bytes:
        remember_source(path, text := start.texts.get(str(path)) or path.read_bytes())
        return text

    options["calls"] = msgspec.convert(options.get("calls", []), list[ToolCall])
    plugin: Any = f"{start.source}:{start.attribute}".removesuffix(":")
    try:
        if start.texts:  # A row would read the file, which may say something else by now.
            sources = Sources(Files(), read, {*map(Path, start.texts)})
            _, plugin = load(start.source, start.attribute, plugin, Origin(*start.written), sources)
        check_plugin(plugin, start.config, **options)
    except CheckFailed as failure:
        return Verdict(tuple(failure.problems), tuple(map(str, failure.steps)))
    except Exception as error:
        return Verdict((describe(error),))
    return Verdict()


async def _serve(socket: int, check: Any) -> None:
    (link := Link(socket)).serve("check", check, tuple[Start, dict[str, Any]])
    await link.run()


def main(socket: int) -> None:
    """Answer one request. The host then kills this process, with whatever the plugin has leaked."""
    sys.argv[1:] = []

    def check(request: tuple[Start, dict[str, Any]]) -> Verdict:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = folder
            return _check(*request)

    trio.run(_serve, socket, check)
