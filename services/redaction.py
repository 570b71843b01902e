"""Hides the secrets in a row's config, for showing it to people."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from snaffle.services.credentials import MASK, looks_secret

_ONLY_A_VARIABLE = re.compile(r"(?:(?:Bearer|Basic) )?\$\{\w+\}")
_URL_USER = re.compile(r"(?<=://)(?:([^/@:\s]*:)((?!\d+/)\S+)|([^/@:\s]{20,}))(?=@)")
_SETTING = re.compile(
    r"""(?<![\w.-])(--[\w-]+(?= [^-])|[\w.-]+(?=[=:]))(=|:? )"""
    r"""((?:Bearer |Basic )?(?:"[^"]*"|'[^']*'|[^\s&;]+))"""
)
_KEY_SHAPES = re.compile(
    r"(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<![\w-])(?:(?:[sr]k|xox\w|glpat|gh\w|hf)[_-]|AKIA|AIza)[\w-]{16,}"
)
_RUN = re.compile(r"[\w+=-]{20,}", re.ASCII)
_DEFAULT = re.compile(r"\$\{(\w+):-[^{}]*\}")


def redacted(value: Any, secret: bool = False) -> Any:
    """Return `value` with `MASK` for what looks like a key, or is under a name that suggests a secret."""
    if isinstance(value, Mapping):
        named = looks_secret(str(value.get("name", "")))  # As in [{name: API_KEY, value: ...}].
        return {
            key: redacted(item, secret or _names_secret(key, item) or (named and key == "value"))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        after_option = [False, *(str(item).startswith("-") and looks_secret(str(item)) for item in value)]
        return [redacted(item, secret or hidden) for item, hidden in zip(value, after_option, strict=False)]
    if value is None or isinstance(value, bool):
        return value
    if secret:
        return _hidden(str(value))
    if not isinstance(value, str):
        return value
    text = _DEFAULT.sub(lambda m: f"${{{m[1]}:-{MASK}}}" if looks_secret(m[1]) else m[0], str(value))
    text = _URL_USER.sub(lambda m: (m[1] or "") + _hidden(m[2] or m[3]), text)
    return _RUN.sub(_unless_random, _KEY_SHAPES.sub(MASK, _SETTING.sub(_setting, text)))


def secrets_in(config: Any) -> set[str]:
    """Return what `redacted` hides, to mask it where it is quoted. Short ones would garble other text."""

    def compare(value: Any, shown: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            value, shown = list(value.values()), list(shown.values())
        if isinstance(value, list | tuple):
            for pair in zip(value, shown, strict=True):
                yield from compare(*pair)
        elif value != shown:
            found = re.fullmatch("(.*?)".join(map(re.escape, shown.split(MASK))), str(value), re.DOTALL)
            yield from found.groups() if found else ()

    hidden = (text.strip("\"'").removeprefix("Bearer ") for text in compare(config, redacted(config)))
    return {text for text in hidden if len(text) >= 8}


def _unless_random(run: re.Match[str]) -> str:
    """Names and versions come in short parts. A key has a long one, of both letters and digits."""
    parts = re.findall(r"[A-Za-z0-9]{20,}", run[0])
    return run[0] if all(part.isalpha() or part.isdigit() for part in parts) else MASK


def _names_secret(key: object, value: object) -> bool:
    """`tokens: [...]` holds secrets, and `max_tokens: 100` does not."""
    return looks_secret(str(key)) or (not isinstance(value, int) and looks_secret(str(key).removesuffix("s")))


def _setting(match: re.Match[str]) -> str:
    name, sign, value = match.groups()
    return name + sign + (_hidden(value) if looks_secret(name) else value)


def _hidden(text: str) -> str:
    return text if _ONLY_A_VARIABLE.fullmatch(text) else MASK
