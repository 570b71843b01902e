"""Run the benchmarks and put their tables in docs/performance.md: `python -m benchmarks.page [NAME]...`.

The page says what to run: each table stands between `<!-- benchmarks.NAME OPTIONS -->` and `<!-- end -->`.
"""

import re
import subprocess
import sys
import time

from benchmarks.peers import ROOT
from benchmarks.report import machine

PAGE = ROOT / "docs/performance.md"
_SLOT = re.compile(r"^<!-- benchmarks\.(\w+)(.*?) -->\n(?s:(.*?))^<!-- end -->$", re.MULTILINE)


def refresh(name: str, options: str) -> bool:
    """Say whether the benchmark passed. If it did not, its table stays as it was."""
    where, started = machine(), time.monotonic()
    command = [sys.executable, "-m", f"benchmarks.{name}", *options.split()]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8")
    print(f"{name}{options}: status {done.returncode} after {time.monotonic() - started:.0f} s", flush=True)
    if done.returncode:
        return False
    text = PAGE.read_text("utf-8")
    [slot] = (found for found in _SLOT.finditer(text) if found.group(1, 2) == (name, options))
    figures = f"\n{done.stdout.strip()}\n\n`python -m benchmarks.{name}{options}` on {where}\n\n"
    PAGE.write_text(text[: slot.start(3)] + figures + text[slot.end(3) :], "utf-8")
    return True


def main(wanted: list[str]) -> None:
    slots = [found.group(1, 2) for found in _SLOT.finditer(PAGE.read_text("utf-8"))]
    names = list(dict.fromkeys(name for name, _ in slots))
    if not set(wanted) <= set(names):
        sys.exit(f"Name some of {', '.join(names)}, or none for all of them.")
    chosen = [(name, options) for name, options in slots if name in (wanted or names)]
    if failed := [name for name, options in chosen if not refresh(name, options)]:
        sys.exit(f"These failed, and keep their old figures: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
