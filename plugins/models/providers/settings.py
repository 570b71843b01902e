"""What config can say of a provider, and the providers that are built in."""

import re
from collections.abc import Iterable
from typing import Any, Literal
from urllib.parse import urlsplit

import attrs

from snaffle.services.model_settings import ModelSettings


def url_fault(url: str) -> str | None:
    """Say what is wrong with a base URL, without quoting it: it may hold a password."""
    try:
        parts = urlsplit(url.strip())
        labels = (parts.hostname or "").removesuffix(".").split(".")
        if (
            parts.scheme in ("http", "https")
            and all(0 < len(label) < 64 for label in labels)
            and parts.port != 0
        ):
            return None if re.fullmatch(r"[!-~]+", url.strip()) else "must be ASCII, with no spaces"
    except ValueError:
        pass
    return "must start with http:// or https:// and name a host, as in http://HOST:PORT/v1"


def _url(settings: object, field: "attrs.Attribute[Any]", url: str | None) -> None:
    if url is not None and (fault := url_fault(url)):
        raise ValueError(f"the base URL {fault}")


def _variable(settings: object, field: "attrs.Attribute[Any]", name: str | None) -> None:
    if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("api_key_env is the name of a variable, such as MY_API_KEY, and not a key")


def _headers(settings: object, field: "attrs.Attribute[Any]", headers: dict[str, str]) -> None:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("a header's name is one word, such as X-Title")
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise ValueError(f'the header "{name}" must be one line of ASCII text')


def _windows(settings: object, field: "attrs.Attribute[Any]", windows: dict[str, int]) -> None:
    for model, tokens in windows.items():
        if tokens <= 0:
            raise ValueError(f'the context window of "{model}" must be over 0')


def _setting_names(settings: object, field: "attrs.Attribute[Any]", names: Iterable[str] | None) -> None:
    known = (*ModelSettings.__struct_fields__, "output_schema", "documents")
    for name in names or ():
        if name not in known:
            raise ValueError(f'"{name}" is not one of {", ".join(known)}')


_positive = attrs.validators.gt(0)


@attrs.frozen
class Settings:
    """A field left as None keeps the built-in provider's value."""

    api: Literal["chat", "responses", "messages"] | None = None
    base_url: str | None = attrs.field(default=None, validator=_url, repr=False)
    api_key_env: str | None = attrs.field(default=None, validator=_variable)
    """Naming the variable makes the key required. Otherwise `NAME_API_KEY` is sent if it is set."""
    default_model: str | None = None
    context_window: int | None = attrs.field(default=None, validator=attrs.validators.optional(_positive))
    context_windows: dict[str, int] = attrs.field(factory=dict, validator=_windows)
    """By a model's name, or a glob of names. The first that matches goes over `context_window`."""
    headers: dict[str, str] = attrs.field(factory=dict, validator=_headers, repr=False)
    body: dict[str, Any] = attrs.field(factory=dict)
    needs_reasoning: bool | None = None
    structured_output: bool | None = None
    """The server holds a reply to a JSON Schema, also in a request that has tools."""
    plain_schemas: bool | None = None
    """Tools' schemas keep only the most common keywords. As None, that depends on the model's name."""
    refuses: list[str] | None = attrs.field(default=None, validator=_setting_names)
    """What the server does not take: model settings by name, `output_schema` or `documents`."""
    renames: dict[str, str] = attrs.field(factory=dict, validator=_setting_names)
    """What a chat-completions server calls a model setting, where that is not the usual name."""
    connect_timeout: float = attrs.field(default=15, validator=_positive)
    idle_timeout: float = attrs.field(default=300, validator=_positive)

    def over(self, base: "Settings") -> "Settings":
        """Return `base` with what is given here in place of its own."""
        fields = attrs.asdict(self, recurse=False)
        fields |= {"body": base.body | self.body, "renames": base.renames | self.renames}
        return attrs.evolve(base, **{name: value for name, value in fields.items() if value is not None})


BUILT_IN = {
    "deepseek": Settings(
        base_url="https://api.deepseek.com",
        api_key_env="DEEPSEEK_API_KEY",
        default_model="deepseek-flash",
        context_window=1_048_576,
        needs_reasoning=True,
        refuses=["output_schema", "documents"],
    ),
    "openai": Settings(
        api="responses",
        base_url="https://api.openai.com/v1",
        api_key_env="OPENAI_API_KEY",
        default_model="gpt-6.2-sol",
        context_window=272_000,  # More fits, at twice the price.
        structured_output=True,
    ),
    "anthropic": Settings(
        api="messages",
        base_url="https://api.anthropic.com",
        api_key_env="ANTHROPIC_API_KEY",
        default_model="claude-sonnet-5-6",
        context_window=1_000_000,
        structured_output=True,
    ),
    "ollama": Settings(base_url="http://localhost:11434/v1", refuses=["documents"]),
    "compatible": Settings(),
}

MORE_BUILT_IN = {
    "gemini": Settings(
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        api_key_env="GEMINI_API_KEY",
        plain_schemas=True,
    ),
    "openrouter": Settings(base_url="https://openrouter.ai/api/v1", api_key_env="OPENROUTER_API_KEY"),
    "azure-openai": Settings(api="responses", api_key_env="AZURE_OPENAI_API_KEY", structured_output=True),
    "moonshot": Settings(
        base_url="https://api.moonshot.ai/v1",
        api_key_env="MOONSHOT_API_KEY",
        needs_reasoning=True,
        plain_schemas=True,
        refuses=["documents"],
        renames={"max_tokens": "max_completion_tokens"},
    ),
    "qwen": Settings(
        base_url="https://dashscope-intl.aliyuncs.com/compatible-mode/v1", api_key_env="DASHSCOPE_API_KEY"
    ),
    "groq": Settings(
        base_url="https://api.groq.com/openai/v1",
        api_key_env="GROQ_API_KEY",
        refuses=["documents"],
        renames={"max_tokens": "max_completion_tokens"},
    ),
    "mistral": Settings(
        base_url="https://api.mistral.ai/v1",
        api_key_env="MISTRAL_API_KEY",
        body={"stream_options": None},
        renames={"seed": "random_seed"},
    ),
}
"""These have no default model and come after those in config, so none is ever chosen unasked."""


def settings_for(name: str, given: Settings) -> Settings:
    """Return a provider's settings: what config gives, over what is built in under that name."""
    base = BUILT_IN.get(name) or MORE_BUILT_IN.get(name, Settings())
    if name in MORE_BUILT_IN and given.base_url:
        # A server of one's own that is called `qwen` needs no key, and must not get the service's.
        base = attrs.evolve(base, api_key_env=None)
    return given.over(base)
