"""The default `tools` service."""

from snaffle.services.tools import apply as apply
