"""The `bash` tool, with which the model runs commands in the workspace."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec.structs import replace

from snaffle.plugins.workspace.bash import folder
from snaffle.plugins.workspace.bash.terminals import PATIENCE, Terminals
from snaffle.plugins.workspace.bash.transcript import Transcript
from snaffle.services.cards import TerminalCard
from snaffle.services.credentials import Credentials
from snaffle.services.jobs import Jobs
from snaffle.services.placeholders import copied_placeholder
from snaffle.services.sandbox import Runs, Sandbox
from snaffle.services.shell import Command, Confinement, Shell
from snaffle.services.tools import Call, Match, ToolError, Tools, current_call, tool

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
    folder: NotRequired[str]
    """Where the next command starts, unless that is the workspace and the shell was there before."""


def apply(tools: Tools, shell: Shell, sandbox: Sandbox, credentials: Credentials, jobs: Jobs | None) -> None:
    """Register the `bash` tool."""
    terminals = Terminals(jobs)

    def present(arguments: dict[str, Any]) -> TerminalCard:
        call, id = current_call(), arguments.get("job_id")
        if not id:
            return TerminalCard(arguments["command"], folder=_start(call))
        job = terminals.jobs(call).get(id)
        return TerminalCard(
            arguments["command"], job=f"{id} ({job.call.arguments['command']})" if job else id
        )

    def claim(call: Call) -> Runs:
        """Input is judged as a command that runs where its job does."""
        job = terminals.jobs(call).get(call.arguments.get("job_id") or "")
        started = job.call if job else call
        return Runs(started.arguments.get("unsandboxed", False), sandbox.workspace(call) / _start(started))

    @tool(
        timeout=lambda arguments: None if arguments.get("job_id") else arguments.get("timeout"),
        background=True,
        render=_render,
        matchers={"command": _match},
        present_call=present,
        present_result=lambda arguments, ran: replace(
            present(arguments), output=ran["output"], exit_code=ran["exit_code"]
        ),
    )
    async def bash(
        call: Call,
        command: str,
        timeout: Annotated[float | None, "In seconds. By default 120."] = None,
        unsandboxed: Annotated[
            bool, "Only after the sandbox has blocked this command. The user must approve."
        ] = False,
        terminal: Annotated[bool, "Only for a REPL or a debugger in the background, to type into."] = False,
        job_id: Annotated[str | None, "Type the command, or ^C or ^D, into this job's terminal."] = None,
    ) -> Result:
        """Run a command in a new shell that keeps only the folder. What it leaves running is killed."""
        if mark := copied_placeholder(command, call.agent):
            raise ToolError(
                f"{mark} stands for text that you were not shown, which the command could overwrite."
                " If you mean these very characters, quote them in two pieces."
            )
        if terminal and not (call.background or job_id):
            raise ToolError("A terminal is for a job. Add run_in_background=true, or leave terminal out.")
        async with sandbox.confined(call, claim(call)) as confinement:
            if not job_id:
                return await run(call, command, confinement, terminal)
        shown = await terminals.type(call, job_id, command, _rights(confinement), timeout or PATIENCE)
        return Result(output=shown, exit_code=0, sandboxed=confinement is not None)

    async def run(call: Call, command: str, confinement: Confinement | None, terminal: bool) -> Result:
        workspace, start = sandbox.workspace(call), _start(call)
        agent = None if call.background else call.agent
        argv = folder.script(command, workspace / start if start else None, report=agent is not None)
        transcript, report = Transcript(call.progress, credentials.mask_stream()), folder.Report()
        with terminals.opened(call, _rights(confinement)) if terminal else contextlib.nullcontext() as stdin:
            wanted = Command(argv, workspace, confinement=confinement, stdin=stdin, terminal=terminal)
            status = await shell.run(wanted, transcript.feed, report.feed)
        if report.refused:
            if call.agent:
                folder.keep(call.agent, "")
            raise ToolError(
                f"The shell's folder {start} is gone, so nothing ran. It is back in the workspace."
            )
        transcript.feed(report.rest)
        output = transcript.text()
        if confinement and not status and _HALF_DONE.search(output):
            status = 1
        result = Result(output=output, exit_code=status, sandboxed=confinement is not None)
        if agent:
            if (end := report.moved_to) is not None:
                # A folder in the session's /tmp is kept by the path that also works outside the sandbox.
                place = sandbox.locate(call, end) if confinement and end else workspace / end
                folder.keep(agent, credentials.mask(_shortened(place, workspace)))
            if (now := folder.kept(agent)) or start or end == "":
                result["folder"] = now
        return result

    sandbox.watch(bash, claim)
    tools.register(bash)


def _start(call: Call) -> str:
    """The card settles a call's folder, so that what the user is shown is what is judged and used."""
    return call.card.folder if isinstance(call.card, TerminalCard) else folder.kept(call.agent)


def _shortened(path: Path, workspace: Path) -> str:
    return "/".join(path.relative_to(workspace).parts) if path.is_relative_to(workspace) else str(path)


def _rights(confinement: Confinement | None) -> int:
    return int(confinement.writable) if confinement else 2


def _match(call: Call, patterns: Sequence[str]) -> Match:
    """A rule means a command in the workspace. Anywhere else, the rules must allow the way there too."""
    from snaffle.plugins.workspace.bash.rules import match

    line, start = call.arguments["command"], _start(call)
    found = match(line, patterns)
    if call.arguments.get("job_id") and "*" not in patterns:
        # Any program may read the line, and the next input may continue it.
        return "some" if found == "all" else "unsure" if found == "none" and line.endswith("\\") else found
    if found == "all" and start and match(f"cd {shlex.quote(start)}", patterns) != "all":
        return "some"
    return found


def _render(_: dict[str, Any], ran: Result) -> str:
    if "folder" not in ran:
        return _outcome(ran)
    return f"{_outcome(ran).rstrip()}\n[The shell is in {ran['folder'] or 'the workspace'}.]"


def _outcome(ran: Result) -> str:
    if not ran["exit_code"]:
        return ran["output"] or "[No output.]"
    blocked = ran["sandboxed"] and _BLOCKED.search(ran["output"])
    hint = " If the sandbox is the cause, ask to leave it with unsandboxed=true." if blocked else ""
    return f"{ran['output'].rstrip()}\n[Exit status {ran['exit_code']}.{hint}]".lstrip("\n")
