"""Each block lasts until the test has seen its effect, so none of this depends on how fast the machine is."""

import logging
import threading

import pytest
import trio
import trio.testing

from snaffle import open_kernel
from snaffle.kernel.tree import Row, Tree
from snaffle.services.host import Notice

SOURCES = {
    "setup": "def apply(release: Event):\n    release.wait(60)",
    "task": "def apply(ctx: Context, release: Event):\n"
    "    async def work(): release.wait(60)\n    ctx.spawn(work)",
}


@pytest.fixture
def logged():
    """An event that is set from the watchdog's thread, when it gives up waiting for the loop."""
    event, logger = threading.Event(), logging.getLogger("snaffle")
    handler = logging.Handler()
    handler.emit = lambda record: (vars(event).update(message=record.getMessage()), event.set())
    logger.addHandler(handler)
    yield event
    logger.removeHandler(handler)


async def watch(tmp_path, release, source, then=lambda: None):
    (tmp_path / "slow.py").write_text(f"from threading import Event\nfrom snaffle import Context\n{source}")
    rows = [
        Row("watchdog", "snaffle.plugins.core.watchdog", {"after": 0.04, "stuck_after": 0.1}),
        Row("sloth", str(tmp_path / "slow.py")),
    ]
    notices = []
    async with open_kernel() as kernel:
        kernel.on(Notice, notices.append)
        kernel.provide(threading.Event, release)
        await Tree(kernel, rows).apply()
        await trio.testing.wait_all_tasks_blocked()
        then()
        await trio.testing.wait_all_tasks_blocked()
    assert "snaffle watchdog" not in [thread.name for thread in threading.enumerate()]
    return notices


@pytest.mark.parametrize("place", SOURCES)
async def test_a_block_is_named_while_it_lasts_and_again_after(tmp_path, logged, place):
    [notice] = await watch(tmp_path, logged, SOURCES[place])
    assert logged.message.startswith("sloth has been blocking the event loop")
    assert (notice.level, notice.text.startswith("sloth blocked the event loop")) == ("warning", True)
    for text in (logged.message, notice.text):
        assert f"{tmp_path}/slow.py:4: " in text
        assert text.endswith("release.wait(60)")


async def test_the_line_may_be_in_a_file_beside_the_plugin(tmp_path, logged):
    (tmp_path / "part.py").write_text("async def work(release):\n    release.wait(60)")
    source = "import part\ndef apply(ctx: Context, release: Event): ctx.spawn(part.work, release)"
    [notice] = await watch(tmp_path, logged, source)
    assert notice.text.startswith("sloth blocked")
    assert "part.py:2: " in notice.text


async def test_a_host_that_blocks_its_own_loop_is_left_alone(tmp_path, logged):
    assert await watch(tmp_path, logged, "def apply(): ...", then=lambda: logged.wait(0.3)) == []
    assert not logged.is_set()
