"""The default `llm` service."""

from snaffle.services.llm import apply as apply
