"""`snaffle compare`: the results of batches, side by side."""

from pathlib import Path

import click
from rich.cells import cell_len, set_cell_size

from snaffle.batch.results import Results
from snaffle.batch.summary import Table, differences, totals
from snaffle.cli.terminal import one_line, show
from snaffle.kernel import ConfigError


@click.command("compare")
@click.argument(
    "files", nargs=-1, required=True, metavar="RESULTS.jsonl...", type=click.Path(exists=True, dir_okay=False)
)
def command(files: tuple[str, ...]) -> None:
    """Sum up each results file, and list the tasks on whose verdicts they differ."""
    runs = {}
    for file in files:
        try:
            (results := Results(Path(file))).read()
        except ConfigError as error:
            place = str(error).partition(": this is not")[0]
            raise click.UsageError(f"{place}: this is not a result of one run of `snaffle batch`.") from None
        runs[file] = list(results.ended.values())
    show(as_text(totals(runs)))
    if (differing := differences(runs))[1:]:
        show(f"\n{as_text(differing)}")


def as_text(table: Table) -> str:
    """Line up a table's columns."""
    rows = [[one_line(cell, 80) for cell in row] for row in table]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in rows)
