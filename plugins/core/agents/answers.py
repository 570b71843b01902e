"""Typed answers. They wrap whichever `Loop` is loaded, so no loop needs to know of them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import attrs
import msgspec

from snaffle.kernel import ConfigError
from snaffle.services.agents import Agent, Reply
from snaffle.services.content import Text, ToolCall, text_of
from snaffle.services.llm import Llm
from snaffle.services.log import (
    Answered,
    AssistantMessage,
    EndReason,
    PromptSnapshot,
    Section,
    ToolCalled,
    ToolResult,
    ToolSchema,
)
from snaffle.services.loop import Loop, Turn
from snaffle.services.output import NoAnswer, Output, output_of
from snaffle.services.tools import Invalid, json_shape, shape_of
from snaffle.services.tools.schemas import read_json

SOURCE = "output"

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.DOTALL)
_OWN_REFERENCE = re.compile(rb'(?<!\\)("\$ref":"#)(?!/\$defs/|/definitions/)(?=[/"])')


class Form:
    """What one run's answer must look like, and how the model is asked for it."""

    def __init__(self, output: Any, llm: Llm) -> None:
        self.output: Output = output if isinstance(output, Output) else cast(Any, output_of(output))
        form = self.output.form
        try:
            self.shape = json_shape(form) if isinstance(form, dict) else shape_of(form)
        except (TypeError, ValueError, NameError, RecursionError) as error:
            raise ConfigError(f"This output cannot be asked for: {error}") from None
        schema = self.shape.schema
        self._boxed = schema.get("type") != "object" or "properties" not in schema
        self._schema = _boxed(schema) if self._boxed else schema
        self._llm = llm
        self.tool: str | None = None
        """The name of the tool through which the latest step may answer, if it has one."""

    def offer(self, prompt: PromptSnapshot) -> PromptSnapshot:
        """Add the schema to a step's prompt: as structured output where the model has that, or as a tool."""
        provider, model = self._llm.provider(prompt.model), prompt.model.partition("/")[2]
        if self.output.native and provider.native_output(model, self._schema):
            self.tool = None
            return msgspec.structs.replace(prompt, output_schema=self._schema)
        self.tool = "final_answer"
        while any(schema.name == self.tool for schema in prompt.tools):
            self.tool += "_"
        tool = ToolSchema(self.tool, "Give your final answer. This ends your turn.", self._schema, SOURCE)
        section = Section(SOURCE, f"When you are done, give your answer by calling {self.tool}.", SOURCE)
        return msgspec.structs.replace(
            prompt, sections=(*prompt.sections, section), tools=(*prompt.tools, tool)
        )

    def read(self, text: str) -> str:
        """Return the JSON of the answer that the model wrote, or raise `Invalid`."""
        if fenced := _FENCED.fullmatch(text.strip()):
            text = fenced[1]
        json = msgspec.json.encode(read_json(text, self._meant)).decode()
        self.shape.parse(json)
        return json

    def typed(self, reply: Reply[Any]) -> Reply[Any]:
        """Give a reply its `output`. That is read from its text, so a repeated reply has the same one."""
        if reply.reason != "completed":
            return reply.without_output()
        try:
            return attrs.evolve(reply, output=self.shape.parse(reply.text))
        except (Invalid, ValueError, RecursionError):
            raise NoAnswer(
                "The turn's reply is not of the type asked for. A tool or a plugin ended the turn,"
                " or its key was first run with another output."
            ) from None

    def _meant(self, value: Any) -> Any:
        boxed = self._boxed and isinstance(value, dict) and list(value) == ["value"]
        return self.shape.convert(value["value"] if boxed else value)


def _boxed(schema: dict[str, Any]) -> dict[str, Any]:
    """Providers take only an object at the top, so any other answer goes in one, under `value`."""
    inner = msgspec.json.decode(_OWN_REFERENCE.sub(rb"\1/properties/value", msgspec.json.encode(schema)))
    top = {word: inner.pop(word) for word in ("$schema", "$defs", "definitions") if word in inner}
    box = {"properties": {"value": inner}, "required": ["value"], "additionalProperties": False}
    return {"type": "object", **box, **top}


class AnsweringLoop(msgspec.Struct, frozen=True):
    """A `Loop` that runs another until the model has given a valid answer."""

    _loop: Loop
    _form: Form
    _mask: Callable[[str], str]

    @property
    def max_steps(self) -> int:
        """That of the wrapped loop."""
        return self._loop.max_steps

    async def run(self, turn: Turn) -> None:
        """Log the answer, or raise `NoAnswer` once the retries are used up."""
        watched = _WatchedTurn(turn, self._form, self._mask)
        while True:
            await self._loop.run(watched)
            if watched.settle():
                return


class _WatchedTurn(msgspec.Struct):
    """The `Turn` of the wrapped loop. It answers calls of the answer tool, which that loop never sees."""

    _turn: Turn
    _form: Form
    _mask: Callable[[str], str]
    _last: AssistantMessage | None = None
    _answer: str | None = None
    """The JSON of the valid answer that the latest reply gave through the tool."""
    _refused: int = 0

    @property
    def agent(self) -> Agent:
        return self._turn.agent

    async def ask_model(self) -> AssistantMessage:
        while True:
            self._answer = None
            self._last = message = await self._turn.ask_model()
            if not (mine := [call for call in message.calls if call.name == self._form.tool]):
                return message
            problems = [self._take(call) for call in mine]
            if self._answer is None:
                self._count(problems[-1])
            if self._answer is not None or len(mine) < len(message.calls):
                rest = tuple(block for block in message.content if block not in mine)
                return msgspec.structs.replace(message, content=rest)

    async def run_tools(self, calls: Sequence[ToolCall]) -> Sequence[ToolResult]:
        results = await self._turn.run_tools(calls)
        if self._answer is not None:
            if not any(result.is_error for result in results):
                self.settle()
                await self.end()
            self.agent.inject("A call beside your answer failed. Answer again in the light of that.", SOURCE)
            self._answer = None
        return results

    async def end(self, reason: EndReason = "completed", detail: str = "") -> NoReturn:
        await self._turn.end(reason, detail)

    def settle(self) -> bool:
        """Log the answer, or else tell the model what is wrong. Says whether the turn is over."""
        if self._answer is None:
            if not self._last or self._last.finish != "stop":
                return True  # The turn ends for the reason that the reply did.
            try:
                self._answer = self._form.read(text_of(self._last.content))
            except Invalid as error:
                self._count(problem := error.brief(self._mask))
                how = f"by calling {self._form.tool}" if self._form.tool else "as JSON that fits the schema"
                self.agent.inject(f"That is not a valid answer: {problem}. Give your answer {how}.", SOURCE)
                self._last = None
                return False
        self.agent.session.append(Answered(self._answer), SOURCE)
        return True

    def _take(self, call: ToolCall) -> str:
        """Log a call of the answer tool with its result, and return what is wrong with it, if anything."""
        problem, arguments = "", {}
        try:
            if call.fault or self._answer is not None:
                raise Invalid(call.fault or "you have answered already")
            arguments = read_json(call.arguments, lambda value: value)
            self._answer = self._form.read(call.arguments)
        except Invalid as error:
            problem = error.brief(self._mask)
        said = Text(f"That is not a valid answer: {problem}" if problem else "Received.")
        self.agent.session.append(ToolCalled(call.call_id, call.name, arguments, SOURCE), "model")
        self.agent.session.append(ToolResult(call.call_id, call.name, bool(problem), (said,)), SOURCE)
        return problem

    def _count(self, problem: str) -> None:
        self._refused += 1
        if self._refused > self._form.output.retries:
            raise NoAnswer(
                f"The model gave no valid answer, though it was asked {self._refused} times: {problem}"
            )
