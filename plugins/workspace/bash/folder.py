"""The folder that a session's commands start in. It is kept in the log, so it outlasts the agent."""

import shlex
from pathlib import Path

from snaffle.services.agents import Agent
from snaffle.services.history import standing
from snaffle.services.log import PluginEvent

_EVENT = "bash/folder"
_MAX_REPORT = 16_384
# Descriptor 97 takes over from stderr. On it, bash reports a new folder between two NULs.
_START = "exec 97>&2 2>&1"
_ENTER = """{{ cd -P {0} && [ "$PWD" = {0} ]; }} 2>/dev/null || {{ printf '\\0!\\0' >&97; exit 1; }}"""
_REPORT = (
    "_start=$PWD; trap"
    """ '{ [ . -ef "$_start" ] || { printf "\\0"; pwd -P || :; printf "\\0"; } >&97; } 2>/dev/null' EXIT"""
)
_RUN = '_command=$1; shift; eval -- "$_command"'


def kept(agent: Agent | None) -> str:
    """Return an agent's folder. It is relative if it is in the workspace, and empty for the workspace."""
    if not agent:
        return ""
    log = agent.session.events
    return next((str(each.data) for each in standing(log, log.named(_EVENT, reverse=True))), "")


def keep(agent: Agent, folder: str) -> None:
    """Make later commands start in `folder`, which is written as `kept` gives it."""
    if folder != kept(agent):
        agent.session.append(PluginEvent(_EVENT, folder), "tool")


def script(command: str, start: Path | None, *, report: bool) -> list[str]:
    """Return the command line that runs `command` in `start`, and perhaps reports where it moves to.

    Bash itself enters the folder, since only it sees what the sandbox lets it see. It refuses one that a
    link has replaced, as that is not the folder that the user was shown.
    """
    enter = [_ENTER.format(shlex.quote(str(start)))] if start else []
    return ["bash", "-c", "; ".join([_START, *enter, *[_REPORT] * report, _RUN]), "bash", command]


class Report:
    """Reads the stderr of a `script`, which has bash's report and any last words of the sandbox."""

    def __init__(self) -> None:
        self._said = b""

    def feed(self, chunk: bytes) -> None:
        """Take the next piece."""
        self._said = (self._said + chunk)[-_MAX_REPORT:]

    @property
    def refused(self) -> bool:
        """Whether the command did not run, as its folder could not be entered."""
        return self._said.startswith(b"\0!\0")

    @property
    def moved_to(self) -> str | None:
        """The folder that the command ended in. It is empty if that is gone, and None if it is the same."""
        parts = self._said.split(b"\0")
        return parts[1].decode(errors="replace").removesuffix("\n") if len(parts) > 2 else None

    @property
    def rest(self) -> bytes:
        """What is no part of the report, and so belongs in the output."""
        return b"".join(self._said.split(b"\0")[::2])
