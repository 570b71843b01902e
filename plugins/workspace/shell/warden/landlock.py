"""Landlock's rules, which hold for a command's whole life whatever happens to the files outside.

They list what may be read, so a hidden file stays unreadable when it is replaced, or made later.
"""

# ruff: noqa: TID251

import os
import stat
import struct

from .linux import parents, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_READ_FILE, _REFER, _RESOLVE_UNIX = 1 << 2, 1 << 13, 1 << 16


def guards_sockets() -> bool:
    """Say whether this kernel can tell a command's own Unix sockets from the host's, as Linux 7.1 can."""
    return _version() >= 9


def readable_folders(open_folders: list[str]) -> tuple[str, ...]:
    """Return the prefixes of the paths that `restrict` cannot hide."""
    return tuple(os.path.join(each, "") for each in open_folders) if _usable() else ("/",)


def restrict(hidden: list[str], open_folders: list[str], guard_sockets: bool) -> None:
    """Let this thread and its children read only what is in `open_folders`, or is not `hidden`."""
    if not _usable():
        return
    handled = _READ_FILE | _REFER | (_RESOLVE_UNIX if guard_sockets else 0)
    rules = syscall(_CREATE_RULESET, struct.pack("Q", handled), 8, 0)
    _allow(rules, "/", _REFER)
    leading = {"/", *(folder for path in hidden for folder in parents(path))}
    for folder in leading:
        if not any(each in hidden for each in (*parents(folder), folder)):
            for path in _entries(folder) - leading.union(hidden):
                _allow(rules, path, _READ_FILE)
    for folder in open_folders:
        _allow(rules, folder, _READ_FILE)
    syscall(_RESTRICT_SELF, rules, 0)
    os.close(rules)


def _usable() -> bool:
    """The first version forbids every move of a file to another folder."""
    return _version() >= 2


def _version() -> int:
    try:
        return syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return 0


def _entries(folder: str) -> set[str]:
    try:
        return {entry.path for entry in os.scandir(folder)}
    except OSError:
        return set()


def _allow(rules: int, path: str, access: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    if not stat.S_ISLNK(os.fstat(descriptor).st_mode):
        syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", access, descriptor), 0)
    os.close(descriptor)
