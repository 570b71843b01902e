"""Tools for testing plugins, stores and adapters. See docs/testing.md."""

from snaffle.testing.model import ScriptedModel, call

__all__ = ["ScriptedModel", "call"]
