"""How a tool call is shown to people. Cards are stored in the log, so they outlive their plugin."""

import msgspec


class _Card(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class GenericCard(_Card, frozen=True, tag="generic"):
    """A title, with any text below it."""

    title: str
    body: str = ""


class TerminalCard(_Card, frozen=True, tag="terminal"):
    """A command, and once it has run, its output and exit status."""

    command: str
    output: str = ""
    exit_code: int | None = None
    folder: str = ""
    """Where it starts, unless that is the workspace. A relative path leads from there."""
    job: str = ""
    """The job whose terminal `command` is typed into, if it is input and no command of its own."""

    @property
    def prompt(self) -> str:
        """What to show in front of the command, to say where it runs."""
        return f"{self.job} >" if self.job else f"{self.folder} $".lstrip()


class DiffCard(_Card, frozen=True, tag="diff"):
    """A change to one file."""

    path: str
    diff: str
    """In unified format."""


class SearchCard(_Card, frozen=True, tag="search"):
    """A search and some of its matches. `total` counts them all."""

    query: str
    matches: tuple[str, ...] = ()
    total: int | None = None


class ReadCard(_Card, frozen=True, tag="read"):
    """Part of a file, shown with line numbers from `first_line`."""

    path: str
    text: str = ""
    first_line: int = 1


Card = GenericCard | TerminalCard | DiffCard | SearchCard | ReadCard
