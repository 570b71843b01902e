"""The default `credentials` service."""

from snaffle.services.credentials import apply as apply
