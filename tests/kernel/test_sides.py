import asyncio

import pytest
import trio

from snaffle.kernel import Unloaded
from snaffle.kernel.runtimes.loop import LoopSide
from snaffle.kernel.runtimes.sides import Courier


def test_a_post_to_a_closed_loop_raises_although_a_courier_holds_mail_back():
    (loop := asyncio.new_event_loop()).close()
    host = LoopSide(loop, None)

    async def main():
        with pytest.raises(Unloaded, match="loop has been closed"):
            host.post(lambda: None)

    trio.run(main, instruments=[Courier(host)])
