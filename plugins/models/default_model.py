"""Sets the default model. It is a row of its own, so that changing it restarts nothing else."""

import attrs

from snaffle.services.llm import Llm


@attrs.frozen
class Config:
    """The model to use when none is named."""

    default: str | None = None
    """As `provider/name`."""


def apply(llm: Llm, config: Config) -> None:
    """Prefer the configured model."""
    if config.default:
        llm.prefer(config.default)
