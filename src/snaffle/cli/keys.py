"""Starts only the rows that know about keys, for the commands that must work while other plugins do not."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from attrs import evolve

from snaffle.harness import find_home
from snaffle.kernel import Kernel, open_kernel
from snaffle.kernel.tree import Row, Tree
from snaffle.services.credentials import ErrorMasker
from snaffle.services.host import Folders, Host
from snaffle.support.tracebacks import mask_error


@asynccontextmanager
async def open_rows(rows: Iterable[Row], *ids: str) -> AsyncIterator[Kernel]:
    """Start the rows that have these ids, on a kernel of their own."""
    async with open_kernel() as kernel:
        mask = ErrorMasker(kernel)
        tree = Tree(kernel, [evolve(row, group=None) for row in rows if row.id in ids])
        kernel.provide(Host, Folders(find_home(), Path.cwd()))
        kernel.provide(Tree, tree)
        try:
            await tree.apply()
        except Exception as error:
            raise mask_error(error, mask) from None
        yield kernel
