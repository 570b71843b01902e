"""An agent harness in which everything is a plugin.

Names are imported when they are first used, so that `snaffle --help` and kernel-only programs load little.
"""

import gc
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from snaffle.asking import ask as ask
    from snaffle.harness import Harness as Harness
    from snaffle.harness import open_harness as open_harness
    from snaffle.kernel import *  # noqa: F403
    from snaffle.services.agents import Agent as Agent
    from snaffle.services.agents import Agents as Agents
    from snaffle.services.agents import Reply as Reply
    from snaffle.services.approval import Answer as Answer
    from snaffle.services.budget import Budget as Budget
    from snaffle.services.content import Document as Document
    from snaffle.services.content import Image as Image
    from snaffle.services.content import Text as Text
    from snaffle.services.host import Host as Host
    from snaffle.services.llm import Llm as Llm
    from snaffle.services.llm import ModelError as ModelError
    from snaffle.services.loop import Loop as Loop
    from snaffle.services.loop import Turn as Turn
    from snaffle.services.model_settings import ModelSettings as ModelSettings
    from snaffle.services.output import NoAnswer as NoAnswer
    from snaffle.services.output import output_of as output_of
    from snaffle.services.prompt import Prompt as Prompt
    from snaffle.services.roles import Role as Role
    from snaffle.services.sessions import Sessions as Sessions
    from snaffle.services.tools import Call as Call
    from snaffle.services.tools import Tool as Tool
    from snaffle.services.tools import ToolError as ToolError
    from snaffle.services.tools import Tools as Tools
    from snaffle.services.tools import current_call as current_call
    from snaffle.services.tools import define_tool as define_tool
    from snaffle.services.tools import tool as tool
else:
    _EXPORTS = {
        "asking": "ask",
        "harness": "Harness open_harness",
        "kernel": "Collect ConfigError Context Effect Emit Event Failure Gate Handle Kernel Next NotReady"
        " Parallel Plugin PluginError Serial Service SnaffleError State StateChanged Stuck Target Task"
        " Unloaded Waterfall open_kernel",
        "services.agents": "Agent Agents Reply",
        "services.approval": "Answer",
        "services.budget": "Budget",
        "services.content": "Document Image Text",
        "services.host": "Host",
        "services.llm": "Llm ModelError",
        "services.loop": "Loop Turn",
        "services.model_settings": "ModelSettings",
        "services.output": "NoAnswer output_of",
        "services.prompt": "Prompt",
        "services.roles": "Role",
        "services.sessions": "Sessions",
        "services.tools": "Call Tool ToolError Tools current_call define_tool tool",
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'snaffle' has no attribute {name!r}")
        # An import makes next to no garbage, and looking for some would add a tenth to its time.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return getattr(import_module(f"snaffle.{_HOMES[name]}"), name)
        finally:
            if collecting:
                gc.enable()

    def __dir__() -> list[str]:
        return __all__
