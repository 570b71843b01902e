"""Turns what a server says of a failure into a `ModelError` of the right kind."""

import re
from typing import Any, Literal

import msgspec

from snaffle.services.llm import ContextOverflow, ModelError

Refusable = Literal["reasoning", "images", "documents"]


class HistoryRefused(ModelError):
    """The server will not take a kind of block in the history. The request may succeed without them."""

    def __init__(self, message: str, blocks: Refusable) -> None:
        super().__init__(message)
        self.blocks = blocks


class Unexplained(ModelError):
    """The server rejects the request for a reason that is not known here. It may be the history's length."""


class WrongUrl(ModelError):
    """Whatever answered is not a model's API. The endpoint, which knows the URL, adds it to the message."""


_SENT = r"(prompt|input|context|conversation|messages|request|tokens)"
_EXCESS = r"(exceed|(more|greater|longer|larger) than|too (long|large|big|many)|over the|reduce|shorten)"
_OVERFLOW = (
    r"context[ _](length|window|size|limit|overflow)|maximum (prompt|model|sequence|input) length"
    rf"|\b{_SENT}[ _](is[ _]|was[ _]|are[ _])?too[ _](long|large|big)"
    r"|too large for model|too many (input )?tokens"
    rf"|\b{_SENT}\b.{{0,80}}{_EXCESS}.{{0,60}}\btokens?\b|\b(input|prompt) (token|length).{{0,60}}{_EXCESS}"
    r"|token limit exceeded|reduce the length of the (messages|prompt|input)|range of input length"
    r"|exceeds? the maximum number of tokens|(上下文|输入|prompt).{0,20}(超|过长)"
)
_REPLY_LIMIT = r"^(?!.*(context|prompt|input|messages)).*max_(completion_|output_)?tokens"
"""A complaint about the limit that was set on the reply, which no shorter history mends."""
_RATE = r"rate[ _]limit|per (min|day|hour|second)|quota|throttl|please wait"
_WAIT = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?(?:ms|milli|[hms])[a-z]* ?)+)")
_SECONDS = {"ms": 0.001, "milli": 0.001, "s": 1, "m": 60, "h": 3600}
_NO_BALANCE = r"insufficient[ _](balance|quota|credits|funds)|credit balance"
_WRONG_KEY = r"api[ _-]?key (is )?not valid|(invalid|incorrect)[ _]api[ _-]?key"
_NO_MODEL = (
    r"model_not_found|(unknown|invalid|no such) model|not a valid model|not_found_error model:"
    r"|model\b.{0,200}(not found|not exist)|supported api model names"
)
_REASONING = r"(signature|thinking).{0,80}(thinking|block)|encrypted[ _]content|required following item"
_REASONING += r"|messages\.\d.{0,120}reasoning\w*. is unsupported"
_IMAGES = r"\bimages?\b|image_url|input_image|multi-?modal"
_DOCUMENTS = r"\bpdfs?\b|file_data|input_file|variant .file.|content\b.{0,40}\b(file|document)\b"
_TRANSIENT = r"overloaded|rate[ _]limit|server_error|api_error|timeout|unavailable|try again"


def failure(said: Any, status: int | None = None, *, key_step: str = "") -> ModelError:
    """Explain an error body, or an error inside a stream, which has no `status` of its own."""
    message, code, inner_status, delay = _read(said)
    status = status or inner_status
    text = f"{code} {message[:2000]}".lower()
    detail = " ".join(filter(None, [f"HTTP {status}:" if status else "", message or "no reason given"]))
    transient = status in (408, 409, 429) or status >= 500 if status else bool(re.search(_TRANSIENT, text))

    if status == 402 or re.search(_NO_BALANCE, text):
        return ModelError(f"the account has no balance left. Add credit, or use another model. ({detail})")
    if status == 401 or re.search(_WRONG_KEY, text):
        return ModelError(f"the API key is missing or wrong. {key_step}({detail})")
    limited = status == 429 or re.search(_RATE, text)
    if status == 413 or (not limited and re.search(_OVERFLOW, text) and not re.search(_REPLY_LIMIT, text)):
        return ContextOverflow(f"the conversation is too long for the model. ({detail})")
    if not transient and re.search(_NO_MODEL, text):
        return ModelError(f"the server does not know this model. Check its name. ({detail})")
    if not transient and re.search(_REASONING, text):
        return HistoryRefused(detail, "reasoning")
    if not transient and re.search(_DOCUMENTS, text):
        return HistoryRefused(detail, "documents")
    # llama.cpp answers 500 to an image for a model that takes none.
    if (not transient or "not supported" in text) and re.search(_IMAGES, text):
        return HistoryRefused(detail, "images")
    # OpenRouter also answers 404 when no host of a model has what the request needs.
    if status in (404, 405) and "no endpoints" not in text:
        return WrongUrl(detail)
    wait = _wait_in(f"retry in {delay}" if delay else text)
    if transient or (wait is not None and not status):
        return ModelError(detail, retryable=True, retry_after=wait)
    return Unexplained(detail) if status in (None, 400, 422) else ModelError(detail)


def cut_short() -> ModelError:
    """Return the error for a stream that ended without saying that it had."""
    return ModelError("the reply ended before it was complete.", retryable=True)


def _wait_in(text: str) -> float | None:
    """Return the seconds in words such as "try again in 1m30.5s" or "retry after 20 seconds"."""
    if not (found := _WAIT.search(text)):
        return None
    amounts = re.findall(r"([\d.]+) ?(ms|milli|[hms])", found[1])
    return sum(float(amount) * _SECONDS[unit] for amount, unit in amounts)


def _read(said: Any) -> tuple[str, str, int | None, str]:
    """Find the message, the code, the status and the wait, wherever this server keeps them."""
    if isinstance(said, bytes):
        try:
            said = msgspec.json.decode(said)
        except (ValueError, RecursionError):
            return said.decode(errors="replace").strip(), "", None, ""
    if isinstance(said, list) and said:  # Gemini
        said = said[0]
    if isinstance(said, dict) and isinstance(said.get("error"), dict):
        said = said["error"]
    if not isinstance(said, dict):
        return str(said), "", None, ""
    message = str(said.get("message") or said.get("detail") or said.get("error") or said)
    if isinstance(metadata := said.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's upstream
        message = f"{message}: {metadata['raw']}"
    marks = [said.get(key) for key in ("status_code", "code", "status", "type")]
    status = next((mark for mark in marks if type(mark) is int and 400 <= mark < 600), None)
    details = said["details"] if isinstance(said.get("details"), list) else []
    waits = [each.get("retryDelay") for each in details if isinstance(each, dict)]  # Gemini
    waits += [f"{said[key]}s" for key in ("retry_after", "retry_after_seconds") if said.get(key)]
    code = " ".join(mark for mark in marks if type(mark) is str)
    return message, code, status, str(next(filter(None, waits), ""))[:40]
