"""The default `sessions` service."""

from snaffle.services.sessions import apply as apply
