"""Renders Markdown as it streams in. A block that is complete is printed once and forgotten."""

from collections.abc import Sequence
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from snaffle.services.control import clean

WINDOW = 6000
"""Characters that are kept open to change. A longer block is printed in parts."""

# Rich would drop HTML, link definitions and images' addresses. As text, nothing that was said is lost.
_parser = MarkdownIt("js-default").disable(["reference", "image"])


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """With no frame, and wrapped by the terminal where it can be, so that it can be copied."""
        if code := str(self.text):
            text = Syntax("", self.lexer_name, theme="ansi_dark").highlight(code)
            text.remove_suffix("\n")
            text.justify, text.overflow = (
                "default",
                "ignore" if options.max_width == console.width else "fold",
            )
            text.no_wrap = text.overflow == "ignore"
            yield text


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Rule(markdown.MarkdownElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("─" * options.max_width, "dim")


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
        "heading_open": _Heading,
        "hr": _Rule,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _parser.parse(clean(source))
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":
                    child.type = "hardbreak"


class MarkdownStream:
    """Renders a reply as it streams in, printing each part once it can no longer change."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._open = ""
        self._repeated = 0
        """Rendered lines at the start of `_open` that are printed already."""
        self._gap = True
        """A new block comes next, and so a blank line."""

    def feed(self, text: str) -> None:
        for start in range(0, len(text), WINDOW // 4):
            self._open += text[start : start + WINDOW // 4]
            if len(self._open) > WINDOW:
                self.settle()
            if len(self._open) > WINDOW:
                self._split()

    def settle(self) -> None:
        """Print the blocks that no further text can change."""
        lines = self._open.split("\n")
        starts = [token.map[0] for token in _parse(lines[:-1]) if token.map and token.level == 0]
        if len(starts) > 1:
            self._print("\n".join(lines[: starts[-1]]) + "\n")
            self._open, self._repeated, self._gap = "\n".join(lines[starts[-1] :]), 0, True

    def draft(self) -> list[Text]:
        """Return the lines that are not printed yet, as they stand."""
        return self._lines(self._open)

    def finish(self) -> None:
        self._print(self._open)
        self._open, self._repeated, self._gap = "", 0, True

    def _split(self) -> None:
        """Print most of one long block, and keep the lines that the rest needs in order to be understood."""
        lines = self._open.split("\n")
        path = [SyntaxTreeNode(_parse(lines[:-1]))]
        while path[-1].children and path[-1].type not in ("table", "paragraph", "heading"):
            path.append(path[-1].children[-1])
        items = [node.map[0] for node in path if node.type == "list_item" and node.map]
        cut, kept = len(lines) - 1, []
        first, end = (len(path) > 1 and path[-1].map) or (0, 0)
        if items and len("\n".join(lines[items[0] :])) < WINDOW // 2:
            cut, outer = items[0], path[1]
            if outer.type == "ordered_list":  # Every item may be written as 1, so one stands for the count.
                kept = [f"{int(outer.attrs.get('start', 1)) + len(outer.children) - 2}{outer.markup} …"]
        elif path[-1].type == "table" and end == cut:
            kept = lines[first : first + 2]
        elif path[-1].type == "fence" and path[-1].content.count("\n") == cut - first - 1:  # Still open.
            kept = [lines[number] for number in sorted({*items, first})]
        context = "".join(f"{line}\n" for line in kept) if sum(map(len, kept)) < WINDOW // 4 else ""
        rest = "\n".join(lines[cut:])
        if len(rest) > WINDOW // 2:  # It is one long line.
            rest = rest[-100:].partition(" ")[2]
        self._print(self._open[: len(self._open) - len(rest)])
        self._open, self._repeated = context + rest, 0
        if items or path[-1].type != "table":  # A table's header is shown again.
            self._repeated = len(self._lines(context))

    def _print(self, source: str) -> None:
        if lines := self._lines(source):
            self._console.print(Text("\n").join(lines), soft_wrap=True)
            self._gap = False

    def _lines(self, source: str) -> list[Text]:
        lines: list[Text] = []
        for segments in Segment.split_lines(self._console.render(_Markdown(source))):
            # An entity or an escaped address can spell a control character too.
            line = Text.assemble(*((clean(segment.text), segment.style or "") for segment in segments))
            line.rstrip()
            if line or lines or source.lstrip().startswith(("```", "~~~")):
                lines.append(line)
        lines = lines[self._repeated :]
        return [Text(), *lines] if lines and self._gap else lines


def _parse(lines: Sequence[str]) -> list[Token]:
    return _parser.parse(clean("".join(f"{line}\n" for line in lines)))
