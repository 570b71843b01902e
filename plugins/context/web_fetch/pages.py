"""Turns what a server sent into text for a model."""

import contextlib
import re
from urllib.parse import urljoin

import turbohtml
from turbohtml import Markdown
from turbohtml.detect import detect

_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|toml|javascript|sh)")
_UNSEEN = "script, style, template, svg, iframe"
_STYLE = Markdown(escaping=Markdown.Escaping(underscores=False), tables=Markdown.Tables(cell_blocks="text"))


def to_text(body: bytes, kind: str, charset: str | None, url: str) -> str | None:
    """Return HTML as Markdown and other text as it is, or None if the media type `kind` is neither."""
    unlabelled = kind in ("", "application/octet-stream") and b"\0" not in body
    is_html = kind in _HTML or (unlabelled and bool(re.match(rb"(?i)\s*<(!doctype html|html)", body)))
    if not (is_html or unlabelled or _TEXT.fullmatch(kind)):
        return None
    text = _decoded(body, charset)
    if not is_html:
        return text
    page = turbohtml.parse(text, positions=False, allow_declarative_shadow_roots=False).remove(_UNSEEN)
    base = page.base_url(url)
    page.rewrite_links(lambda link: _absolute(base, link))
    return page.to_markdown(_STYLE)


def _decoded(body: bytes, charset: str | None) -> str:
    """A byte order mark counts first, then the server's charset if it fits, and then the text itself."""
    if not (found := detect(body)).bom:
        with contextlib.suppress(LookupError, ValueError):
            return body.decode(charset or "utf-8")
    return body.decode(found.codec or "utf-8", "replace").removeprefix("\ufeff")


def _absolute(base: str, link: str) -> str:
    """Return a link that can be fetched as it stands. Inline data and scripts are dropped."""
    with contextlib.suppress(ValueError):
        if (joined := urljoin(base, link.strip())).startswith(("http:", "https:", "mailto:")):
            return joined
    return ""
