"""Copies many files into a store at once. One by one, git would make a file for each, which is slow."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import trio

from snaffle.support.snapshot_store import SnapshotStore
from snaffle.support.threads import in_thread

MANY = 500
"""Files. Fewer are not worth a pack."""
_BATCH = 8 * 2**20
"""Bytes that one process is given."""
_PROCESSES = 4


async def pack(store: SnapshotStore, workspace: Path, sizes: Mapping[str, int]) -> None:
    """Store the contents of these files, if they are many. Adding them to the index then copies nothing."""
    batches = _batches(sizes)

    async def work() -> None:
        for batch in batches:
            blobs = await in_thread(_blobs, workspace, batch)
            await store.git("fast-import", "--quiet", "--depth=0", given=blobs)

    if len(sizes) >= MANY:
        try:
            async with trio.open_nursery() as nursery:
                for _ in range(_PROCESSES):
                    nursery.start_soon(work)
        except ExceptionGroup as group:  # A full disk fails them all.
            raise group.exceptions[0] from None


def _batches(sizes: Mapping[str, int]) -> Iterator[list[tuple[str, int]]]:
    batch, total = [], 0
    for path, size in sizes.items():
        batch.append((path, size))
        if (total := total + size) >= _BATCH:
            yield batch
            batch, total = [], 0
    yield batch


def _blobs(workspace: Path, batch: Sequence[tuple[str, int]]) -> bytes:
    """Return the input of `git fast-import`. What is missed here is copied when it is added to the index."""
    parts = []
    for path, size in batch:
        with contextlib.suppress(OSError):
            file = os.open(f"{workspace}/{path}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                content = os.read(file, size)
            finally:
                os.close(file)
            parts += [b"blob\ndata %d\n" % len(content), content]
    return b"".join(parts)
