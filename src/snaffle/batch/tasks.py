"""Reads a file of tasks: JSON objects, one a line or pretty-printed, alone or in an array."""

import hashlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs
import msgspec

from snaffle.kernel import ConfigError
from snaffle.services.content import well_formed

LARGEST = 512 * 2**20

_FIELDS: dict[str, Any] = {"prompt": str, "id": str | int, "model": str, "max_steps": int}
_ENTRY = re.compile(r"^([ \t]*)\{[ \t]*\n(?:\1[ \t].*\n)*+\1\}.*|^.+", re.MULTILINE)
"""An object whose braces have lines of their own, or else one line."""


@attrs.frozen
class Task:
    line: int
    name: str
    """The same wherever the task is in the file, and whatever else is there."""
    prompt: str
    id: str | int | None = None
    model: str | None = None
    max_steps: int | None = None


@attrs.define
class TaskFile:
    tasks: list[Task] = attrs.Factory(list)
    problems: list[tuple[int, str]] = attrs.Factory(list)
    """By line."""
    ignored: dict[str, None] = attrs.Factory(dict)
    """Keys that mean nothing to us."""
    _ids: dict[str, int] = attrs.Factory(dict)
    _seen: Counter[str] = attrs.Factory(Counter)

    def add(self, line: int, entry: object) -> None:
        try:
            self.tasks.append(self._task(line, entry))
        except ValueError as error:
            self.problems.append((line, str(error)))

    def _task(self, line: int, entry: object) -> Task:
        fields = self._fields(entry)
        if not fields.get("prompt"):
            raise ValueError('it has no "prompt", or an empty one.')
        if fields.get("max_steps", 1) < 1:
            raise ValueError('"max_steps" must be at least 1.')
        if id := str(fields.get("id", "")):
            if id in self._ids:
                raise ValueError(f'line {self._ids[id]} already has the id "{id[:100]}".')
            self._ids[id] = line
        digest = hashlib.sha256(json.dumps([id, fields["prompt"], fields.get("model")]).encode()).hexdigest()
        self._seen[digest] += 1
        return Task(line, f"{digest[:20]}-{self._seen[digest]}", **fields)

    def _fields(self, entry: object) -> dict[str, Any]:
        if not isinstance(entry, tuple):
            raise ValueError('a task is an object, such as {"prompt": "Hello."}.')
        fields: dict[str, Any] = {}
        for written, value in entry:
            if (key := written.strip().lower()) not in _FIELDS:
                self.ignored[written] = None
            elif key in fields:
                raise ValueError(f'it has "{key}" twice.')
            elif value is not None and not (isinstance(value, str) and not value.strip()):
                try:
                    value = well_formed(value) if isinstance(value, str) else value
                    fields[key] = msgspec.convert(value, _FIELDS[key], strict=False)
                except msgspec.ValidationError as error:
                    raise ValueError(f'"{key}": {error}.') from None
        return fields


def read_tasks(path: str) -> TaskFile:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise ConfigError(f"{path} is over the limit of {LARGEST >> 20} MiB. Split it.")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    found = TaskFile()
    for line, source in _entries(text):
        try:
            source.encode()
            value = _decode(source)
        except UnicodeError:
            found.problems.append((line, "it is not UTF-8. Save the file as UTF-8."))
        except json.JSONDecodeError as error:
            found.problems.append(
                (line + error.lineno - 1, f"it is not JSON: {error.msg}: column {error.colno}.")
            )
        except (RecursionError, ValueError):
            found.problems.append((line, "it is nested too deeply, or has too long a number."))
        else:
            for entry in value if isinstance(value, list) else [value]:
                found.add(line, entry)
    return found


_decode = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_constant=lambda word: None if word == "NaN" else float(word),  # A data frame's missing value.
    strict=False,
).decode


def _entries(text: str) -> Iterator[tuple[int, str]]:
    line, counted = 1, 0
    for match in _ENTRY.finditer(text):
        line, counted = line + text.count("\n", counted, match.start()), match.start()
        source = (
            match[0].lstrip("\ufeff").rstrip().removesuffix(",")
        )  # Joined files have a mark at each join.
        if source.strip() not in ("", "[", "]") and not source.lstrip().startswith(("#", "//", "```")):
            yield line, source
