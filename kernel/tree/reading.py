"""Reads a patch file's YAML into plain data, with the line of every value. It can run no code."""

import re
import unicodedata
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from snaffle.kernel.tree.rows import Origin, Patch

MAX_BYTES = 256 * 1024
MAX_DEPTH = 40
MAX_VALUES = 50_000
MAX_CHARACTERS = 4_000_000
"""This and `MAX_VALUES` count a value again for each alias of it."""

_CORE = "tag:yaml.org,2002:"
_NO_TAGS = 'a patch takes no YAML tags, and runs no code. If this is text that starts with "!", quote it.'
_TOO_DEEP = f"this is nested more than {MAX_DEPTH} deep, or an alias is inside its own anchor."


def parse(path: Path, content: bytes) -> Patch:
    """Return the patch that `content` holds, or raise `ConfigError` with the line of its mistake."""
    if len(content) > MAX_BYTES:
        raise Origin(path).error(f"a patch can be at most {MAX_BYTES // 1024} KiB.")
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    yaml.composer.warn_double_anchors = False
    try:
        root = yaml.compose(content)
    except MaxDepthExceededError as error:
        raise Origin(path, error.problem_mark.line + 1).error(_TOO_DEEP) from None
    except MarkedYAMLError as error:
        # Not str(error), which quotes the line, and the line may hold a secret.
        began = f" from line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{began})" if error.context else ""
        tabs = " Indent with spaces, not tabs." if "'\\t'" in error.problem else ""
        origin = Origin(path, error.problem_mark.line + 1)
        if "undefined alias" in error.problem:  # It names the alias, which may be a password.
            raise origin.error(
                'this alias has no anchor. If it is text that starts with "*", quote it.'
            ) from None
        if "tag handle" in error.problem:
            raise origin.error(_NO_TAGS) from None
        advice = tabs or _lookalike(content)
        raise origin.error(f"this is not valid YAML: {error.problem}{context}.{advice}") from None
    except ReaderError as error:
        origin = Origin(path, content.count(b"\n", 0, error.position) + 1)
        raise origin.error(f"this is not UTF-8 text ({error.reason}). Save the file as UTF-8.") from None
    except AssertionError:
        raise Origin(path, 1).error("a patch is YAML 1.2. Take out the %YAML line.") from None
    if root is None:
        return Patch([], Origin(path))
    operations, origin = _Walk(path, yaml).value(root, root, 0)
    return Patch([] if operations is None else operations, origin)


def _lookalike(content: bytes) -> str:
    """Point to a character from a web page or a Chinese keyboard that only looks like YAML's own."""
    for number, line in enumerate(content.decode(errors="replace").split("\n"), 1):
        if found := re.match(r"[ -]*\w*:?([\xa0\u3000\uff1a])", line):
            return f" Line {number} has the character {unicodedata.name(found[1])}. Type the plain one."
    return ""


class _Walk:
    def __init__(self, path: Path, yaml: YAML) -> None:
        self._path, self._yaml = path, yaml
        self._values = self._characters = 0

    def value(self, node: Node, start: Node, depth: int) -> tuple[Any, Origin]:
        """`start` is the value's key, if it has one: a block's first line is that of its key."""
        inner: dict[Hashable, Origin] = {}
        origin = Origin(self._path, start.start_mark.line + 1, inner)
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise origin.error(
                f"with its aliases written out, a patch can have at most {MAX_VALUES:,} values"
                f" and {MAX_CHARACTERS:,} characters."
            )
        if depth > MAX_DEPTH:
            raise origin.error(_TOO_DEEP)
        match str(node.tag).removeprefix(_CORE), node:
            case "map", MappingNode():
                return self._mapping(node, inner, depth), origin
            case "seq", SequenceNode():
                items = [self.value(item, item, depth + 1) for item in node.value]
                inner.update(enumerate(place for _, place in items))
                return [item for item, _ in items], origin
            case "str" | "timestamp" | "value" | "merge", ScalarNode():
                return node.value, origin
            case "null" | "bool" | "int" | "float" as tag, ScalarNode():
                try:
                    return self._yaml.constructor.construct_object(node), origin
                except (ValueError, LookupError):
                    raise origin.error(
                        f"this is not a valid {tag}. If it is text, put it in quotes."
                    ) from None
        raise origin.error(_NO_TAGS)

    def _mapping(self, node: Node, origins: dict[Hashable, Origin], depth: int) -> dict[Hashable, Any]:
        values: dict[Hashable, Any] = {}
        own: set[Hashable] = set()
        for key_node, value_node in node.value:
            key, _ = self.value(key_node, key_node, depth + 1)
            value, origin = self.value(value_node, key_node, depth + 1)
            if isinstance(key, dict | list):
                raise origin.error("a key cannot be a list or a mapping. Quote a value that starts with {.")
            if key in own:
                raise origin.error(
                    f'the key "{key}" is here twice. Keep one, or start a new item with a dash.'
                )
            own.add(key)
            if key_node.tag != _CORE + "merge":
                values[key], origins[key] = value, origin
                continue
            bases = (
                zip(value, origin.inner.values(), strict=True)
                if isinstance(value, list)
                else [(value, origin)]
            )
            for base, place in bases:
                if not isinstance(base, dict):
                    raise origin.error("<< takes an alias of a mapping, or a list of those.")
                for name in base:
                    values.setdefault(name, base[name])
                    origins.setdefault(name, place.at(name))
        return values
