"""Matches a path against the patterns of permission rules."""

import glob
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from snaffle.services.fs import Fs
from snaffle.services.tools import Match


def match(fs: Fs, workspace: Path, path: str, real: Path, patterns: Sequence[str]) -> Match:
    """Match `path`, which resolves to `real`.

    Only the resolved path can be allowed. Any way of naming it is enough to deny it or to ask.
    """
    home = fs.resolve("~", workspace)
    spelled = os.path.normpath(_anchored(path, str(workspace), str(home)))
    globs = [_anchored(each, glob.escape(str(workspace)), glob.escape(str(home))) for each in patterns]
    globs = [*map(os.path.normpath, globs), *(each for each in patterns if each == "*")]
    if any(_fits(str(real), each) for each in globs):
        return "all"
    globs += [*patterns, *(str(fs.resolve(each, workspace)) for each in patterns)]
    names = (str(real), spelled, real.name)
    return "some" if any(_fits(name.casefold(), g.casefold()) for name in names for g in globs) else "none"


def _anchored(path: str, workspace: str, home: str) -> str:
    return home + path[1:] if path.partition("/")[0] == "~" else os.path.join(workspace, path)


def _fits(path: str, pattern: str) -> bool:
    """`*` crosses folders, `**/` also stands for none, and a folder covers all that is in it."""
    pattern = pattern.removesuffix("/*").removesuffix("/**")
    forms = {pattern, pattern.replace("**/", "")}
    return any(fnmatchcase(path, form) or fnmatchcase(path, f"{form}/*") for form in forms)
