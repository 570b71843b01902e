"""The default `commands` service."""

from snaffle.services.commands import apply as apply
