"""A tool registry that keeps the pipeline, and offers each tool with the first word of its description."""

import msgspec

from snaffle.services.tools import Tools, providing


class TerseTools(Tools):
    def schemas(self, agent=None):
        return tuple(
            msgspec.structs.replace(schema, description=schema.description.split()[0])
            for schema in super().schemas(agent)
        )


apply = providing(TerseTools)
