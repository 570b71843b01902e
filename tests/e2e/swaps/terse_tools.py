"""A tool registry that keeps the pipeline, and offers each tool with the first word of its description."""

import msgspec

from snaffle import Context, Tools
from snaffle.services.approval import Approval
from snaffle.services.tools.policies import Policies


class TerseTools(Tools):
    def schemas(self, agent=None):
        return tuple(
            msgspec.structs.replace(schema, description=schema.description.split()[0])
            for schema in super().schemas(agent)
        )


def apply(ctx: Context, approval: Approval):
    ctx.provide(Tools, TerseTools(ctx, Policies(ctx, approval, 60, str), None, str, 1))
