"""Turns what a server sent into text for a model."""

import contextlib
import re
from urllib.parse import urljoin

from bs4 import BeautifulSoup, UnicodeDammit
from markdownify import MarkdownConverter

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
    # The wrapper keeps Beautiful Soup from warning about a page that looks like a URL or like XML.
    page = BeautifulSoup(f"<div>{html}", "html.parser")
    for tag in page.find_all(_UNSEEN):
        tag.clear()
    if base := page.find("base", href=True):
        url = _absolute(url, str(base["href"])) or url
    for name, attribute in (("a", "href"), ("img", "src")):
        for tag in page.find_all(name):
            if tag.has_attr(attribute):
                tag[attribute] = _absolute(url, str(tag[attribute]))
    converter = MarkdownConverter(heading_style="atx", bullets="-", escape_underscores=False)
    try:
        return converter.convert_soup(page).strip()
    except RecursionError:  # Tags that are never closed nest without end.
        return page.get_text("\n", strip=True)


def _absolute(base: str, link: str) -> str:
    """Return a link that can be fetched as it stands. Inline data and scripts are dropped."""
    with contextlib.suppress(ValueError):
        if (joined := urljoin(base, link.strip())).startswith(("http:", "https:", "mailto:")):
            return joined
    return ""
