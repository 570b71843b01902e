"""The default `jobs` service."""

from snaffle.services.jobs import apply as apply
