"""Folders that users name."""

import os
from pathlib import Path

from snaffle.kernel import ConfigError


def workspace_folder(path: str | os.PathLike[str]) -> Path:
    """Return a workspace's full path, or raise `ConfigError` if it is not a folder."""
    folder = Path(os.path.expanduser(path)).resolve()
    if not folder.is_dir():
        raise ConfigError(f"The workspace {folder} is not a folder.")
    return folder
