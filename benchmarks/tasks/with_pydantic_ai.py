"""pydantic-ai with tools of the same names and arguments, and the prompt that Snaffle had before tuning."""

import asyncio
import os
import shlex
from argparse import Namespace
from pathlib import Path

from pydantic_ai import Agent, ModelRetry, RunContext, UsageLimits, capture_run_messages
from pydantic_ai.exceptions import UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.tasks.tasks import shell

INSTRUCTIONS = """\
You are a helpful assistant. Use the tools when they help.

You work in the folder {folder}
Find things with grep and glob. Read a file before you change it, change no more than the task needs, \
and check your work by running it."""


def read(ctx: RunContext[Path], file_path: str) -> str:
    """Read a text file, or list a folder."""
    path = shlex.quote(file_path)
    return _checked(f"if [ -d {path} ]; then ls -p -- {path}; else cat -- {path}; fi", ctx.deps)


def write(ctx: RunContext[Path], file_path: str, content: str) -> str:
    """Create a file, or replace all of one that you have read."""
    folder, path = shlex.quote(str(Path(file_path).parent)), shlex.quote(file_path)
    _checked(f"mkdir -p -- {folder} && cat > {path}", ctx.deps, content)
    return f"Wrote {file_path}."


def edit(
    ctx: RunContext[Path], file_path: str, old_string: str, new_string: str, replace_all: bool = False
) -> str:
    """Replace exact text in a file that you have read. It must occur once, unless replace_all is set."""
    text = _checked(f"cat -- {shlex.quote(file_path)}", ctx.deps)
    if not old_string or old_string not in text:
        raise ModelRetry(f"old_string is not in {file_path}. Copy it exactly from the file.")
    if text.count(old_string) > 1 and not replace_all:
        raise ModelRetry("old_string matches several places. Add the lines around it, or set replace_all.")
    write(ctx, file_path, text.replace(old_string, new_string))
    return f"Edited {file_path}."


def glob(ctx: RunContext[Path], pattern: str, path: str = ".") -> str:
    """Find files by name, as in src/**/*.py."""
    return shell(shlex.join(["rg", "--files", "--glob", pattern, "--", path]), ctx.deps).stdout or "No files."


def grep(ctx: RunContext[Path], pattern: str, path: str = ".") -> str:
    """Search in files for a regular expression, with ripgrep."""
    return shell(shlex.join(["rg", "-nH", "--", pattern, path]), ctx.deps).stdout or "No matches."


def bash(ctx: RunContext[Path], command: str) -> str:
    """Run a command in a new shell in the workspace."""
    ran = shell(command, ctx.deps)
    return ran.stdout + (f"[Exit status {ran.returncode}.]" if ran.returncode else "") or "[No output.]"


def _checked(command: str, folder: Path, stdin: str = "") -> str:
    if (ran := shell(command, folder, stdin)).returncode:
        raise ModelRetry(ran.stdout)
    return ran.stdout


def attempt(prompt: str, folder: Path, options: Namespace, transcript: list[str]) -> str:
    """Run one turn, note what happens in `transcript`, and return the answer."""
    name, _, model = options.model.partition("/")
    provider = OpenAIProvider(options.base_url, os.environ.get(f"{name.upper()}_API_KEY", "none"))
    agent = Agent(
        OpenAIChatModel(model, provider=provider),
        instructions=INSTRUCTIONS.format(folder=folder),
        deps_type=Path,
        tools=[read, write, edit, glob, grep, bash],
        retries=options.max_steps,  # By default, a tool's second error would end the run.
        model_settings={"extra_body": options.body},
    )
    limits = UsageLimits(request_limit=options.max_steps)
    with capture_run_messages() as messages:
        try:
            # As in Snaffle, an edit and the command that checks it run in the order of their calls.
            with agent.parallel_tool_call_execution_mode("sequential"):
                return asyncio.run(agent.run(prompt, deps=folder, usage_limits=limits)).output
        except (UsageLimitExceeded, UnexpectedModelBehavior):
            return ""
        finally:
            for part in (part for message in messages for part in message.parts):
                said = f"{part.tool_name} {part.args}" if part.part_kind == "tool-call" else part.content
                transcript.append(f"{part.part_kind}: {said}")
