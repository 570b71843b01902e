"""Writes a change to one row into the home patch, keeping the user's comments and layout."""

import io
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.error import CommentMark
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, FoldedScalarString, LiteralScalarString
from ruamel.yaml.tokens import CommentToken

from snaffle.kernel import ConfigError, Keys, suggest
from snaffle.kernel.atomic import write_atomically
from snaffle.kernel.tree.merge import is_for, plugin_of
from snaffle.kernel.tree.rows import Origin, Row


@attrs.frozen
class Edit:
    """What `Tree.edit` was asked to change in one row."""

    id: str
    disabled: bool | None
    config: Mapping[str, Any]
    unset: Sequence[Keys]
    name: str | None = None
    """The plugin to insert, if there is no such row."""

    def rewrite(self, home: Path, content: bytes, rows: Sequence[Row]) -> bytes:
        """Return the home patch with this edit in it. `rows` are what the files give without it."""
        row = next((row for row in rows if row.id == self.id), None)
        if row and self.name and row.name != self.name:
            raise row.origin.error(f'another plugin has the id "{self.id}".')
        if not (row or self.name):
            raise ConfigError(f'No row has the id "{self.id}".{suggest(self.id, [row.id for row in rows])}')
        try:
            text = content.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise ConfigError(
                f"{home}: save this file as UTF-8, so that it can be changed for you."
            ) from None
        yaml = YAML()
        yaml.Emitter, yaml.preserve_quotes, yaml.width = _Emitter, True, 1 << 20
        nested = re.search(r"^( *(?:- )?)\w+:.*\n( *)- ", text, re.MULTILINE)
        offset = max(len(nested[2]) - len(nested[1]), 0) if nested else 2
        yaml.indent(mapping=2, sequence=offset + 2, offset=offset)
        operations = yaml.load(text)
        preamble = ""
        if not operations:  # ruamel.yaml has nothing to hang the comments on.
            preamble = "".join(f"{line}\n" for line in text.splitlines() if line.lstrip().startswith("#"))
            operations = CommentedSeq()
        if not row:
            operations.append(CommentedMap(insert=_safe([{"id": self.id, "name": self.name}])))
        named = [entry for entry in _entries(operations) if entry.get("id") == self.id]
        entries = [entry for entry in named if not row or is_for(row, entry, Origin(home))]
        below = [(entry, _take_lines_below(entry)) for entry in entries]
        for entry in entries:
            for keys in self.unset:
                _remove(entry, ("config", *keys))
        if self._changes():
            # An entry that may be meant for another plugin is left as it is.
            if not entries or (row and row.unsure and "for" not in entries[-1]):
                # Optional, as other commands run without the profile or the patch that adds the row.
                entries.append(CommentedMap(id=str(self.id), optional=True))
                operations.append(entries[-1])
                # Another patch may give the same id to other code.
                if row and row.name and row.origin.at("name").folder:
                    entries[-1]["for"] = _safe(plugin_of(row))
            _update(entries[-1], self._changes())
        for entry, lines in below:
            _put_lines_below(entry, lines)
        output = io.StringIO()
        yaml.dump(operations, output)
        newline = "\r\n" if b"\r\n" in content else "\n"
        return (preamble + output.getvalue()).replace("\n", newline).encode()

    def check_effect(self, before: Sequence[Row], after: Sequence[Row]) -> None:
        """Raise if a later patch or an option would undo the edit, or if it would reach another row."""
        old = {row.id: (row.config, row.disabled) for row in before}
        for row in after:
            if row.id != self.id:
                if old[row.id] != (row.config, row.disabled):
                    shared = f'"{row.id}" shares this with "{self.id}" through a YAML alias.'
                    raise row.origin.at("config").error(f"{shared} Change it in the file.")
                continue
            for keys in _unmet(self._changes(), {"config": row.config, "disabled": row.disabled}):
                raise ConfigError(
                    f'{".".join(map(str, keys))} of "{self.id}" is set by {row.origin.at(*keys)},'
                    " which comes after the home patch. Change it there."
                )

    def _changes(self) -> dict[str, object]:
        changes = {"disabled": self.disabled, "config": self.config or None}
        return {key: value for key, value in changes.items() if value is not None}


class _Emitter(RoundTripEmitter):
    """Keeps the outer list at the margin. ruamel.yaml would indent its dashes as it does nested ones."""

    def expect_block_sequence_item(self, first: bool = False) -> None:
        nested = self.sequence_dash_offset, self.best_sequence_indent
        if len(self.indents) == 1:
            self.sequence_dash_offset, self.best_sequence_indent = 0, 2
        super().expect_block_sequence_item(first)
        self.sequence_dash_offset, self.best_sequence_indent = nested


def replace_file(path: Path, before: bytes, after: bytes) -> None:
    """Write all of it or nothing, through a link, and not over what someone else has saved meanwhile."""
    path = path.resolve()

    def check_and_keep_mode(draft: int) -> None:
        if (path.read_bytes() if path.exists() else b"") != before:
            raise ConfigError(f"{path} was changed by something else just now. Try again.")
        if path.exists():
            os.fchmod(draft, stat.S_IMODE(path.stat().st_mode))

    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, after, before_replace=check_and_keep_mode)
    except OSError as error:
        raise ConfigError(f"{path}: cannot save this file: {error.strerror}.") from None


def _entries(items: Any) -> Iterator[Any]:
    for item in items or ():
        yield item
        yield from _entries(item.get("insert") or item.get("rows"))


def _last_comment(node: Any) -> tuple[list[Any], int, str | None]:
    """Return where ruamel.yaml keeps what follows the last value, and that value if it is block text.

    After block text, what follows starts on the next line. After any other value, it starts beside it.
    """
    key = list(node)[-1] if isinstance(node, dict) else len(node) - 1
    last = node[key]
    if isinstance(last, CommentedMap | CommentedSeq) and last and not last.fa.flow_style():
        return _last_comment(last)
    block = last if isinstance(last, LiteralScalarString | FoldedScalarString) else None
    return node.ca.items.setdefault(key, [None] * 4), 2 if isinstance(node, dict) else 0, block


def _take_lines_below(entry: Any) -> str:
    """They are about the next entry, so they must not go with this one's last key, nor precede a new one."""
    comments, place, block = _last_comment(entry)
    if not (token := comments[place]):
        return ""
    beside, _, lines = (token.value if block is None else f"\n{token.value}").partition("\n")
    token.value = f"{beside}\n"
    comments[place] = token if beside else None
    return str(lines)


def _put_lines_below(entry: Any, lines: str) -> None:
    comments, place, block = _last_comment(entry)
    if block is not None:  # They must not become part of the text, as blank ones would after `|+`.
        lines = re.sub(r"(?m)^ +", "", lines if block.removesuffix("\n")[-1:].strip() else lines.lstrip())
    if lines:
        comments[place] = comments[place] or CommentToken("\n" if block is None else "", CommentMark(0))
        comments[place].value += lines


def _update(target: Any, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, Mapping):
            if not isinstance(target.get(key), Mapping):
                target[_safe(key)] = CommentedMap()
            _update(target[key], value)
        elif key not in target or repr(target[key]) != repr(value):
            target[_safe(key)] = _safe(value)


def _safe(value: Any) -> Any:
    """Have text with unusual characters written with escapes, as other styles fold some of them away."""
    if isinstance(value, Mapping):
        return CommentedMap((_safe(key), _safe(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return CommentedSeq(map(_safe, value))
    return DoubleQuotedScalarString(value) if isinstance(value, str) and not value.isprintable() else value


def _remove(target: Any, keys: Keys) -> None:
    """Take a key out, and the mappings around it that this leaves empty."""
    if isinstance(target, dict) and keys[0] in target:
        if keys[1:]:
            _remove(target[keys[0]], keys[1:])
        if not keys[1:] or target[keys[0]] == {}:
            del target[keys[0]]


def _unmet(wanted: Any, actual: Any, keys: Keys = ()) -> Iterator[Keys]:
    if isinstance(wanted, Mapping) and isinstance(actual, Mapping):
        for key, value in wanted.items():
            yield from _unmet(value, actual.get(key, ...), (*keys, key))
    elif (list(wanted) if isinstance(wanted, tuple) else wanted) != actual:
        yield keys
