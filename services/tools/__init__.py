"""The `tools` service: what a tool is, who may see it, and the pipeline that each call goes through."""

from collections.abc import Callable

import attrs

from snaffle.kernel import Context
from snaffle.services.approval import Approval
from snaffle.services.credentials import Credentials
from snaffle.services.jobs import Jobs
from snaffle.services.tools.call import Call, Outcome, Progress, current_call
from snaffle.services.tools.definition import Match, Matcher, Tool, ToolError, define_tool, tool
from snaffle.services.tools.masking import masked
from snaffle.services.tools.policies import Policies
from snaffle.services.tools.registry import Listing, Tools
from snaffle.services.tools.schemas import map_text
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
    "Listing",
    "Match",
    "Matcher",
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
    "map_text",
    "providing",
    "tool",
]


@attrs.frozen
class Config:
    max_parallel: int = attrs.field(default=16, validator=attrs.validators.ge(1))
    """Calls of one agent that may overlap."""
    policy_timeout: float = attrs.field(default=60, validator=attrs.validators.gt(0))
    """Seconds that a policy may take to answer. After that it denies."""


def providing(registry: type[Tools]) -> Callable[..., None]:
    """Make the `apply` of a plugin that provides this subclass of `Tools`, with the whole pipeline."""

    def apply(
        ctx: Context, approval: Approval, jobs: Jobs | None, credentials: Credentials | None, config: Config
    ) -> None:
        def mask(text: str) -> str:
            """For what reaches the log or the user without passing `tools/post-execute`."""
            return masked(credentials.known(), text) if credentials else text

        policies = Policies(ctx, approval, config.policy_timeout, mask)
        ctx.provide(Tools, registry(ctx, policies, jobs, mask, config.max_parallel))

    return apply


apply = providing(Tools)
