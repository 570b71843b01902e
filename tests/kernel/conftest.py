from pathlib import Path

import pytest
import trio
import trio.testing

from snaffle.kernel import open_kernel


@pytest.fixture
async def kernel():
    """An empty kernel. A test in this folder that takes it runs on a virtual clock."""
    async with open_kernel() as kernel:
        yield kernel


def pytest_itemcollected(item):
    if item.path.parent == Path(__file__).parent and "kernel" in item.fixturenames:
        item.add_marker(pytest.mark.trio(run=_on_virtual_time))


def _on_virtual_time(main, **options):
    return trio.run(main, **options | {"clock": trio.testing.MockClock(autojump_threshold=0)})
