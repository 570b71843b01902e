"""Turns text from models, tools and users into HTML in which it can only be text."""

import base64
import functools
import html
import itertools
import operator
import re
import time
from typing import TYPE_CHECKING, Any

import msgspec
from markupsafe import Markup, escape

from snaffle.plugins.web.activity import Tail
from snaffle.plugins.web.attachments import attached
from snaffle.services.content import Image
from snaffle.services.log import Message, UserQueued
from snaffle.services.meter import Reading

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_MARKDOWN = 100_000
MAX_HIGHLIGHTED = 20_000
MAX_HIGHLIGHTED_LINE = 1_000
"""Rendering holds up the event loop, and some lexers are slow on long lines. Longer text is shown plain."""

_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff]")
_IMAGE_TYPES = {"image/png", "image/jpeg", "image/gif", "image/webp"}
_DIFF_LINES = {"+": "added", "-": "removed", "@": "hunk"}


def exact(text: str) -> Markup:
    """Spell out the characters that could make a command look like another."""
    return Markup(_UNSEEN.sub(lambda match: f"<mark>{ascii(match[0])[1:-1]}</mark>", escape(text)))


def terminal(output: str) -> Markup:
    """Show a program's output as a terminal would: with its basic colours, and without its other codes."""
    if "\x1b" not in output and "\r" not in output:
        return exact(output)
    from rich.text import Text

    text, pieces, end = Text.from_ansi(output.replace("\r\n", "\n")), [], 0
    for span in text.spans:
        colour = getattr(getattr(span.style, "color", None), "number", None)
        if colour is not None and colour < 16:
            coloured = Markup('<span class="ansi-{}">{}</span>').format(
                colour % 8, exact(text.plain[span.start : span.end])
            )
            pieces += [exact(text.plain[end : span.start]), coloured]
            end = span.end
    return Markup().join([*pieces, exact(text.plain[end:])])


def within(text: str, workspace: str) -> str:
    """Shorten a path, or a search that ends in one, if it is in the workspace."""
    return re.sub(rf"(^| in ){re.escape(workspace)}/(?=.)| in {re.escape(workspace)}$", r"\1", text)


def markdown(text: str) -> Markup:
    """Render a model's Markdown. Any HTML in it stays text."""
    if len(text) > MAX_MARKDOWN:
        return Markup('<p class="plain">{}</p>').format(text)
    return Markup(parser().render(text))


@functools.cache
def parser() -> "MarkdownIt":
    """Return the Markdown parser, which is imported on first use."""
    from markdown_it import MarkdownIt

    def link(self: Any, tokens: Any, index: int, options: Any, env: Any) -> Any:
        tokens[index].attrs.update(
            target="_blank", rel="noopener noreferrer", title=tokens[index].attrs["href"]
        )
        return self.renderToken(tokens, index, options, env)

    def image(self: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
        """Loading it would tell its host whatever the model put in the address."""
        token = tokens[index]
        shown = '<a href="{0}" title="{0}" target="_blank" rel="noopener noreferrer">Image: {1}</a>'
        return shown.format(html.escape(token.attrs["src"]), html.escape(token.content or token.attrs["src"]))

    def cell(self: Any, tokens: Any, index: int, options: Any, env: Any) -> Any:
        """The content security policy allows no inline style."""
        if style := tokens[index].attrs.pop("style", None):
            tokens[index].attrs["class"] = style.removeprefix("text-align:")
        return self.renderToken(tokens, index, options, env)

    def fence(self: Any, tokens: Any, index: int, options: Any, env: Any) -> str:
        token = tokens[index]
        block = Markup('<div class="code"><button type="button" data-copy>Copy</button><pre>{}</pre></div>')
        return str(block.format(highlight(token.content, token.info.strip().partition(" ")[0])))

    made = MarkdownIt("js-default")
    made.validateLink = lambda url: url.lower().startswith(("http://", "https://", "mailto:"))  # type: ignore[method-assign]
    rules = {"link_open": link, "image": image, "th_open": cell, "td_open": cell, "fence": fence}
    for name, rule in rules.items():
        made.add_render_rule(name, rule)
    return made


def highlight(code: str, language: str) -> Markup:
    """`language` is a name, or a file's extension."""
    if len(code) > MAX_HIGHLIGHTED or max(map(len, code.split("\n"))) > MAX_HIGHLIGHTED_LINE:
        return escape(code)
    if (lexer := _lexer(language.lower()[:40])) is None:
        return escape(code)
    import pygments
    from pygments.formatters.html import HtmlFormatter

    formatter = _formatter(HtmlFormatter)
    marked: str = pygments.highlight(code, lexer, formatter)
    return Markup(marked if code.endswith("\n") else marked.removesuffix("\n"))


@functools.cache
def _formatter(kind: Any) -> Any:
    return kind(nowrap=True, classprefix="t-")


@functools.lru_cache(maxsize=64)
def _lexer(name: str) -> Any:
    from pygments.lexers import get_all_lexers, get_lexer_by_name

    known = [(aliases, files) for _, aliases, files, _ in get_all_lexers(plugins=False) if aliases]
    found = [name for aliases, _ in known if name in aliases]
    found += [aliases[0] for aliases, files in known if f"*.{name}" in files]
    return get_lexer_by_name(found[0], stripnl=False) if found else None


def pretty(value: object) -> str:
    """Write a value as indented JSON."""
    return msgspec.json.format(msgspec.json.encode(value)).decode()


def compact(value: object) -> str:
    """Write a value as JSON on one line."""
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def diff_runs(diff: str) -> list[tuple[str, str]]:
    """Return each run of lines of one kind. `--- a` names a file only before its first hunk."""
    lines = [line.removesuffix("\r") for line in diff.removesuffix("\n").split("\n")]
    in_header = len(lines) > 1 and lines[0].startswith("--- ") and lines[1].startswith("+++ ")
    kinds = []
    for line in lines:
        if line.startswith("diff --git "):
            in_header = True
            kinds.append(("file", line.rpartition(" b/")[2]))
        elif not (in_header and line.startswith(("--- ", "+++ ", "index "))):
            kinds.append((_DIFF_LINES.get(line[:1], "same"), line))
            in_header = in_header and not line.startswith(("@", "+", "-", " "))
    runs = itertools.groupby(kinds, operator.itemgetter(0))
    return [(kind, "\n".join(line for _, line in run)) for kind, run in runs]


def image_type(image: Image) -> str:
    """Return an image's media type. Only types that cannot hold a script are named as images."""
    return image.media_type if image.media_type in _IMAGE_TYPES else "application/octet-stream"


def image_url(image: Image, logged: Message | UserQueued | None) -> str:
    """Return the address of an image in a `logged` event. Any other has to go into the page itself."""
    if logged:
        return f"/ui/sessions/{logged.session}/events/{logged.seq}/images/{logged.content.index(image)}"
    return f"data:{image_type(image)};base64,{base64.b64encode(image.data).decode()}"


def brief(text: str, width: int = 160) -> str:
    """Cut text to one line of at most `width` characters."""
    line = " ".join(text[: width * 4].split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def duration(seconds: float) -> str:
    """Write a length of time in the unit that suits it."""
    if seconds < 0.01:
        return f"{max(seconds, 0) * 1000:.1f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds // 60:.0f} min {seconds % 60:.0f} s"


def count(amount: int) -> str:
    """Write a number briefly, in thousands or millions if it is large."""
    if amount < 1000:
        return str(amount)
    return f"{amount / 1000:.1f}k" if amount < 999_950 else f"{amount / 1e6:.1f}M"


def dollars(amount: float) -> str:
    """Write a cost as the terminal does."""
    return Reading(cost=amount).describe_cost()


def tail(text: str) -> Tail:
    """Return as much of the end of an output as a card shows."""
    return Tail().extended(text)


def clock(moment: float) -> str:
    """Write a Unix time as the local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def day(moment: float) -> str:
    """Write the day of a Unix time, for a list of sessions."""
    date = time.localtime(moment)
    if date[:3] == time.localtime()[:3]:
        return "Today"
    if date[:3] == time.localtime(time.time() - 86400)[:3]:
        return "Yesterday"
    return time.strftime("%B %Y", date)


FILTERS = (
    exact,
    terminal,
    within,
    markdown,
    highlight,
    pretty,
    compact,
    diff_runs,
    image_url,
    brief,
    duration,
    count,
    attached,
    dollars,
    tail,
    clock,
    day,
)
