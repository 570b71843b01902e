"""Runs ripgrep through `shell`, and keeps those of its lines that are about files the model may see."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import trio

from snaffle.services.fs import Fs
from snaffle.services.sandbox import Reads, Sandbox, covering
from snaffle.services.shell import Command, NotInstalled, Shell
from snaffle.services.tools import Call, ToolError

_ALWAYS = ("rg", "--no-config", "--null", "--hidden", "--glob=!.git", "--no-messages")
_MISSING = (
    "Searching needs ripgrep (rg). Ask the user to install it: `sudo apt install ripgrep`,"
    " `sudo dnf install ripgrep` or `brew install ripgrep`."
)
_BINARY = re.compile(r"\./(.*): (?:binary file matches|WARNING: stopped searching binary file) .*")
_NOTHING = re.compile("(?!)")
_SIMPLE_NAME = re.compile(r"[\w.*?-]*(\{[\w.-]+(,[\w.-]+)+\})?[\w.*?-]*")


@attrs.frozen
class Found:
    """What a search has found."""

    records: list[tuple[str, bytes]]
    """A path as the model should write it, and the rest of what ripgrep said."""
    complete: bool
    notices: list[str]


@attrs.frozen
class Ripgrep:
    """Searches for a call, under the sandbox."""

    _fs: Fs
    _shell: Shell
    _sandbox: Sandbox

    async def search(
        self, call: Call, root: Path, glob: str | None, options: Sequence[str], limit: int
    ) -> Found:
        """Stop ripgrep once it has given `limit` records."""
        workspace, kind = self._sandbox.workspace(call), await self._kind(root)
        folder, target = (root, "./") if kind == "folder" else (root.parent, f"./{root.name}")
        prefix = os.path.join(
            folder.relative_to(workspace) if folder.is_relative_to(workspace) else folder, ""
        )
        prefix, wanted = prefix.removeprefix("./"), self._filter(call, folder, workspace, glob)
        ending = b"\0" if {"--files", "--files-with-matches"}.intersection(options) else b"\n"
        records: list[tuple[str, bytes]] = []
        binaries: list[str] = []
        pending, errors, status = b"", bytearray(), None

        def take(chunk: bytes) -> None:
            nonlocal pending
            *lines, pending = (pending + chunk).split(ending)
            for line in lines if len(records) < limit else ():
                name, separator, rest = line.partition(b"\0")
                if ending == b"\n" and not separator:
                    binary = _BINARY.fullmatch(line.decode(errors="backslashreplace"))
                    if binary and wanted(binary[1]):
                        binaries.append(prefix + binary[1])
                elif name.startswith(b"./") and wanted(path := name[2:].decode(errors="backslashreplace")):
                    records.append((prefix + path, rest))
            if len(records) >= limit:
                enough.cancel()

        argv = [*_ALWAYS, *await self._ignoring(folder), *_narrowing(glob), *options, "--", target]
        with trio.CancelScope() as enough:
            try:
                async with self._sandbox.confined(call, Reads(root)) as confinement:
                    command = Command(argv, workspace, folder, confinement, forks=False)
                    status = await self._shell.run(
                        command, take, lambda chunk: errors.extend(chunk[: 4000 - len(errors)])
                    )
            except NotInstalled as error:
                raise ToolError(f"{error} {_MISSING}") from None
        # The status is also 2 after a file that could not be read, of which nothing is said.
        if status and not records and (errors or status > 2):
            raise ToolError(
                f"The search failed: {errors.decode(errors='replace').strip() or f'status {status}'}"
            )
        notices = ["Some files could not be read."] * (status == 2)
        if binaries:
            names = ", ".join(sorted(binaries)[:10]) + f" and {len(binaries) - 10} more" * (
                len(binaries) > 10
            )
            notices.append(f"A binary file matches, as it has a NUL: {names}. For its lines, run grep -a.")
        return Found(records, status is not None, notices)

    async def _kind(self, root: Path) -> str:
        try:
            kind = await self._fs.kind(root)
        except OSError as error:
            raise ToolError(f"Cannot search {root}: {error.strerror}.") from None
        if kind not in ("file", "folder"):
            raise ToolError(f"{root} {'is not a regular file or a folder' if kind else 'does not exist'}.")
        return kind

    async def _ignoring(self, folder: Path) -> list[str]:
        """Honour .gitignore outside a repository too. In one, the option would add those above its top."""
        for each in (folder, *folder.parents):
            if await self._fs.kind(each / ".git"):
                return []
        return ["--no-require-git"]

    def _filter(self, call: Call, folder: Path, workspace: Path, glob: str | None) -> Callable[[str], bool]:
        """ripgrep's own --glob would bring back the files that .gitignore leaves out."""
        hidden = self._sandbox.hidden(workspace, call.agent)
        below = tuple(
            str(place.relative_to(folder)).casefold() for place in hidden if folder in place.parents
        )
        fits, excluded = _compile(glob) if glob else (bool, _NOTHING.match)

        def wanted(path: str) -> bool:
            if below and path.casefold().startswith(below) and covering(folder / path, hidden, workspace):
                return False
            return bool(fits(path) and not excluded(path))

        return wanted


def _compile(pattern: str) -> list[Callable[[str], object]]:
    """Return a test of what the glob takes, and one of what it then leaves out.

    Brackets and braces also match themselves, as in the folder names `[id]` and `{{name}}`.
    """
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.NEGATE | glob.NEGATEALL
    flags |= 0 if pattern.startswith("./") else glob.MATCHBASE
    try:
        pattern = pattern.removeprefix("./")
        readings = {
            pattern,
            *(re.sub(rf"(?<!\\)[{signs}]", r"\\\g<0>", pattern) for signs in (r"\[\]", r"\[\]{}")),
        }
        groups = glob.translate(sorted(readings), flags=flags)
        return [re.compile("|".join(group) or _NOTHING).match for group in groups]
    except Exception as error:
        raise ToolError(f"Cannot use the glob {pattern}: {error}") from None


def _narrowing(glob: str | None) -> list[str]:
    """Let ripgrep skip the files whose names cannot match. A file type yields to .gitignore."""
    name = (glob or "").rpartition("/")[2]
    if not glob or glob.startswith("!") or "**" in name or not name or not _SIMPLE_NAME.fullmatch(name):
        return []
    return [f"--type-add=wanted:{name}", "--type=wanted"] if name.isascii() and "?" not in name else []
