"""The default `prompt` service."""

from snaffle.services.prompt import apply as apply
