"""Turns what a server sent into text for a model."""

import re

import html_to_markdown
from bs4 import UnicodeDammit

from snaffle.services.content import well_formed
from snaffle.services.tools import ToolError

_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|toml|javascript|sh)")
_UNSEEN = ["script", "style", "template", "svg", "iframe"]


def to_text(body: bytes, kind: str, charset: str | None, url: str) -> str | None:
    """Return HTML as Markdown and other text as it is, or None if the media type `kind` is neither."""
    unlabelled = kind in ("", "application/octet-stream") and b"\0" not in body
    is_html = kind in _HTML or (unlabelled and bool(re.match(rb"(?i)\s*<(!doctype html|html)", body)))
    if not (is_html or unlabelled or _TEXT.fullmatch(kind)):
        return None
    if not body:
        return ""
    known = [charset] if charset else []
    decoded = UnicodeDammit(body, known, is_html=is_html, user_encodings=["utf-8"]).unicode_markup or ""
    return _markdown(decoded, url) if is_html else decoded


def _markdown(html: str, url: str) -> str:
    options = html_to_markdown.ConversionOptions(
        base_url=url,
        bullets="-",
        compact_tables=True,
        exclude_selectors=_UNSEEN,
        extract_metadata=False,
        hidden_content="reachable",  # Such as the other tabs of an example.
        inline_data_media="alt_text_only",
        preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),  # It would guess what matters.
    )
    try:
        return (html_to_markdown.convert(well_formed(html), options).content or "").strip()
    except html_to_markdown.ConversionError as error:
        raise ToolError(f"{url} cannot be read as a page. {error}") from None
