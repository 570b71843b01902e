"""The default `approval` service."""

from snaffle.services.approval import apply as apply
