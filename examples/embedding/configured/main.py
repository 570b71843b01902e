"""A program with no model in it, whose plugins come from a file. Edit app.yml or greeter.py as it runs.

python examples/embedding/configured/main.py
"""

import logging
from pathlib import Path

import trio

from snaffle import open_kernel
from snaffle.kernel.tree import Tree, watch


async def main() -> None:
    async with open_kernel() as kernel:
        tree = Tree(kernel, patches=[Path(__file__).with_name("app.yml")])
        await tree.apply()
        watch(kernel, tree)  # It logs each save. After a broken one, the old version runs on.
        await trio.sleep_forever()


logging.basicConfig(level=logging.INFO, format="%(message)s")
trio.run(main)
