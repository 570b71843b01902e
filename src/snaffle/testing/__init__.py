"""Tools for testing plugins, stores and adapters. See docs/testing.md.

Names are imported when they are first used: pytest loads this package for `fixtures` in every project.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from snaffle.testing.adapters import AdapterContract as AdapterContract
    from snaffle.testing.checker import CheckFailed as CheckFailed
    from snaffle.testing.checker import check_plugin as check_plugin
    from snaffle.testing.model import ScriptedModel as ScriptedModel
    from snaffle.testing.model import call as call
    from snaffle.testing.replaying import replay as replay
    from snaffle.testing.stores import StoreContract as StoreContract
else:
    _HOMES = {
        "AdapterContract": "adapters",
        "CheckFailed": "checker",
        "ScriptedModel": "model",
        "StoreContract": "stores",
        "call": "model",
        "check_plugin": "checker",
        "replay": "replaying",
    }
    _NEEDS = {"stores": ["pytest"], "adapters": ["pytest"], "checker": ["hypothesis", "psutil"]}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'snaffle.testing' has no attribute {name!r}")
        import_module("snaffle.support.extras").require("testing", *_NEEDS.get(_HOMES[name], ()))
        return getattr(import_module(f"snaffle.testing.{_HOMES[name]}"), name)
