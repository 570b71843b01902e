"""Words the rule that "always allow" offers for a call."""

import re

from snaffle.services.tools import Call

_ROUTINE = re.compile(
    r"(((uv|poetry) run |python3? -m )?(pytest|unittest|mypy|ruff (check|format))"
    r"|(npm|pnpm|yarn) (test|run [\w:-]+)|cargo (test|check|clippy)|git status|ls|tsc)(?= |$)"
)
"""Commands that do the same kind of thing whatever follows. `python *` or `git *` would allow anything."""
_SITE = re.compile(r"https?://[\w.-]+(:\d+)?(?=[/?#]|$)", re.ASCII)
_LITERAL = re.compile(r"[\w ./:=@,+'\"-]{1,200}", re.ASCII)
"""Text that means only itself, in a pattern, in a patch and in a shell."""


def candidates(call: Call) -> list[str]:
    """Return the rules that might be offered, the widest first. The caller checks which covers the call."""
    assert call.tool
    if not (name := next(iter(call.tool.matchers), None)):
        return [call.name]
    value = call.arguments.get(name)
    if not isinstance(value, str) or not (value := value.strip()):
        return []
    if name == "url":
        return [f"{call.name}({site[0]})"] if (site := _SITE.match(value)) else []
    patterns = [f"{found[0]} *"] if name == "command" and (found := _ROUTINE.match(value)) else []
    if _LITERAL.fullmatch(value):
        patterns.append(value)
    return [f"{call.name}({pattern})" for pattern in patterns]
