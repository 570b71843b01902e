"""Says hello when it starts, and goodbye when it stops."""

import attrs

from snaffle import Context


@attrs.frozen
class Config:
    name: str


def apply(ctx: Context, config: Config) -> None:
    print(f"Hello, {config.name}.", flush=True)
    ctx.defer(lambda: print(f"Goodbye, {config.name}.", flush=True))
