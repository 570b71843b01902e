"""`snaffle config`: the merged plugin tree, and where each value came from."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import click

from snaffle.cli.keys import open_rows
from snaffle.cli.options import Options, common_options
from snaffle.cli.runner import run_command
from snaffle.cli.terminal import keep_stdout, show
from snaffle.harness import build_tree, find_home
from snaffle.kernel import open_kernel
from snaffle.kernel.tree import Origin, Row
from snaffle.services.control import clean
from snaffle.services.credentials import Credentials
from snaffle.services.tools import map_text
from snaffle.support.masking import Masker
from snaffle.support.secrets import redacted, secrets_in_config, secrets_in_environment
from snaffle.support.tracebacks import mask_error

Line = tuple[str, Origin | None]

_BARE = re.compile(r"(?!(?i:true|false|null)$)(?:[^\W\d]|\.{0,2}/)[\w./@-]*(?::[\w./@-]+)*")
"""Text that YAML reads as text without quotes."""


@click.command()
@common_options
def command(options: Options) -> None:
    """Print the merged plugin tree, with the file that each value came from, and check it.

    Secrets are hidden, and ${VAR} is shown as it is written. Plugins are imported, but only the one
    that holds the keys is started.
    """

    async def body() -> None:
        async with open_kernel() as kernel:
            tree = build_tree(
                kernel,
                find_home(),
                options.profile,
                options.patches,
                options.model,
                options.base_url,
                sandbox=options.sandbox,
            )
            absent = "" if tree.home_patch and tree.home_patch.exists() else " (not there)"
            show(clean(f"# profile: {options.profile}\n# home patch: {tree.home_patch}{absent}"))
            written = tree.read()
            mask = await _masker(written)
            rows = [attrs.evolve(row, config=map_text(dict(row.config), mask)) for row in written]
            for text, origin in _rows(rows, None, ""):
                note = "" if origin is None else f"  # {_place(origin)}"
                show(clean(f"{text:<44}{note}".rstrip()))
            try:
                tree.check()
            except Exception as error:
                raise mask_error(error, mask) from None

    keep_stdout()
    run_command(body)


async def _masker(rows: Sequence[Row]) -> Callable[[str], str]:
    """A password that one row names as such is hidden in all the others too, and so is a stored key."""
    secrets = secrets_in_environment() | secrets_in_config([row.config for row in rows])
    with contextlib.suppress(Exception):  # The tree is wanted most when it is broken.
        async with open_rows(rows, "credentials") as kernel:
            secrets |= kernel.get(Credentials).known()
    return Masker(secrets).mask


def _rows(rows: Sequence[Row], group: str | None, indent: str) -> Iterator[Line]:
    for row in (row for row in rows if row.group == group):
        yield f"{indent}- id: {_scalar(row.id)}", None
        fields = {
            "name": row.name,
            "isolate": row.isolate,
            "process": row.process,
            "config": redacted(row.config),
        }
        shown = {key: value for key, value in fields.items() if value}
        if row.disabled or "disabled" in row.origin.inner:
            shown["disabled"] = row.disabled
        yield from _mapping(shown, row.origin, f"{indent}  ")
        if not row.name:
            members = list(_rows(rows, row.id, f"{indent}    "))
            yield f"{indent}  rows:{'' if members else ' []'}", row.origin
            yield from members


def _mapping(values: Mapping[str, object], origin: Origin, indent: str) -> Iterator[Line]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield f"{indent}{_scalar(key)}:", None
            yield from _mapping(value, origin.at(key), f"{indent}  ")
        else:
            yield f"{indent}{_scalar(key)}: {_scalar(value)}", origin.at(key)


def _place(origin: Origin) -> str:
    return " ".join(str(origin).removeprefix(f"{os.getcwd().rstrip('/')}/").splitlines())


def _scalar(value: object) -> str:
    """Write a value on one line. JSON is YAML too."""
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
