"""How a plugin ships skills of its own."""

from pathlib import Path

import attrs

from snaffle.kernel import Emit


@attrs.frozen
class SkillsWanted(Emit, name="skills/wanted"):
    """Asked at each turn. A plugin adds a folder that has a subfolder, with a SKILL.md, for each skill."""

    folders: list[Path]
