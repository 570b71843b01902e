"""The `read`, `write` and `edit` tools."""

import contextlib
from typing import Annotated, Any

import msgspec

from snaffle.plugins.workspace.files import reading
from snaffle.plugins.workspace.files.access import Changed, Files
from snaffle.plugins.workspace.files.revisions import Edit, LineEndings, Write
from snaffle.services.cards import DiffCard, ReadCard
from snaffle.services.content import Image
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs
from snaffle.services.sandbox import Reads, Sandbox, Writes
from snaffle.services.tools import Call, Matcher, ToolError, Tools, current_call, tool

Arguments = dict[str, Any]


def apply(tools: Tools, fs: Fs, sandbox: Sandbox, credentials: Credentials | None) -> None:
    files = Files(fs, sandbox, credentials.mask if credentials else str)
    matchers: dict[str, Matcher] = {
        "file_path": lambda call, patterns: sandbox.match(call, call.arguments["file_path"], patterns)
    }

    def present_page(_: Arguments, page: Any = None) -> ReadCard | None:
        with contextlib.suppress(ToolError):
            path = str(files.path(current_call()))
            return (
                ReadCard(path, "\n".join(page["lines"]), page["first_line"])
                if type(page) is dict
                else ReadCard(path)
            )
        return None

    def present_change(_: Arguments, change: Changed) -> DiffCard:
        return DiffCard(change["path"], change["diff"])

    @tool(
        parallel=True,
        read_only=True,
        idempotent=True,
        matchers=matchers,
        render=lambda _, found: found if isinstance(found, Image) else reading.render(found),
        present_call=present_page,
        present_result=present_page,
    )
    async def read(
        call: Call,
        file_path: str,
        offset: Annotated[int, msgspec.Meta(ge=0), "The first line."] = 1,
        limit: Annotated[
            Annotated[int, msgspec.Meta(ge=1)] | None, "How many lines. Leave it out to read all."
        ] = None,
        encoding: Annotated[str | None, "If not UTF-8."] = None,
    ) -> reading.Page | Image:
        """Read a file that the user names or you need: text as numbered lines, an image, or a folder."""
        return await files.read(call, offset, limit, encoding)

    @tool(
        matchers=matchers,
        render=lambda _, change: change["summary"],
        present_call=lambda given: files.preview(Write(given["content"], given.get("line_endings"))),
        present_result=present_change,
    )
    async def write(
        call: Call,
        file_path: str,
        content: str,
        line_endings: Annotated[LineEndings | None, "Only to change them."] = None,
    ) -> Changed:
        """Create a file, or replace all of one that you have read."""
        if file_path.endswith("/"):
            raise ToolError(f"{file_path} names a folder. Write a file in it, and the folder is made too.")
        return await files.change(call, Write(content, line_endings))

    @tool(
        matchers=matchers,
        render=lambda _, change: change["summary"],
        present_call=lambda given: files.preview(
            Edit(given["old_string"], given["new_string"], given.get("replace_all", False))
        ),
        present_result=present_change,
    )
    async def edit(
        call: Call, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> Changed:
        """Replace exact text in a file that you have read. It must occur once, unless replace_all is set."""
        return await files.change(call, Edit(old_string, new_string, replace_all))

    sandbox.watch(read, lambda call: Reads(files.path(call)))
    for writer in (write, edit):
        sandbox.watch(writer, lambda call: Writes(files.path(call)))
    for each in (read, write, edit):
        tools.register(each)
