"""Applies patches to a profile's rows. Nothing here imports or runs a plugin."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from snaffle.kernel import FieldError, suggest
from snaffle.kernel.tree.rows import Origin, Patch, Row
from snaffle.kernel.tree.variables import expand

MAX_GROUP_DEPTH = 16

_ROW_KEYS = {
    "id": str,
    "name": str,
    "config": Mapping,
    "disabled": bool,
    "isolate": list[str],
    "process": bool | Mapping,
}
_NEW_ROW = {**_ROW_KEYS, "rows": list}
_CHANGE = {**_ROW_KEYS, "insert": list, "optional": bool, "for": str}
_EXAMPLE = '"- id: ROW" to change a row, or "- insert:" to add some'

Operation = tuple[dict[str, Any], Origin]


def merge(profile: Iterable[Row], patches: Iterable[Patch], home: Path | None = None) -> tuple[Row, ...]:
    """Return the rows in order, each group followed by the rows in it. `home` names the home patch."""
    rows: dict[str, Row] = {}
    for row in profile:
        _add(rows, row)
    waiting: list[Operation] = []
    for patch in patches:
        early, waiting = waiting, []
        if not isinstance(patch.operations, list | tuple):
            raise patch.origin.error(
                f"a patch is a list. Start each operation with a dash: {_EXAMPLE}."
                ' A plugin\'s own settings go under "config", in a row that names the plugin.'
            )
        for index, raw in enumerate(patch.operations):
            origin = patch.origin.at(index)
            _operate(rows, _checked(raw, origin, _CHANGE), origin, waiting)
        for operation, origin in early:
            _operate(rows, operation, origin, waiting)
            if origin.source == home and "for" not in operation and (changed := rows.get(operation["id"])):
                places = {origin.at("config", key) for key in operation.get("config", ())}
                rows[changed.id] = attrs.evolve(changed, unsure=changed.unsure | places)
    members: dict[str | None, list[Row]] = {}
    for row in rows.values():
        members.setdefault(row.group, []).append(row)
    return tuple(_in_order(members, None))


def enabled(rows: Iterable[Row]) -> list[Row]:
    """Return the rows that are neither disabled nor in a disabled group."""
    found: dict[str | None, Row] = {}
    for row in rows:
        if not row.disabled and (row.group is None or row.group in found):
            found[row.id] = row
    return list(found.values())


def plugin_of(row: Row) -> str:
    """Return the row's name as it can be written in any patch."""
    return _portable(row.name, row.origin)


def is_for(row: Row, operation: Mapping[str, Any], origin: Origin) -> bool:
    """Say whether an operation on this row's id is meant for the plugin that the row has."""
    return "for" not in operation or _portable(operation["for"], origin) == plugin_of(row)


def _portable(name: str, origin: Origin) -> str:
    spelling = _spelling(os.path.expanduser(name), origin)
    return os.path.realpath(spelling) if isinstance(spelling, Path) else name


def _in_order(members: dict[str | None, list[Row]], group: str | None) -> Iterator[Row]:
    for row in members.get(group, ()):
        yield row
        yield from _in_order(members, row.id)


def _operate(rows: dict[str, Row], fields: dict[str, Any], origin: Origin, waiting: list[Operation]) -> None:
    target = fields.get("id")
    if target is None:
        if fields.keys() != {"insert"}:
            raise origin.error(f'this operation has no "id", and is more than an insert. Write {_EXAMPLE}.')
    elif target in rows and is_for(rows[target], fields, origin):
        rows[target] = _changed(rows[target], fields, origin)
    elif fields.get("optional") or "for" in fields:
        waiting.append((fields, origin))
        return
    else:
        advice = ' To add a row, indent it under "- insert:", with its own dash.' if "name" in fields else ""
        raise origin.at("id").error(f'no row has the id "{target}".{advice}{suggest(target, rows)}')
    if "insert" in fields:
        if target is not None and rows[target].name:
            raise origin.error(f'"{target}" is not a group. To add rows beside it, leave "id" out.')
        _insert(rows, fields["insert"], origin.at("insert"), target)


def _insert(rows: dict[str, Row], entries: list[Any], place: Origin, group: str | None) -> None:
    for index, raw in enumerate(entries):
        origin = place.at(index)
        fields = _checked(raw, origin, _NEW_ROW)
        if "id" not in fields:
            raise origin.error('this row needs an "id", by which other patches can refer to it.')
        if ("name" in fields) == ("rows" in fields):
            raise origin.error('a row has either a "name", which says what to load, or "rows", as a group.')
        row = Row(fields["id"], fields.get("name", ""), group=group, origin=origin)
        _add(rows, _changed(row, fields, origin))
        _insert(rows, fields.get("rows", []), origin.at("rows"), row.id)


def _add(rows: dict[str, Row], row: Row) -> None:
    if (first := rows.get(row.id)) and first.spare_id and first.name != row.name:
        moved = attrs.evolve(first, id=first.spare_id, spare_id=None)
        others = [moved if each is first else each for each in rows.values()]
        rows.clear()
        for each in others:
            _add(rows, each)
    elif first:
        raise row.origin.at("id").error(
            f'the id "{row.id}" is taken ({first.origin}). Choose another, or change that row with'
            f' "- id: {row.id}" outside "insert".'
        )
    rows[row.id] = inner = row
    for _ in range(MAX_GROUP_DEPTH + 1):
        if inner.group is None:
            return
        inner = rows[inner.group]
    raise row.origin.error(f"groups can be nested at most {MAX_GROUP_DEPTH} deep.")


def _changed(row: Row, fields: dict[str, Any], origin: Origin) -> Row:
    changes = {key: fields[key] for key in _ROW_KEYS if key in fields and key != "id"}
    origins: dict[Hashable, Origin] = {key: origin.at(key) for key in changes}
    for key in ("name", "config", "process"):
        if key in changes and not row.name:
            raise origins[key].error(f'"{row.id}" is a group, so it has no {key}.')
    if isinstance(options := changes.get("process"), Mapping) or (options is True and row.process):
        # Options merge, so that a later patch cannot drop a sandbox by setting something else.
        new = {} if options is True else options
        merged, origins["process"] = _merged(row.process, row.origin.at("process"), new, origins["process"])
        changes["process"] = merged or True
    if "isolate" in changes:
        changes["isolate"] = tuple(changes["isolate"])
    if "name" in changes and _spelling(changes["name"], origin) != _spelling(row.name, row.origin):
        changes.setdefault("config", {})
        origins.setdefault("config", origin.at("config"))
    elif "config" in changes:
        changes["config"], origins["config"] = _merged(
            row.config, row.origin.at("config"), changes["config"], origins["config"]
        )
    return attrs.evolve(
        row, **changes, origin=attrs.evolve(row.origin, inner={**row.origin.inner, **origins})
    )


def _spelling(name: str, origin: Origin) -> object:
    """The same relative path in two folders is two names."""
    return (origin.at("name").folder or Path()) / name if "/" in name or name.endswith(".py") else name


def _merged(old: Any, old_origin: Origin, new: Any, new_origin: Origin) -> tuple[Any, Origin]:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new, new_origin
    values = dict(old)
    origins: dict[Hashable, Origin] = {key: old_origin.at(key) for key in old}
    for key, value in new.items():
        values[key], origins[key] = _merged(old.get(key), old_origin.at(key), value, new_origin.at(key))
    return values, attrs.evolve(new_origin, inner=origins)


def _checked(raw: Any, origin: Origin, kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Return an operation or a row with every key known, and every value of the right kind."""
    if not isinstance(raw, Mapping):
        raise origin.error(
            f"expected keys and values, such as {'id and name' if 'rows' in kinds else _EXAMPLE}."
        )
    fields = {}
    for key, value in raw.items():
        if (kind := kinds.get(key)) is None:
            removal = ' To take a row out, write "disabled: true".' if key in ("remove", "delete") else ""
            raise origin.at(key).error(f'unknown key "{key}".{removal or suggest(key, kinds)}')
        if value is None and kind in (Mapping, list):  # Everything under it is commented out.
            value = [] if kind is list else {}
        if key == "isolate" or not isinstance(value, kind):
            from snaffle.kernel import convert

            try:
                value = convert(expand(value, origin.at(key)), kind)
            except FieldError as error:
                raise origin.at(key, *error.keys).error(f"{key}: {error.problem}") from None
        if kind is str and not value.strip():
            raise origin.at(key).error(f"{key} cannot be empty.")
        fields[key] = value
    return fields
