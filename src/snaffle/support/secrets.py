"""Tells which values in the environment and in config are secrets, by their names and their shapes."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from snaffle.support.masking import MASK, SHORTEST

_SECRET_NAME = re.compile(
    r"(?i)((^|[_-])(key|pass|pat|auth|cookie|credentials?|passcode|pw)|[_-]pwd|(api|access|private|secret)key"
    r"|token|secret|passw(or)?d|passphrase|authorization)$|secret[_-]key[_-]base"
)
_SURELY_SECRET_NAME = re.compile(
    r"(?i)pass|pw|secret|token|authorization|(api|access|private|signing|encryption|master).?key"
)
_WORD = re.compile(r"[a-z_]{,15}")
_WORDS = re.compile(r"(?:(?:[A-Z][a-z]{1,15}+|[a-z]{2,15}+|[A-Z]{2,15}+)[_.:/# -]?){1,5}\d{,2}")
_URL_PASSWORD = re.compile(r"://[^/@:\s]*:([^/@\s]+)@")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^{}]*))?\}")
_CAPITAL = re.compile(r"(?<=[a-z])(?=[A-Z])")
_PASSWORD_NAME = re.compile(
    r"(?i)^(pwd|pin)$|(passw(or)?d|passphrase)[_-](?!file|path|env|var|command|field)"
)
_BARE_LOGIN = re.compile(r"^([\w.-]+:)(?!//)(\S+)(?=@(?:tcp|unix)\()")
_SCHEME = re.compile(r"^(?:Bearer|Basic|Token) +")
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


@functools.lru_cache(maxsize=1024)
def looks_secret(name: str) -> bool:
    """Say whether a variable, header or config key of this name is likely to hold a secret."""
    return _SECRET_NAME.search(name) is not None


def is_ordinary(name: str, value: str) -> bool:
    """Say whether a value is a word or a path although its name looks secret, as in `SORT_KEY=createdAt`."""
    if _WORD.fullmatch(value) or (value.startswith("/") and os.path.exists(value)):
        return True
    return not _SURELY_SECRET_NAME.search(name) and _WORDS.fullmatch(value) is not None


def url_password(value: str) -> str:
    """Return the password of the first URL in `value` that has one, as it is written."""
    return found[1] if "@" in value and (found := _URL_PASSWORD.search(value)) else ""


def secrets_in_environment() -> set[str]:
    """Return the values of variables whose names look secret, and the passwords in URLs."""
    found = set()
    for name, value in os.environ.items():
        if looks_secret(name) and not is_ordinary(name, value.strip()):
            found |= {value.strip(), _SCHEME.sub("", value.strip())}
        if not is_ordinary("password", password := url_password(value)):
            found |= {password, unquote(password)}
    return {secret for secret in found if len(secret) >= SHORTEST}


def secrets_in_config(config: Any, *, suspects: bool = False) -> set[str]:
    """Return the secrets in a config, with each `${VAR}` read from the environment.

    With `suspects`, that is all that `redacted` hides. Without, it leaves out ordinary words, and random
    text under an ordinary name: that may be a commit or a document's id, which the model has to see.
    """

    def hidden(name: str, value: Any, shown: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, item in value.items():
                yield from hidden(f"{name} {key} {value.get('name', '')}", item, shown[key])
        elif isinstance(value, list | tuple):
            for before, item, shown_item in zip(["", *value], value, shown, strict=False):
                yield from hidden(f"{name} {before if isinstance(before, str) else ''}", item, shown_item)
        elif isinstance(shown, str) and value != shown:
            parts = re.fullmatch("(.*?)".join(map(re.escape, shown.split(MASK))), str(value), re.DOTALL)
            label = "password" if _URL_USER.search(shown) else f"{name} {shown.replace(MASK, '')}"
            for part in parts.groups() if parts else ():
                secret = _SCHEME.sub("", part.strip().strip("\"'"))
                if suspects or not is_ordinary(label, secret):
                    yield from (secret, unquote(secret))

    config = _expanded(config)
    return {text for text in hidden("", config, redacted(config, suspects=suspects)) if len(text) >= SHORTEST}


def _expanded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _expanded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_expanded(item) for item in value]
    if isinstance(value, str):
        return _VARIABLE.sub(lambda found: os.environ.get(found[1]) or found[2] or "", value)
    return value


def redacted(value: Any, secret: bool = False, *, suspects: bool = True) -> Any:
    """Return a config with `MASK` for what looks like a key, or is under a name that suggests a secret.

    With `suspects`, any long run of random letters and digits is taken for a key.

    >>> redacted({"url": "postgres://me:hunter2@db", "token": "${TOKEN}"})
    {'url': 'postgres://me:[secret]@db', 'token': '${TOKEN}'}
    """
    within = functools.partial(redacted, suspects=suspects)
    if isinstance(value, Mapping):
        named = looks_secret(str(value.get("name", "")))  # As in [{name: API_KEY, value: ...}].
        return {
            key: within(item, secret or _names_secret(key, item) or (named and key == "value"))
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        after_option = [False, *(str(item).startswith("-") and looks_secret(str(item)) for item in value)]
        return [within(item, secret or hidden) for item, hidden in zip(value, after_option, strict=False)]
    if value is None or isinstance(value, bool):
        return value
    if secret:
        return _hidden(str(value))
    if not isinstance(value, str):
        return value
    text = _DEFAULT.sub(lambda m: f"${{{m[1]}:-{MASK}}}" if looks_secret(m[1]) else m[0], str(value))
    text = _URL_USER.sub(lambda m: (m[1] or "") + _hidden(m[2] or m[3]), text)
    text = _BARE_LOGIN.sub(lambda m: m[1] + _hidden(m[2]), text)
    text = _KEY_SHAPES.sub(MASK, _SETTING.sub(_setting, text))
    return _RUN.sub(_unless_random, text) if suspects else text


def _unless_random(run: re.Match[str]) -> str:
    """Names and versions come in short parts. A key has a long one, of both letters and digits."""
    parts = re.findall(r"[A-Za-z0-9]{20,}", run[0])
    return run[0] if all(part.isalpha() or part.isdigit() for part in parts) else MASK


def _names_secret(key: object, value: object) -> bool:
    """`tokens: [...]` holds secrets, and `max_tokens: 100` does not."""
    name = _CAPITAL.sub("_", str(key)).replace(".", "_").rstrip("0123456789_")
    if looks_secret(name) or isinstance(value, int):
        return looks_secret(name)
    return looks_secret(name.removesuffix("s")) or _PASSWORD_NAME.search(name) is not None


def _setting(match: re.Match[str]) -> str:
    name, sign, value = match.groups()
    return name + sign + (_hidden(value) if _names_secret(name, value) else value)


def _hidden(text: str) -> str:
    return text if _ONLY_A_VARIABLE.fullmatch(text) else MASK
