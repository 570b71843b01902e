"""Tools for testing plugins, and replacements for the built-in services. See docs/testing.md.

Names are imported when they are first used: pytest loads this package for `fixtures` in every project.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from snaffle.testing.adapters import AdapterContract as AdapterContract
    from snaffle.testing.checker import CheckFailed as CheckFailed
    from snaffle.testing.checker import check_plugin as check_plugin
    from snaffle.testing.loops import LoopContract as LoopContract
    from snaffle.testing.model import ScriptedModel as ScriptedModel
    from snaffle.testing.model import call as call
    from snaffle.testing.prompts import PromptContract as PromptContract
    from snaffle.testing.registries import ToolRegistryContract as ToolRegistryContract
    from snaffle.testing.replaying import replay as replay
    from snaffle.testing.stores import StoreContract as StoreContract
else:
    _HOMES = {
        "AdapterContract": "adapters",
        "CheckFailed": "checker",
        "LoopContract": "loops",
        "PromptContract": "prompts",
        "ScriptedModel": "model",
        "StoreContract": "stores",
        "ToolRegistryContract": "registries",
        "call": "model",
        "check_plugin": "checker",
        "replay": "replaying",
    }
    _NEEDS = {module: ["pytest"] for name, module in _HOMES.items() if name.endswith("Contract")}
    _NEEDS["checker"] = ["hypothesis", "psutil"]
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'snaffle.testing' has no attribute {name!r}")
        import_module("snaffle.support.extras").require("testing", *_NEEDS.get(_HOMES[name], ()))
        return getattr(import_module(f"snaffle.testing.{_HOMES[name]}"), name)
