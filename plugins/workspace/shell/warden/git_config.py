"""Decides which changes to a repository's config a confined command may make."""

import os
import re
import subprocess

_HARMLESS = re.compile(
    r"branch\..+\.(merge|rebase|description)|user\.(name|email)|pull\.(rebase|ff)|init\.defaultbranch"
    r"|push\.autosetupremote|core\.(autocrlf|eol|filemode|ignorecase|quotepath)|(advice|color)\.[\w.]+"
)
_UPSTREAM = re.compile(r"branch\..+\.(push)?remote")


def forbidden_change(git: str, old: bytes, new: bytes) -> str | None:
    """Name a changed setting that could make git run a program, or send the user's work somewhere else."""
    before, after = _settings(git, old), _settings(git, new)
    if before is None or after is None:
        return "settings that git cannot read"
    remotes = {".", *(key[len("remote.") : -len(".url")] for key, _ in before if _is_url(key))}

    def matters(setting: tuple[str, str]) -> bool:
        key, value = setting
        return not (_HARMLESS.fullmatch(key) or (_UPSTREAM.fullmatch(key) and value in remotes))

    before, after = list(filter(matters, before)), list(filter(matters, after))
    if before == after:
        return None
    return min((key for key, _ in {*before} ^ {*after}), default="the order of the settings")


def _is_url(key: str) -> bool:
    return key.startswith("remote.") and key.endswith(".url")


def _settings(git: str, text: bytes) -> list[tuple[str, str]] | None:
    argv = [git, "config", "--no-includes", "--file", "-", "--list", "-z"]
    # The warden's other thread may collect the exit status, so a failure is known by its message.
    listed = subprocess.run(argv, input=text, capture_output=True, cwd="/", env={}, check=False)
    entries = os.fsdecode(listed.stdout).split("\0")[:-1]
    return None if listed.stderr else [entry.partition("\n")[::2] for entry in entries]
