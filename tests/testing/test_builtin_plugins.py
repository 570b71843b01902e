"""Every built-in plugin passes `check_plugin`. A new one is found without being listed.

To give one a config, a server or calls to its tools, put a generator named `check_options` in a module
`tests/testing/builtin/NAME.py`, where NAME is the last part of the plugin's. It gets pytest's `request`, for
fixtures and skips, and yields `check_plugin`'s keyword arguments once.
"""

import contextlib
import importlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

from snaffle.profiles import PROFILES
from snaffle.services.tools import hints
from snaffle.testing import check_plugin


def built_in():
    """Go by the source, as importing a plugin may need an extra."""
    for name in ("", ".core", ".models", ".policies", ".workspace", ".context"):
        package = importlib.import_module(f"snaffle.plugins{name}")
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            source = Path(importlib.util.find_spec(found.name).origin).read_text(encoding="utf-8")
            if re.search(r"^((async def|def|from \S+ import.*) )?apply\b", source, re.MULTILINE):
                yield found.name


def test_the_search_finds_every_plugin_that_a_profile_names():
    assert {row.name for rows in PROFILES.values() for row in rows if row.name} <= set(built_in())


@pytest.fixture(autouse=True)
def each_tool_is_read_once(monkeypatch):
    """Every sequence opens a harness, and describing the same tools again would be a third of the work."""

    def once(describe):
        known = {}

        def remembered(*given):
            if (key := repr(given)) not in known:
                known[key] = describe(*given)
            return known[key]

        return remembered

    for name in ("arguments_shape", "_returns"):
        monkeypatch.setattr(hints, name, once(getattr(hints, name)))


@pytest.mark.parametrize("name", list(built_in()))
def test_a_built_in_plugin_leaks_nothing(name, request, monkeypatch):
    monkeypatch.setattr("snaffle.testing.checker.MOST_WAITS", 25)
    module = f"tests.testing.builtin.{name.rpartition('.')[2]}"
    own = importlib.util.find_spec(module) and importlib.import_module(module).check_options
    profile = "minimal" if any(row.name == name for row in PROFILES["minimal"]) else "default"
    with contextlib.contextmanager(own)(request) if own else contextlib.nullcontext({}) as options:
        check_plugin(name, **{"profile": profile, "sequences": 5, "grace": 10} | options)
