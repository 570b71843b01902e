"""A model's own chat template. Snaffle renders it, as mistral.rs's binding drops the history's calls."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.sandbox import ImmutableSandboxedEnvironment

from snaffle.plugins.models.local import gguf

_TRAINING_TAG = re.compile(r"(\{%-?)\s*(?:end)?generation\s*(-?%\})")
_GGUF_CONTROL_TOKEN = 3


class Template:
    """Turns messages and tools into the text that one model was trained on. It runs in Jinja's sandbox."""

    def __init__(self, source: str, variables: Mapping[str, str] = {}, controls: Iterable[str] = ()) -> None:
        """`variables` name tokens such as `bos_token`. `controls` are the tokens that no message may hold."""
        self.source = source
        self._controls = re.compile("|".join(re.escape(each) for each in controls if each[1:]) or "(?!)")
        # These are the options and helpers that transformers gives a template.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": lambda form: time.strftime(form), **variables}
        try:
            self._compiled = jinja.from_string(_TRAINING_TAG.sub(r"\1 set _ = 0 \2", source), helpers)
        except jinja2.TemplateError as error:
            raise ValueError(f"its chat template cannot be read: {error}") from None

    @classmethod
    def of(cls, model: Path) -> "Template":
        """Read the template of a folder of weights or of a GGUF file. Raises `ValueError`."""
        source, variables, controls = _from_folder(model) if model.is_dir() else _from_gguf(model)
        if not source:
            raise ValueError("it has no chat template. Choose a model that is tuned for chat.")
        return cls(source, variables, controls)

    def render(self, messages: list[Any], tools: list[Any], *, thinking: bool = False) -> str:
        """Return the prompt for the next reply. Raises `ValueError` if the template refuses the messages."""
        try:
            return self._compiled.render(
                messages=self._defused(messages),
                tools=self._defused(tools) or None,
                add_generation_prompt=True,
                enable_thinking=thinking,
            )
        except Exception as error:  # A template is a program, and can fail as any other.
            raise ValueError(f"its chat template refuses the conversation: {error}") from None

    def _defused(self, value: Any) -> Any:
        """Split each control token with a zero-width space, or `<|im_end|>` in a file ends its message."""
        if isinstance(value, str):
            return self._controls.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", value)
        if isinstance(value, dict):
            return {self._defused(key): self._defused(each) for key, each in value.items()}
        return [self._defused(each) for each in value] if isinstance(value, list) else value


class _Tokenizer(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


def _from_folder(folder: Path) -> tuple[str | None, dict[str, str], list[str]]:
    def read(name: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(
                file.read_bytes() if (file := folder / name).exists() else "{}", type=kind
            )
        except msgspec.DecodeError as error:
            raise ValueError(f"cannot load {folder / name}: {error}.") from None

    config = read("tokenizer_config.json", dict) | read("chat_template.json", dict)
    source = config.get("chat_template")
    if (file := folder / "chat_template.jinja").exists():
        source = file.read_text("utf-8-sig")
    elif isinstance(source, list):
        source = {each["name"]: each["template"] for each in source}.get("default")
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    variables = {
        name: token["content"] if isinstance(token, dict) else token or "" for name, token in named.items()
    }
    added = read("tokenizer.json", _Tokenizer).added_tokens
    return source, variables, [token["content"] for token in added if token.get("special")]


def _from_gguf(file: Path) -> tuple[str | None, dict[str, str], list[str]]:
    found = gguf.metadata(file)
    tokens, kinds = found.get("tokenizer.ggml.tokens", []), found.get("tokenizer.ggml.token_type", [])
    numbers = {name: found.get(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    variables = {name: tokens[number] for name, number in numbers.items() if number is not None}
    controls = [token for token, kind in zip(tokens, kinds, strict=False) if kind == _GGUF_CONTROL_TOKEN]
    return found.get("tokenizer.chat_template"), variables, controls


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
