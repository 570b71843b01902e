"""A prompt that is one file, whatever sections other plugins offer."""

from pathlib import Path
from typing import TypedDict

from snaffle import Context, Prompt, Service, Tools
from snaffle.services.log import Section


class Config(TypedDict):
    file: Path


class FilePrompt(Service):
    def __init__(self, ctx, tools, file):
        super().__init__(ctx)
        self.tools, self._file = tools.schemas, file

    def section(self, name, text, *, order=0):
        return self.owner.register(lambda: None, "ignored section", name)

    def sections(self, agent):
        return (Section("file", self._file.read_text(), self.ctx.name),)


def apply(ctx: Context, tools: Tools, config: Config):
    ctx.provide(Prompt, FilePrompt(ctx, tools, config["file"]))
