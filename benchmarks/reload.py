"""What it costs to reload one plugin among many: `python -m benchmarks.reload`.

Each plugin is a file of its own, with a config and a listener, and one patch names them all.
"""

import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio

from benchmarks.report import figure, table
from snaffle.kernel import open_kernel
from snaffle.kernel.tree import Tree

SIZES, ROUNDS = (100, 1000), 9
PLUGIN = """\
from snaffle.kernel import Context, Failure

def apply(ctx: Context, config: dict[str, int]):
    ctx.on(Failure, lambda event: {version})
"""


def patch_text(size: int, version: int) -> str:
    """Return the patch, in which only the middle row's config depends on `version`."""
    row = "    - id: p{0}\n      name: ./p{0}.py\n      config: {{version: {1}}}\n"
    return "- insert:\n" + "".join(row.format(at, version if at == size // 2 else 0) for at in range(size))


async def costs(size: int, folder: Path) -> dict[str, float]:
    """Return the median seconds of CPU that each way of reloading takes."""
    for at in range(size):
        (folder / f"p{at}.py").write_text(PLUGIN.format(version=0))
    (patch := folder / "patch.yml").write_text(patch_text(size, 0))
    id = f"p{size // 2}"

    async def median(reload: Callable[[int], Awaitable[object]]) -> float:
        times = []
        for version in range(1, ROUNDS + 1):
            before, start = tree.plugins[id].ctx, time.process_time()
            await reload(version)
            times.append(time.process_time() - start)
            assert tree.plugins[id].ctx not in (before, None)
        return statistics.median(times)

    async def save(path: Path, text: str) -> None:
        path.write_text(text)
        await tree.apply()

    texts = [patch_text(size, version) for version in range(ROUNDS + 1)]
    async with open_kernel() as kernel:
        tree = Tree(kernel, patches=[patch], home_patch=folder / "home.yml")
        await tree.apply()
        return {
            "`plugin.reload()`": await median(lambda _: tree.plugins[id].reload()),
            "`tree.reload(id)`": await median(lambda _: tree.reload(id)),
            "Its file is saved": await median(lambda n: save(folder / f"{id}.py", PLUGIN.format(version=n))),
            "The patch is saved": await median(lambda n: save(patch, texts[n])),
            "`tree.edit(id)`": await median(lambda n: tree.edit(id, config={"version": -n})),
        }


def main() -> None:
    found = []
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            found.append(trio.run(costs, size, Path(folder)))
    rows = [[way, *(figure(each[way] * 1000) for each in found)] for way in found[0]]
    print(table(["Reloading one plugin", *(f"Among {size:,}, ms" for size in SIZES)], rows))


if __name__ == "__main__":
    main()
