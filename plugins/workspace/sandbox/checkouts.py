"""Foresees which guarded files a line's git commands would have to change.

Git goes on after a file that it cannot write, which would leave a checkout half done.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterator
from itertools import pairwise
from pathlib import Path

import attrs

from snaffle.services.shell import Command, Confinement, NotInstalled, Shell

_MAX_CHANGES = 20
_TAKES_VALUE = {"-b", "-B", "-c", "-C", "-m", "--orphan"}


@attrs.frozen
class Change:
    """What one git command would do to the files."""

    folder: Path
    revisions: str
    """For `git diff`. If there are several, with spaces between, the first that exists counts."""
    only: list[Path]
    """The paths that the command is limited to, if it is."""


def changes(line: str, folder: Path) -> list[Change]:
    """Return what the git commands in a line would change, if it starts in `folder`."""
    found = []
    for words in _commands(line):
        if words[0] == "cd" and words[1:]:
            folder = _within(folder, words[-1])
        elif words[0] == "git":
            place, words = folder, words[1:]
            while len(words) > 2 and words[0] in ("-C", "-c"):
                place, words = _within(place, words[1]) if words[0] == "-C" else place, words[2:]
            split = words.index("--") if "--" in words else len(words)
            only = [_within(place, path) for path in words[split + 1 :]]
            found += [Change(place, each, only) for each in _revisions(words[:split], limited=bool(only))]
    return found[:_MAX_CHANGES]


async def in_the_way(
    shell: Shell, workspace: Path, change: Change, tops: Collection[Path], guarded: Collection[Path]
) -> Path | None:
    """Return a `guarded` file that a change would touch. `tops` are the folders of the repositories."""
    top = next((each for each in (change.folder, *change.folder.parents) if each in tops), None)
    paths = [str(path) for path in guarded if top in path.parents and ".git" not in path.parts]
    if not (top and paths):
        return None
    said = bytearray()
    with contextlib.suppress(NotInstalled):
        for each in change.revisions.split():
            argv = ["git", "--literal-pathspecs", "diff", "--name-only", "-z", "--end-of-options", each, "--"]
            diff = Command([*argv, *paths], workspace, top, Confinement(), forks=False)
            if not await shell.run(diff, said.extend, len):
                break
    files = (top / name for name in os.fsdecode(bytes(said)).split("\0")[:-1])
    return next((file for file in files if any(map(file.is_relative_to, change.only or [top]))), None)


def _revisions(words: list[str], *, limited: bool) -> list[str]:
    names = [
        "@{-1}" if word == "-" else word
        for before, word in pairwise(words)
        if (word == "-" or not word.startswith("-")) and before not in _TAKES_VALUE
    ]
    match words[:1], names:
        case ["checkout"], _ if limited:
            return names or ["HEAD"]
        case ["checkout" | "restore"], ["."]:
            return ["HEAD"] * ("--staged" not in words)
        case ["checkout" | "switch"], [name]:
            return [f"HEAD..{name} HEAD..origin/{name}"]
        case ["merge" | "pull"], _:
            return [f"HEAD...{name}" for name in names or ["@{u}"] * (len(words) == 1)]
        case ["rebase"], _:
            return [f"HEAD..{name}" for name in names or ["@{u}"] * (len(words) == 1)]
        case ["cherry-pick" | "revert"], _:
            return [name if ".." in name else f"{name}^..{name}" for name in names]
        case ["reset"], _ if "--hard" in words:
            return names or ["HEAD"]
        case ["stash"], [] | ["push"]:
            return ["HEAD"]
        case ["stash"], ["pop" | "apply", *stashes]:
            return [f"{name}^..{name}" for name in stashes or ["stash"]]
    return []


def _commands(line: str) -> Iterator[list[str]]:
    if "git" in line:
        for part in re.split(r"[;&|()\n]+", re.sub(r"\d?>[>&]? ?[^\s;&|()]+", "", line)):
            with contextlib.suppress(ValueError):
                yield from filter(None, [shlex.split(part)])


def _within(folder: Path, path: str) -> Path:
    return Path(os.path.normpath(folder / path))
