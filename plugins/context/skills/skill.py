"""The SKILL.md format: YAML front matter that describes a skill, and then its instructions."""

import functools
import re
from pathlib import Path

import attrs

from snaffle.plugins.context.reader import Unreadable

MAX_FRONT_MATTER = 16_000
MAX_DESCRIPTION = 2_000
"""Characters, both."""

_FENCE = re.compile(r"^---+[^\S\n]*$", re.MULTILINE)
_IGNORED = re.compile(
    r"^(?!(?:name|description|disable-model-invocation):)[a-z][\w-]*:.*(?:\n[ \t-].*|\n$)*",
    re.IGNORECASE | re.MULTILINE,
)
_PROSE = re.compile(r"^(description:)[ \t]+(\w.*(?:\n+[ \t].*)*)", re.IGNORECASE | re.MULTILINE)
_NAME = re.compile(r"\w[\w .:-]{0,63}")


@attrs.frozen
class Skill:
    """Instructions for one kind of task."""

    name: str
    description: str
    instructions: str
    folder: Path
    own: bool
    """It is the user's, and not the workspace's."""
    manual: bool
    """Only the user may load it."""


@functools.lru_cache(512)
def parse(path: Path, text: str, own: bool) -> Skill:
    """Read the text of a SKILL.md. Raises `Unreadable`."""
    parts = _FENCE.split(text, 2)
    if len(parts) < 3 or parts[0]:
        raise Unreadable(f"{path} must start with its name and description, between two lines of ---.")
    fields = _fields(path, parts[1])
    name, description = (" ".join(fields.get(key, "").split()) for key in ("name", "description"))
    if not _NAME.fullmatch(name := name or path.parent.name):
        raise Unreadable(f"{path} needs a name of at most 64 letters, digits and hyphens.")
    if not 0 < len(description) <= MAX_DESCRIPTION:
        raise Unreadable(f"{path} needs a description: text of at most {MAX_DESCRIPTION:,} characters.")
    manual = fields.get("disable-model-invocation", "").lower() in ("true", "yes")
    return Skill(name, description, parts[2].strip(), path.parent, own, manual)


def _fields(path: Path, front_matter: str) -> dict[str, str]:
    """The base loader makes only strings, lists and mappings, whatever the tags say."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    if len(front_matter) > MAX_FRONT_MATTER:
        raise Unreadable(f"{path} has over {MAX_FRONT_MATTER:,} characters of front matter.")
    yaml = YAML(typ="base", pure=True)
    yaml.max_depth = 20
    try:
        fields = yaml.load(_as_yaml(front_matter.replace("\xa0", " ")))  # As pasted from a web page.
    except (YAMLError, AssertionError, TypeError) as error:
        line = f":{mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", "it has a character or key that YAML forbids")
        raise Unreadable(f"{path}{line} is not valid YAML: {problem}. Indent with spaces.") from None
    if not isinstance(fields, dict):
        raise Unreadable(f'{path} needs lines such as "description: What it is for" in its front matter.')
    return {str(key).lower(): value for key, value in fields.items() if isinstance(value, str)}


def _as_yaml(front_matter: str) -> str:
    """Blank the fields that are not used, and quote a description that is prose. Lines keep their numbers.

    Other agents take `argument-hint: [a] [b]` and `description: Use when: #12 is open`, so skills have them.
    """
    used = _IGNORED.sub(lambda field: "\n" * field[0].count("\n"), front_matter)
    return _PROSE.sub(lambda field: "{} '{}'".format(field[1], field[2].replace("'", "''")), used)
