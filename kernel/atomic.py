"""Saves a file whole or not at all. It is in the kernel because the config tree saves files too."""

import os
from collections.abc import Callable
from pathlib import Path


def write_atomically(
    path: Path | str,
    data: bytes,
    *,
    mode: int = 0o600,
    dir_fd: int | None = None,
    before_replace: Callable[[int], object] | None = None,
) -> None:
    """Put `data` at `path`, so that a reader or a crash finds all of the old content or all of the new.

        write_atomically(home / "state.json", b"{}")

    The data goes to a draft beside `path`, which is flushed to disk and then renamed. This blocks. A link at
    `path` is replaced, so resolve the path first to write through one.

    `mode`, less the umask, is the new file's. With `dir_fd`, `path` is relative to that open folder.
    `before_replace` gets the draft's descriptor just before the rename. It can give the draft an owner or an
    exact mode, or raise to leave `path` as it is.
    """
    draft = Path(path).parent / f".snaffle-{os.urandom(6).hex()}.tmp"
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=dir_fd)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
            if before_replace:
                before_replace(descriptor)
        os.replace(draft, path, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)
    except BaseException:
        os.unlink(draft, dir_fd=dir_fd)
        raise
