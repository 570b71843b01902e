"""How a tool call is shown to people. Cards are stored in the log, so they outlive their plugin."""

import msgspec


class _Card(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class GenericCard(_Card, frozen=True, tag="generic"):
    title: str
    body: str = ""


class TerminalCard(_Card, frozen=True, tag="terminal"):
    command: str
    output: str = ""
    exit_code: int | None = None


class DiffCard(_Card, frozen=True, tag="diff"):
    path: str
    diff: str
    """In unified format."""


class SearchCard(_Card, frozen=True, tag="search"):
    query: str
    matches: tuple[str, ...] = ()
    total: int | None = None


class ReadCard(_Card, frozen=True, tag="read"):
    path: str
    text: str = ""
    first_line: int = 1


Card = GenericCard | TerminalCard | DiffCard | SearchCard | ReadCard
