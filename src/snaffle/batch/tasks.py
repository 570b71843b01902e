"""Reads a file of tasks: JSON objects in any layout, alone or in arrays."""

import hashlib
import io
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec

from snaffle.kernel import ConfigError
from snaffle.services.content import well_formed
from snaffle.support.folders import workspace_folder

LARGEST = 512 * 2**20
MAX_REPEATS = 1000

_FIELDS: dict[str, Any] = {
    "prompt": str,
    "id": str | int,
    "model": str,
    "max_steps": int,
    "workspace": str,
    "copy": bool,
    "timeout": Annotated[float, msgspec.Meta(gt=0, le=1e9)],
    "repeats": Annotated[int, msgspec.Meta(ge=1, le=MAX_REPEATS)],
    "expected": Any,
    "check": str,
}
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```).*)*+")
"""What may come between tasks. Files that were joined have a byte order mark at each join."""
_BROKEN = re.compile(r"([ \t]*+).*\{[ \t]*\n(?:\1[ \t].*\n|\n)*+\1\}|.*")
"""From the start of its line, the extent of a task that is not JSON: an indented block, or that line."""


@attrs.frozen
class Task:
    """One prompt of a batch, and the line on which it starts."""

    line: int
    name: str
    """The same wherever the task is in the file, and whatever else is there."""
    prompt: str
    id: str | int | None = None
    model: str | None = None
    max_steps: int | None = None
    output_schema: dict[str, Any] | None = None
    workspace: str | None = None
    """As it is written, so relative to the task file."""
    copy: bool | None = None
    timeout: float | None = None
    repeats: int | None = None
    repeat: int = 1
    """Which of the repeats this is."""
    expected: Any = None
    check: str | None = None

    @property
    def criteria(self) -> str | None:
        """A digest of what the task is judged by, or None if it is not judged."""
        return _digest([self.expected, self.check]) if self.check or self.expected is not None else None

    def answering(self, schema: dict[str, Any]) -> "Task":
        """Return this task with a typed answer. Its name changes, so a result of another form is not kept."""
        return attrs.evolve(self, name=f"{self.name}-{_digest(schema)}", output_schema=schema)

    def runs(self, copy: bool, timeout: float | None, repeats: int) -> Iterator["Task"]:
        """Give a task for each repeat, with these defaults. Where it works becomes part of its name.

        A task with a check gets a copy unless it says otherwise, or it could pass on another task's files.
        """
        copy = (copy or bool(self.check)) if self.copy is None else self.copy
        name = f"{self.name}-{_digest([self.workspace, copy])}" if self.workspace or copy else self.name
        first = attrs.evolve(self, name=name, copy=copy, timeout=self.timeout or timeout)
        yield first
        for repeat in range(2, (self.repeats or repeats) + 1):
            yield attrs.evolve(first, name=f"{name}-r{repeat}", repeat=repeat)

    def folder(self, beside: Path) -> Path | None:
        """Return the workspace that the task names, given the task file's folder."""
        return workspace_folder(beside / os.path.expanduser(self.workspace)) if self.workspace else None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def _plain(value: Any) -> Any:
    """Make a JSON value of what was decoded, in which an object is a tuple of pairs."""
    if isinstance(value, tuple):
        return {well_formed(key): _plain(each) for key, each in value}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return well_formed(value) if isinstance(value, str) else value


@attrs.define
class TaskFile:
    """What a task file holds. A bad task is a problem, and does not keep the others from running."""

    tasks: list[Task] = attrs.Factory(list)
    problems: list[tuple[int, str]] = attrs.Factory(list)
    """By line."""
    ignored: dict[str, None] = attrs.Factory(dict)
    """Keys that mean nothing to us."""
    _ids: dict[str, int] = attrs.Factory(dict)
    _seen: Counter[str] = attrs.Factory(Counter)

    def add(self, line: int, entry: object) -> None:
        """Add a decoded entry as a task, or as a problem."""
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
                    fields[key] = msgspec.convert(_plain(value), _FIELDS[key], strict=False)
                except msgspec.ValidationError as error:
                    raise ValueError(f'"{key}": {error}.') from None
                except RecursionError:
                    raise ValueError(f'"{key}" is nested too deeply.') from None
        return fields


def read_tasks(path: str) -> TaskFile:
    """Read a task file. Raises `ConfigError` if it cannot be read at all."""
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST + 1)
        if len(data) > LARGEST:
            raise ConfigError(f"{path} is over the limit of {LARGEST >> 20} MiB. Split it.")
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    return _Reader(text).read()


class _Text(str):
    """Text in which `JSONDecodeError` finds no lines. It would count them from the top for each bad task."""

    def count(self, *_: Any) -> int:
        return 0


_decode = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_constant=lambda word: None if word == "NaN" else float(word),  # A data frame's missing value.
    strict=False,
).raw_decode


class _Reader:
    """Decodes one task at a time, so that each has its line and a bad one costs only itself."""

    def __init__(self, text: str) -> None:
        self._text, self._found = _Text(text), TaskFile()
        self._line = 1
        self._array: int | None = None
        """The line of the `[` that is open."""

    def read(self) -> TaskFile:
        text, start, end = self._text, 0, 0
        while True:
            previous, start = start, _end_of(_BETWEEN, text, end)
            if start == len(text):
                break
            self._line += str.count(text, "\n", previous, start)
            if text[start] == "]" or (text[start] == "[" and self._array is None):
                self._array, end = self._line if text[start] == "[" else None, start + 1
            else:
                end = self._read_task(start)
        if self._array and not self._found.problems:
            self._found.problems.append((self._array, 'this "[" has no "]". The file may be cut short.'))
        return self._found

    def _read_task(self, start: int) -> int:
        """Add the task or the problem that starts here, and return where it ends."""
        text, line = self._text, self._line
        try:
            entry, end = _decode(text, start)
        except json.JSONDecodeError as error:
            end = self._skip_broken(start)
            if error.pos <= end:
                line += str.count(text, "\n", start, error.pos)
                problem = f"it is not JSON: {error.msg}: column {error.colno}."
            else:
                problem = "it is not JSON: a quote, a comma or a closing brace is missing."
        except (RecursionError, ValueError):
            end, problem = self._skip_broken(start), "it is nested too deeply, or has too long a number."
        else:
            if well_formed(source := text[start:end]) == source:
                self._found.add(line, entry)
                return end
            problem = "it is not UTF-8. Save the file as UTF-8."
        self._found.problems.append((line, problem))
        return end

    def _skip_broken(self, start: int) -> int:
        if self._array == self._line:
            self._array = None
        return _end_of(_BROKEN, self._text, self._text.rfind("\n", 0, start) + 1)


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
