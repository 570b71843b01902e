"""The process that holds the model: `worker MODEL QUANTIZATION`. It answers until its stdin ends."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import mistralrs
import msgspec

from snaffle.plugins.models.local.protocol import (
    Ask,
    Done,
    Failed,
    Loaded,
    Overflow,
    Piece,
    Report,
    Status,
    encode,
)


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
        runner = _load(path, quantization)
        report(Loaded(runner.max_sequence_length()))
        for line in sys.stdin.buffer:
            report(_answer(runner, msgspec.json.decode(line, type=Ask), report))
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


def _load(path: Path, quantization: str) -> mistralrs.Runner:
    os.environ |= {"HF_HUB_OFFLINE": "1", "RUST_LOG": "error", "NO_COLOR": "1"}
    folder = path.is_dir()
    which = mistralrs.Which.Plain(str(path)) if folder else mistralrs.Which.GGUF(str(path.parent), path.name)
    try:
        return mistralrs.Runner(
            cast(mistralrs.Which, which),
            in_situ_quant=quantization if folder and quantization else None,
            max_seqs=1,
            prefix_cache_n=2,  # Each conversation that is kept can take gigabytes.
            token_source="none",
        )
    except ValueError as error:
        raise ValueError(f"mistral.rs cannot load {path}: {error}") from None


def _answer(runner: mistralrs.Runner, ask: Ask, report: Callable[[Report], None]) -> Report:
    request = mistralrs.ChatCompletionRequest(
        messages=ask.messages,
        model="default",
        max_tokens=ask.max_tokens,
        temperature=ask.temperature,
        enable_thinking=False,  # It takes minutes on a CPU.
        stream=True,
    )
    try:
        chunks = runner.send_chat_completion_request(request)
        for chunk in cast(Iterator[mistralrs.ChatCompletionChunkResponse], chunks):
            choice = chunk.choices[0]
            if thought := choice.delta.reasoning_content:
                report(Piece(thought, thinking=True))
            if text := choice.delta.content:
                report(Piece(text))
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
