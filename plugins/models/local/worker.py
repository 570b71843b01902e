"""The process that holds the model: `worker MODEL QUANTIZATION`. It answers until its stdin ends."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import mistralrs
import msgspec

from snaffle.plugins.models.local.loading import load
from snaffle.plugins.models.local.prompts import Prompts
from snaffle.plugins.models.local.protocol import (
    Ask,
    Called,
    Done,
    Failed,
    Loaded,
    Overflow,
    Piece,
    Report,
    Status,
    encode,
)
from snaffle.plugins.models.local.template import Template


def main(model: str, quantization: str) -> None:
    """Load the model, and answer each line of standard input until it closes."""
    reports = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the libraries print must not land among the reports.

    def report(message: Report) -> None:
        reports.write(encode(message) + b"\n")
        reports.flush()

    try:
        path = _fetch(model, report)
        report(Status(f"Loading {model}."))
        template = Template.of(path)
        runner, prompts = load(path, quantization, template.source, report), Prompts(template)
        report(Loaded(runner.max_sequence_length()))
        for line in sys.stdin.buffer:
            report(_answer(runner, prompts, msgspec.json.decode(line, type=Ask), report))
    except Exception as error:
        report(Failed(" ".join(str(error).split()) or type(error).__name__))


def _fetch(model: str, report: Callable[[Report], None]) -> Path:
    # The hub's native Xet client does not see signals, so a stop would leave gigabytes behind.
    os.environ["HF_HUB_DISABLE_XET"] = "1"
    from snaffle.plugins.models.local.weights import locate

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    path = locate(model, report)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A Python handler would wait for native code to return.
    return path


def _answer(runner: mistralrs.Runner, prompts: Prompts, ask: Ask, report: Callable[[Report], None]) -> Report:
    prompt = prompts.write(ask)
    schemas = [] if prompt.tagged else [encode(tool).decode() for tool in ask.tools]
    request = mistralrs.ChatCompletionRequest(
        messages=[{"role": "user", "content": prompt.text + prompt.opening}],
        model="default",
        max_tokens=ask.max_tokens,
        temperature=ask.temperature,
        top_p=ask.top_p,
        stop_seqs=list(ask.stop) if ask.stop else None,
        tool_schemas=schemas or None,
        tool_choice=mistralrs.ToolChoice.Auto if schemas else None,
        enable_thinking=ask.thinking,
        stream=True,
    )
    if prompt.opening:
        report(Piece(prompt.opening))
    try:
        chunks = runner.send_chat_completion_request(request)
        for chunk in cast(Iterator[mistralrs.ChatCompletionChunkResponse], chunks):
            choice = chunk.choices[0]
            if thought := choice.delta.reasoning_content:
                report(Piece(thought, thinking=True))
            if text := choice.delta.content:
                report(Piece(text))
            for call in choice.delta.tool_calls or ():
                report(Called(call.function.name, call.function.arguments))
            if choice.finish_reason and (usage := chunk.usage):
                details = getattr(usage, "prompt_tokens_details", None)  # Not in the library's stubs.
                cached = details.cached_tokens if details else 0
                return Done(
                    choice.finish_reason == "length", usage.prompt_tokens, usage.completion_tokens, cached
                )
    except ValueError as error:
        if "sequence length is greater than" not in str(error):
            raise
        return Overflow(runner.max_sequence_length())
    raise ValueError("the reply ended without a reason.")


if __name__ == "__main__":
    main(*sys.argv[1:])
