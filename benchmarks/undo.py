"""What undo adds to a turn that changes one file of 50,000. Run it as `python -m benchmarks.undo`."""

import statistics
import tempfile
import time
from pathlib import Path

import trio

from snaffle import open_harness
from snaffle.services.undo import Undo
from snaffle.testing import ScriptedModel, call

FILES = 50_000
TURNS = 8


async def measure(root: Path, *, undo: bool) -> list[float]:
    """Return the seconds of each turn. Its closing snapshot is taken after the reply, and timed apart."""
    model, turns, closing = ScriptedModel(), [], []
    async with open_harness(
        plugins=[model],
        model=model.name,
        home=root / "home",
        workspace=root / "work",
        enable=["undo"] if undo else [],
    ) as harness:
        agent = await harness.agent()
        for number in range(TURNS):
            model.script += [call("write", file_path=f"new-{undo}-{number}", content="new"), "Done."]
            start = time.perf_counter()
            await agent.run("Write.")
            turns.append(time.perf_counter() - start)
            if undo:
                assert "+new" in await harness.kernel.get(Undo).diff(agent)
                closing.append(time.perf_counter() - start - turns[-1])
        if undo:
            print(f"- The closing snapshot and `/diff`, after the reply: {statistics.median(closing):.2f} s")
    return turns


async def main() -> None:
    """Make the workspace, and compare turns without undo and with it."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            file = Path(folder, "work", str(number // 50), f"{number}.py")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"value = {number}\n" * 20)
        without = statistics.median(await measure(Path(folder), undo=False))
        first, *later = await measure(Path(folder), undo=True)
        print(f"- The workspace's first turn: {first - without:.2f} s")
        print(f"- A later turn: {statistics.median(later) - without:.2f} s")


if __name__ == "__main__":
    trio.run(main)
