"""The `glob` and `grep` tools."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from snaffle.plugins.workspace.search.ripgrep import Found, Ripgrep
from snaffle.services.cards import SearchCard
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.sandbox import Reads, Sandbox
from snaffle.services.shell import Shell
from snaffle.services.tools import Call, Tool, Tools, current_call, tool

MAX_SHOWN = 200
MAX_FILES = 100_000
MAX_LINES = 5000
"""The search stops at these."""
MAX_WIDTH = 300
"""Characters of a line that are shown."""
_MAX_READ = 8192
"""Bytes of a line that are read, so that a secret which lies across the cut is whole when it is masked."""

_MODES = {
    "content": [
        "--line-number",
        "--no-context-separator",
        f"--max-columns={_MAX_READ}",
        "--max-columns-preview",
    ],
    "files_with_matches": ["--files-with-matches"],
    "count": ["--count"],
}
_ANCHOR = re.compile(r"(?:/|~/|\.\./)(?:[^*?\[{/]*/)*")


class Matches(TypedDict):
    """The value of a search."""

    matches: list[str]
    total: int | None
    """None if the search was stopped early."""
    notices: list[str]


def apply(tools: Tools, fs: Fs, shell: Shell, sandbox: Sandbox, credentials: Credentials | None) -> None:
    mask = credentials.mask if credentials else str
    ripgrep = Ripgrep(fs, shell, sandbox)

    def root(call: Call) -> Path:
        return sandbox.locate(call, _scope(call)[0])

    def present(arguments: dict[str, Any], found: Matches | None = None) -> SearchCard:
        query = f"{arguments['pattern']} in {root(current_call())}"
        return SearchCard(query, tuple(found["matches"]), found["total"]) if found else SearchCard(query)

    def searching(fn: Any) -> Tool:
        made = tool(
            parallel=True,
            read_only=True,
            idempotent=True,
            render=_render,
            present_call=present,
            present_result=present,
            matchers={"path": lambda call, patterns: sandbox.match(call, _scope(call)[0], patterns)},
        )(fn)
        sandbox.watch(made, lambda call: Reads(root(call)))
        tools.register(made)
        return made

    @searching
    async def glob(call: Call, pattern: str, path: str | None = None) -> Matches:
        """Find files by name, as in src/**/*.py. Skips what .gitignore lists."""
        found = await ripgrep.search(call, root(call), _scope(call)[1], ["--files"], MAX_FILES)
        return _matches(found, mask)

    @searching
    async def grep(
        call: Call,
        pattern: str,
        path: str | None = None,
        glob: Annotated[str | None, "Only files like this, such as *.py."] = None,
        output_mode: Literal["content", "files_with_matches", "count"] = "content",
        ignore_case: bool = False,
        context: Annotated[int, msgspec.Meta(ge=0, le=50), "Lines around each match."] = 0,
    ) -> Matches:
        """Search the project's files for a name or a regular expression. Skips what .gitignore lists."""
        options = [*_MODES[output_mode], "--with-filename", "--binary", "--crlf", "--regexp", pattern]
        options += ["--ignore-case"] * ignore_case + [f"--context={context}"] * (output_mode == "content")
        limit = MAX_LINES if output_mode == "content" else MAX_FILES
        found = await ripgrep.search(call, root(call), _scope(call)[1], options, limit)
        return _matches(found, mask)


def _scope(call: Call) -> tuple[str, str | None]:
    """Return where a call searches, and for which names. A glob such as /etc/*.conf names the place too."""
    arguments = call.arguments
    path, glob = arguments.get("path") or ".", arguments.get("pattern" if call.name == "glob" else "glob")
    if glob and (anchor := _ANCHOR.match(glob)):
        path = f"{path}/{anchor[0]}" if anchor[0].startswith("..") else anchor[0]
        glob = f"./{glob[anchor.end() :] or '**'}"
    if glob and glob.endswith("/"):
        glob += "**"
    elif glob and "," in glob and not re.search(r"[{\[!]", glob):  # A list, or a name with a comma.
        glob = "{" + ",".join([*map(str.strip, glob.split(",")), glob.replace(",", r"\,")]) + "}"
    return path, glob


def _line(name: str, rest: bytes, mask: Callable[[str], str]) -> str:
    text = mask(rest.removesuffix(b"\r").decode(errors="backslashreplace"))
    if len(text) > MAX_WIDTH:
        text = f"{text[:MAX_WIDTH]}[… more characters]"
    return f"{name}:{text}" if text else name


def _matches(found: Found, mask: Callable[[str], str]) -> Matches:
    lines = sorted(found.records, key=lambda record: record[0])  # A file's lines are in order.
    notices = list(found.notices)
    if len(lines) > MAX_SHOWN:
        count = f"{len(lines):,}" if found.complete else f"over {len(lines) - 1:,}"
        notices.append(f"These are {MAX_SHOWN} of {count}. Narrow the search to see others.")
    shown = [_line(name, rest, mask) for name, rest in lines[:MAX_SHOWN]]
    return Matches(matches=shown, total=len(lines) if found.complete else None, notices=notices)


def _render(_: dict[str, Any], found: Matches) -> str:
    return "\n".join([*found["matches"], *(f"[{notice}]" for notice in found["notices"])]) or "No matches."
