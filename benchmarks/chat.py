"""How long terminal chat takes to render a reply, by its shape and size: `python -m benchmarks.chat`."""

import io
import time

from rich.console import Console

from snaffle.cli.chat.markdown import MarkdownStream

SIZES = (10_000, 50_000, 250_000)
FRAME = 400
"""Characters between redraws. At 12 redraws a second, that is a model that writes 1,200 tokens a second."""

SHAPES = {
    "prose": ("", "A sentence with **bold** words, some `code` and a few more words in it. " * 4 + "\n\n"),
    "one code block": ("```python\n", "total = sum(price * count for price, count in rows)  # All of it.\n"),
    "one list": ("", "- An item with `code` and a few more words in it.\n"),
    "one table": ("| File | Change |\n|---|---|\n", "| src/module.py | A few words about the change. |\n"),
    "one line": ("", "word "),
}


def seconds(text: str) -> float:
    stream = MarkdownStream(Console(file=io.StringIO(), width=100, force_terminal=True))
    started = time.process_time()
    for start in range(0, len(text), FRAME):
        stream.feed(text[start : start + FRAME])
        stream.settle()
        stream.draft()
    stream.finish()
    return time.process_time() - started


def main() -> None:
    print("| CPU ms for each 1,000 characters |", " | ".join(f"{size // 1000:,} KB" for size in SIZES), "|")
    print("|---" * (len(SIZES) + 1) + "|")
    for name, (head, unit) in SHAPES.items():
        seconds(head + unit)
        costs = [seconds(head + unit * (size // len(unit))) / size * 1e6 for size in SIZES]
        print(f"| {name} |", " | ".join(f"{cost:.1f}" for cost in costs), "|", flush=True)


if __name__ == "__main__":
    main()
