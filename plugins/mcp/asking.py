"""Puts a server's questions (elicitation) to the user of the call that caused them."""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema_rs
from mcp import types

from snaffle.kernel import Context
from snaffle.services.questions import Question
from snaffle.services.tools import Call

ACCEPT, DECLINE, SKIP = "Accept", "Decline", "Skip"
TRIES = 3

_caller: contextvars.ContextVar[Call] = contextvars.ContextVar("caller")


class Asker:
    """One server's way to the user, through the `Question` event."""

    def __init__(self, ctx: Context, server: str, mask: Callable[[str], str]) -> None:
        self._ctx, self._server, self._mask = ctx, server, mask
        self._running: list[Call] = []

    @contextlib.contextmanager
    def during(self, call: Call) -> Iterator[None]:
        """Let the server ask this call's user until the block ends."""
        token = _caller.set(call)
        self._running.append(call)
        try:
            yield
        finally:
            self._running = [each for each in self._running if each is not call]
            _caller.reset(token)

    async def ask(self, text: str, options: tuple[str, ...]) -> str | None:
        """Return the answer to a sentence about the server, or None if there is nobody to ask."""
        # Before 2026, a question over stdio does not name its call, and one user must not get another's.
        calls = [each for each in self._running if each is _caller.get(None)] or self._running
        if not calls or any(each.agent is not calls[0].agent for each in calls):
            return None
        text = self._mask(f'The MCP server "{self._server}" {text}')
        answer = await self._ctx.serial(Question(calls[-1], text, tuple(map(self._mask, options))))
        return answer if isinstance(answer, str) else None

    async def agrees(self, text: str) -> bool | None:
        """Ask a question of yes or no. Return None if there is nobody to ask."""
        answer = await self.ask(text, (ACCEPT, DECLINE))
        return answer.strip().lower() in ("accept", "yes", "y") if answer else None

    async def elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """Answer the SDK's callback. A form is asked one field at a time, and a link is never opened."""
        if isinstance(params, types.ElicitRequestURLParams):
            return await self._confirm(f"asks you to open this link: {params.url}\n{params.message}", None)
        if not (fields := params.requested_schema.get("properties")):
            return await self._confirm(f"asks: {params.message}", {})
        content: dict[str, Any] = {}
        answered = False
        for name, schema in fields.items():
            field = _Field(name, schema, name in params.requested_schema.get("required", ()))
            problem = ""
            for _ in range(TRIES):
                answer = await self.ask(f"asks: {params.message}\n{problem}{field.label}", field.options)
                if answer is None or answer == DECLINE:
                    return types.ElicitResult(action="decline" if answer else "cancel")
                try:
                    content |= field.read(answer.strip())
                except ValueError as error:
                    problem = f"{error}\n"
                else:
                    answered = answered or bool(answer)
                    break
            else:
                return types.ElicitResult(action="cancel")
        # A user who only dismissed the questions has not agreed to their defaults.
        return (
            types.ElicitResult(action="accept", content=content)
            if answered
            else types.ElicitResult(action="cancel")
        )

    async def _confirm(self, text: str, content: dict[str, Any] | None) -> types.ElicitResult:
        if agreed := await self.agrees(text):
            return types.ElicitResult(action="accept", content=content)
        return types.ElicitResult(action="cancel" if agreed is None else "decline")


class _Field:
    """One field of a form, as a question in plain text."""

    def __init__(self, name: str, schema: dict[str, Any], required: bool) -> None:
        self._name, self._schema = name, schema
        self._optional = not required or "default" in schema
        self._several = schema.get("type") == "array"
        self._choices = _choices(schema.get("items", {}) if self._several else schema)
        words = [f"{schema.get('title') or name}:", schema.get("description")]
        words.append(self._several and "Separate several with commas.")
        words.append(
            "default" in schema and f"If skipped: {json.dumps(schema['default'], ensure_ascii=False)}."
        )
        self.label = " ".join(filter(None, words))
        self.options = (*self._choices, *([SKIP] if self._optional else []), DECLINE)

    def read(self, answer: str) -> dict[str, Any]:
        """Return what the answer adds to the form. Raises `ValueError` if it does not fit."""
        if answer in ("", SKIP) and answer not in self._choices:
            if not self._optional:
                raise ValueError("This one needs an answer.")
            return {self._name: self._schema["default"]} if "default" in self._schema else {}
        parts = answer.split(",") if self._several and answer not in self._choices else [answer]
        values = [self._value(part.strip()) for part in parts]
        value = values if self._several else values[0]
        try:
            jsonschema_rs.validator_for(self._schema, validate_formats=True, offline=True).validate(value)
        except jsonschema_rs.ValidationError as error:
            raise ValueError(f"{error.message}.") from None
        return {self._name: value}

    def _value(self, text: str) -> Any:
        if self._schema.get("type") in ("number", "integer", "boolean"):
            with contextlib.suppress(ValueError):
                return json.loads(text.lower())
        by_lower = {label.lower(): value for label, value in self._choices.items()}
        return self._choices.get(text, by_lower.get(text.lower(), text))


def _choices(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a field's values by the labels that the user sees."""
    if schema.get("type") == "boolean":
        return {"Yes": True, "No": False}
    if titled := schema.get("oneOf") or schema.get("anyOf"):
        return {str(each.get("title", each["const"])): each["const"] for each in titled if "const" in each}
    values = schema.get("enum", [])
    return dict(zip(map(str, schema.get("enumNames") or values), values, strict=False))
