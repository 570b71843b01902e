"""The user's allow, ask and deny rules, by tool and argument. Deny beats ask, which beats allow."""

import functools
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs
import msgspec

from snaffle.kernel import ConfigError, Context, suggest
from snaffle.kernel.tree import Tree
from snaffle.plugins.policies.safe_rules import candidates
from snaffle.services.agents import PreStep
from snaffle.services.approval import RuleOffer, RuleWanted
from snaffle.services.tools import Allow, Ask, Call, Deny, Match, PreExecute, ToolExpected, Tools

BUILT_IN = frozenset({
    "ask_user", "bash", "edit", "glob", "grep", "job_kill", "job_list", "job_output", "propose_plan",
    "read", "read_result", "skill", "subagent", "todo_write", "tool_search", "web_fetch", "write",
})  # fmt: skip
"""The default profile's tools. Rules may name them under any profile, since one home patch serves all."""

_MAIN = ""
"""Stands for the argument that `tool(pattern)` is about."""
_SHORT_FORM = re.compile(r"([\w*?-]+)\s*(?:\((.+)\))?", re.DOTALL | re.ASCII)


@attrs.frozen
class Rule:
    """The long form of a rule: `{tool: deploy, arguments: {env: "prod*"}}`."""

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
    """The config of the row `permissions`."""

    allow: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)
    """Calls that need not ask, of those that do so by default."""
    ask: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)
    deny: tuple[str | Rule, ...] = attrs.field(default=(), validator=_readable)
    later: tuple[str, ...] = ()
    """Tools that rules may name although they are not registered yet, such as an agent's own."""
    always: dict[str, tuple[str, ...]] = attrs.field(
        factory=dict, validator=attrs.validators.deep_mapping(attrs.validators.instance_of(str), _readable)
    )
    """By workspace, what "always allow" has saved. These also settle an ask rule that has no pattern."""


class _Names:
    """Checks that each rule names a tool, since a deny rule with a typo would let everything through.

    Tools are registered after this row has loaded, so the check comes before each step and each call.
    """

    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx = ctx
        known = [*BUILT_IN, *config.later]
        self._unseen = [
            (kind, rule)
            for kind in ("deny", "ask", "allow")
            for rule in map(_read, getattr(config, kind))
            if not (_is_glob(rule.tool) or _names_one(kind, rule, known))
        ]
        """A rule leaves this list for good once its tool is seen, so unloading the tool breaks nothing."""

    async def check(self) -> None:
        """Raise `ConfigError` for a rule whose tool is neither registered nor expected by some plugin."""
        doubtful = [each for each in self._unseen if not await self._ctx.serial(ToolExpected(each[1].tool))]
        if not (doubtful and (tools := self._ctx.find(Tools))):
            return
        names = [listing.tool.name for listing in tools.list()]
        self._unseen = [each for each in self._unseen if not _names_one(*each, names)]
        for kind, rule in doubtful:
            if (kind, rule) in self._unseen:
                raise ConfigError(
                    f'The {kind} rule "{rule}" names no tool.{suggest(rule.tool, names)} Correct it in the'
                    f' row "{self._ctx.name}". If the tool comes later, add `later: [{rule.tool}]` there.'
                )


def apply(ctx: Context, config: Config) -> None:
    """Answer `tools/pre-execute` by the rules, and let no turn go on under a rule that names no tool."""
    groups = [[_read(rule) for rule in rules] for rules in (config.allow, config.ask, config.deny)]
    names = _Names(ctx, config)

    @functools.cache
    def rules_for(name: str) -> list[list[Rule]]:
        allow, *limits = groups
        # "Bash" or "read-file" may deny what it plainly means, but only the exact name allows.
        loose = [[rule for rule in rules if _loosely(name, rule.tool)] for rules in limits]
        return [[rule for rule in allow if fnmatchcase(name, rule.tool)], *loose]

    async def decide(event: PreExecute) -> Allow | Ask | Deny | None:
        await names.check()
        call = event.call
        allow, ask, deny = rules_for(call.name)
        kept = map(_read, config.always.get(str(call.agent.workspace), ()) if call.agent else ())
        if covering := [rule for rule in kept if rule.tool == call.name and _match_rule(call, rule) == "all"]:
            allow, ask = covering, [rule for rule in ask if rule.arguments]
        return _decide(call, allow, ask, deny)

    def offer(event: RuleWanted) -> RuleOffer | None:
        call, tree = event.call, ctx.find(Tree)
        if not (call.agent and tree and tree.home_patch):
            return None
        allow, ask, deny = rules_for(call.name)
        own = _decide(call, allow, ask, deny)
        if not all(each.unless_allowed or each == own for each in event.asks):
            return None
        for text in candidates(call):
            verdict = _decide(call, [_read(text)], [rule for rule in ask if rule.arguments], deny)
            if isinstance(verdict, Allow) and call.trace.mask(text) == text:
                return RuleOffer(text, functools.partial(_save, tree, ctx.name, call.agent.workspace, text))
        return None

    ctx.on(RuleWanted, offer)
    if any(groups) or config.always:
        ctx.on(PreStep, lambda _: names.check())
        ctx.on(PreExecute, decide)


async def _save(tree: Tree, row: str, workspace: Path, rule: str) -> None:
    """Add to the rules that the files have now, as another process may have saved some."""
    config = next((each.config for each in tree.read() if each.id == row), {})
    rules = config.get("always", {}).get(str(workspace), ())
    await tree.edit(row, config={"always": {str(workspace): list(dict.fromkeys([*rules, rule]))}})


def _is_glob(name: str) -> bool:
    return "*" in name or "?" in name


def _loosely(name: str, pattern: str) -> bool:
    return fnmatchcase(*(text.lower().replace("-", "_") for text in (name, pattern)))


def _names_one(kind: str, rule: Rule, names: Sequence[str]) -> bool:
    return rule.tool in names or (kind != "allow" and any(_loosely(name, rule.tool) for name in names))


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
