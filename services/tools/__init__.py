"""The `tools` service: what a tool is, who may see it, and the pipeline that each call goes through."""

from snaffle.kernel import Context
from snaffle.services.approval import Approval
from snaffle.services.tools.call import Call, Outcome, Progress, current_call
from snaffle.services.tools.definition import Tool, ToolError, define_tool, tool
from snaffle.services.tools.registry import Tools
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
    "Outcome",
    "PostExecute",
    "PreExecute",
    "Progress",
    "Replace",
    "Rewrite",
    "Tool",
    "ToolError",
    "Tools",
    "current_call",
    "define_tool",
    "tool",
]


def apply(ctx: Context, approval: Approval) -> None:
    ctx.provide(Tools, Tools(ctx, approval))
