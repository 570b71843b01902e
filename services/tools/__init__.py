"""What a tool is, the contracts of the `tools` and `tool-registry` services, and the events of a call."""

from snaffle.services.tools.call import Call, Outcome, Progress, current_call
from snaffle.services.tools.definition import Match, Matcher, Tool, ToolError, as_tool, define_tool, tool
from snaffle.services.tools.hints import shape_of
from snaffle.services.tools.pausing import Pause, Resumed
from snaffle.services.tools.registry import ToolEntry, ToolRegistry
from snaffle.services.tools.runtimes import run_at_home
from snaffle.services.tools.schemas import Invalid, Shape, json_shape, map_text
from snaffle.services.tools.service import Listing, Tools
from snaffle.services.tools.stages import (
    AddContext,
    Allow,
    Ask,
    Block,
    Deny,
    Execute,
    Finished,
    Guard,
    PostExecute,
    PreExecute,
    Replace,
    Rewrite,
    ToolExpected,
)

__all__ = [
    "AddContext",
    "Allow",
    "Ask",
    "Block",
    "Call",
    "Deny",
    "Execute",
    "Finished",
    "Guard",
    "Invalid",
    "Listing",
    "Match",
    "Matcher",
    "Outcome",
    "Pause",
    "PostExecute",
    "PreExecute",
    "Progress",
    "Replace",
    "Resumed",
    "Rewrite",
    "Shape",
    "Tool",
    "ToolEntry",
    "ToolError",
    "ToolExpected",
    "ToolRegistry",
    "Tools",
    "as_tool",
    "current_call",
    "define_tool",
    "json_shape",
    "map_text",
    "run_at_home",
    "shape_of",
    "tool",
]
