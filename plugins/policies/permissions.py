"""The user's allow, ask and deny rules, by tool and argument. Deny beats ask, which beats allow."""

import functools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import attrs
import msgspec

from snaffle.kernel import ConfigError, Context, suggest
from snaffle.services.host import Notice
from snaffle.services.tools import Allow, Ask, Call, Deny, Match, PreExecute, Tools

_MAIN = ""
"""Stands for the argument that `tool(pattern)` is about."""
_SHORT_FORM = re.compile(r"([\w*?-]+)\s*(?:\((.+)\))?", re.DOTALL | re.ASCII)


@attrs.frozen
class Rule:
    tool: str
    """A name, or a glob."""
    arguments: dict[str, str | int | float | bool] = attrs.Factory(dict)
    """A pattern for each. All of them have to match."""

    def __str__(self) -> str:
        parts = [f"{name}: {pattern}" if name else pattern for name, pattern in _patterns(self).items()]
        return f"{self.tool}({', '.join(parts)})" if parts else self.tool


def _read(rule: str | Rule) -> Rule:
    text = rule if isinstance(rule, str) else rule.tool
    found = _SHORT_FORM.fullmatch(text.strip())
    if not found or (found[2] and isinstance(rule, Rule)):
        raise ValueError(
            f'"{text}" is not a rule. Write a tool\'s name, such as read or "mcp_*", or a name and a pattern,'
            ' such as "bash(git status *)".'
        )
    if isinstance(rule, Rule):
        return Rule(found[1], rule.arguments)
    return Rule(found[1], {_MAIN: found[2].strip()} if found[2] else {})


def _readable(_: object, __: object, rules: Sequence[str | Rule]) -> None:
    for rule in rules:
        _read(rule)


@attrs.frozen
class Config:
    allow: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)
    """Calls that need not ask, of those that do so by default."""
    ask: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)
    deny: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)


def apply(ctx: Context, config: Config) -> None:
    groups = [[_read(rule) for rule in rules] for rules in (config.allow, config.ask, config.deny)]

    @functools.cache
    def rules_for(name: str) -> list[list[Rule]]:
        allow, *limits = groups
        for typo in {rule.tool for rules in limits for rule in rules if _is_typo(ctx, rule.tool, name)}:
            ctx.emit(
                Notice(f'A rule names "{typo}", and there is no such tool. Did you mean "{name}"?', "warning")
            )
        # "Bash" or "read-file" may deny what it plainly means, but only the exact name allows.
        loose = [[rule for rule in rules if _loosely(name, rule.tool)] for rules in limits]
        return [[rule for rule in allow if fnmatchcase(name, rule.tool)], *loose]

    if any(groups):
        ctx.on(PreExecute, lambda event: _decide(event.call, *rules_for(event.call.name)))


def _is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def _loosely(name: str, pattern: str) -> bool:
    return fnmatchcase(*(text.lower().replace("-", "_") for text in (name, pattern)))


def _is_typo(ctx: Context, named: str, name: str) -> bool:
    import difflib

    if _is_glob(named) or not difflib.get_close_matches(named, [name], cutoff=0.75):
        return False
    return not any(_loosely(listing.tool.name, named) for listing in ctx.kernel.get(Tools).list())


def _decide(call: Call, allow: list[Rule], ask: list[Rule], deny: list[Rule]) -> Allow | Ask | Deny | None:
    denials = [(rule, _match_rule(call, rule)) for rule in deny]
    for rule, match in denials:
        if match in ("all", "some"):
            return Deny(f'The rule "{rule}" denies it.')
    for rule, match in denials:
        if match != "none":
            return Ask(f'It is not clear whether the deny rule "{rule}" applies.')
    if asking := [rule for rule in ask if _match_rule(call, rule) != "none"]:
        rule = max(asking, key=lambda rule: len(rule.arguments))
        # A pattern may match one part of a command, and says nothing of the others.
        return Ask(
            f'The rule "{rule}" asks.', covers=None if rule.arguments else f"every call of {call.name}"
        )
    for rule in allow:
        if _match_rule(call, rule) == "all":
            return Allow(f'The rule "{rule}" allows it.')
    # Rules about one argument cover it together: `git add *` and `git commit *`, a command with both.
    pooled: dict[str, list[str]] = {}
    for rule in allow:
        if len(patterns := _resolved(call, rule) or {}) == 1:
            [(name, pattern)] = patterns.items()
            pooled.setdefault(name, []).append(pattern)
    if any(len(each) > 1 and _match(call, name, each) == "all" for name, each in pooled.items()):
        return Allow("Several rules allow it together.")
    return None


def _match_rule(call: Call, rule: Rule) -> Match:
    if (patterns := _resolved(call, rule)) is None:
        return "none"
    matches = {_match(call, name, [pattern]) for name, pattern in patterns.items()}
    weakest_first: tuple[Match, ...] = ("none", "unsure", "some")
    return next((match for match in weakest_first if match in matches), "all")


def _resolved(call: Call, rule: Rule) -> dict[str, str] | None:
    """Return the rule's patterns by argument, or None if it is for several tools and not this one."""
    assert call.tool
    schema = call.tool.parameters
    known = list(schema.get("properties", ()))
    main = next(iter([*call.tool.matchers, *known]), _MAIN)
    patterns = {name or main: pattern for name, pattern in _patterns(rule).items()}
    for name in patterns:
        if name == _MAIN or (name not in known and not schema.get("additionalProperties", not known)):
            if _is_glob(rule.tool):
                return None
            # A deny rule with a typo would otherwise let everything through.
            raise ConfigError(
                f'The rule "{rule}" names an argument that {call.name} does not have.{suggest(name, known)}'
            )
    return patterns


def _match(call: Call, name: str, patterns: Sequence[str]) -> Match:
    assert call.tool
    if matcher := call.tool.matchers.get(name):
        match = matcher(call, patterns)
        return match if match in ("all", "some", "none") else "unsure"
    described = call.tool.parameters.get("properties", {}).get(name)
    value = call.arguments.get(name, described.get("default") if isinstance(described, dict) else None)
    if value is None:
        return "none"
    items = value if isinstance(value, list) else [value]
    hits = [
        any(fnmatchcase(text, pattern) or text == pattern for pattern in patterns)
        for text in map(_text, items)
    ]
    return "none" if not any(hits) else "all" if all(hits) else "some"


def _patterns(rule: Rule) -> dict[str, str]:
    return {name: _text(pattern) for name, pattern in rule.arguments.items()}


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
