"""The default `tools` service: the pipeline of policies that each call passes, over any `ToolRegistry`.

`service` takes registrations and calls, `pipeline` leads one call through its stages, `policies` asks the
listeners of each stage, and `journal` writes the log.
"""

import attrs

from snaffle.kernel import Context
from snaffle.plugins.core.tools.policies import Policies
from snaffle.plugins.core.tools.service import PipelineTools
from snaffle.services.approval import Approval
from snaffle.services.credentials import Credentials
from snaffle.services.jobs import Jobs
from snaffle.services.tools import ToolRegistry, Tools
from snaffle.services.tools.call import Output, Trace


@attrs.frozen
class Config:
    """The config of the row `tools`."""

    max_parallel: int = attrs.field(default=16, validator=attrs.validators.ge(1))
    """Calls of one agent that may overlap."""
    policy_timeout: float = attrs.field(default=60, validator=attrs.validators.gt(0))
    """Seconds that a policy may take to answer. After that it denies."""


def apply(
    ctx: Context,
    registry: ToolRegistry,
    approval: Approval,
    jobs: Jobs | None,
    credentials: Credentials | None,
    config: Config,
) -> None:
    """Provide `Tools`. Without `Jobs`, no tool runs in the background."""

    def new_trace() -> Trace:
        return Trace(credentials.mask, output=Output(credentials.mask_stream())) if credentials else Trace()

    policies = Policies(ctx, approval, config.policy_timeout)
    ctx.provide(Tools, PipelineTools(ctx, registry, policies, jobs, new_trace, config.max_parallel))
