"""The `bash` tool."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from snaffle.plugins.workspace.bash.transcript import Transcript
from snaffle.services.cards import TerminalCard
from snaffle.services.credentials import Credentials
from snaffle.services.placeholders import copied_placeholder
from snaffle.services.sandbox import Runs, Sandbox
from snaffle.services.shell import Command, Shell
from snaffle.services.tools import Call, Match, ToolError, Tools, tool

_BLOCKED = re.compile(
    "Read-only file system|Device or resource busy|Operation not permitted|Network is unreachable"
    "|name resolution|Could not resolve|EAI_AGAIN|EROFS|The sandbox refused"
)
_HALF_DONE = re.compile(
    r"^(error|warning): (unable to|could not) (unlink|create|write).*"
    r": (Read-only file system|Device or resource busy)$",
    re.MULTILINE,
)
"""Git says this of a file that the sandbox keeps from it, and may still exit with 0."""


class Result(TypedDict):
    """What a command printed, and how it ended."""

    output: str
    exit_code: int
    sandboxed: bool


def apply(tools: Tools, shell: Shell, sandbox: Sandbox, credentials: Credentials) -> None:
    """Register the `bash` tool."""

    @tool(
        timeout=lambda arguments: arguments.get("timeout"),
        background=True,
        render=_render,
        matchers={"command": _match},
        present_call=lambda arguments: TerminalCard(arguments["command"]),
        present_result=lambda arguments, ran: TerminalCard(
            arguments["command"], ran["output"], ran["exit_code"]
        ),
    )
    async def bash(
        call: Call,
        command: str,
        timeout: Annotated[float | None, "In seconds. By default 120."] = None,
        unsandboxed: Annotated[
            bool, "Only after the sandbox has blocked this command. The user must approve."
        ] = False,
    ) -> Result:
        """Run a command in a new shell in the workspace. What it leaves running is killed when it exits."""
        if mark := copied_placeholder(command, call.agent):
            raise ToolError(
                f"{mark} stands for text that you were not shown, which the command could overwrite."
                " If you mean these very characters, quote them in two pieces."
            )
        transcript = Transcript(call.progress, credentials.mask_stream())
        async with sandbox.confined(call, Runs(unsandboxed)) as confinement:
            wanted = Command(["bash", "-c", "--", command], sandbox.workspace(call), confinement=confinement)
            status = await shell.run(wanted, transcript.feed)
        output = transcript.text()
        if confinement and not status and _HALF_DONE.search(output):
            status = 1
        return Result(output=output, exit_code=status, sandboxed=confinement is not None)

    sandbox.watch(bash, lambda call: Runs(call.arguments.get("unsandboxed", False)))
    tools.register(bash)


def _match(call: Call, patterns: Sequence[str]) -> Match:
    from snaffle.plugins.workspace.bash.rules import match

    return match(call.arguments["command"], patterns)


def _render(_: dict[str, Any], ran: Result) -> str:
    if not ran["exit_code"]:
        return ran["output"] or "[No output.]"
    blocked = ran["sandboxed"] and _BLOCKED.search(ran["output"])
    hint = " If the sandbox is the cause, ask to leave it with unsandboxed=true." if blocked else ""
    return f"{ran['output'].rstrip()}\n[Exit status {ran['exit_code']}.{hint}]".lstrip("\n")
