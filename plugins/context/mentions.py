"""Provides `mentions`: `@path` in a user's message attaches that file."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from snaffle.kernel import Context, SnaffleError
from snaffle.services.agents import Agent
from snaffle.services.content import Content, Text, attachment, decoded
from snaffle.services.credentials import Credentials
from snaffle.services.fs import Fs, Kind
from snaffle.services.mentions import Expanded, Mentions
from snaffle.services.sandbox import Sandbox, covering

MAX_TEXT = 256 * 2**10
"""Bytes of a text file."""
MAX_FILE = 16 * 2**20
"""Bytes of an image or a PDF."""
MAX_MENTIONS = 50
MAX_NAMES = 500
"""Entries of a folder that are attached or offered."""

# In an e-mail address, the sign follows an ASCII character. Chinese has no spaces around it.
_MENTION = re.compile(r'(?<![\w.+@-])@(?:"([^"\n\0]{1,1024})"|((?:[^\s"\0@]|(?<=[!-~])@){1,1024}))', re.ASCII)
_ENDS = re.compile(r"[.,;:!?)\]}'`]+(?:(?<=')s\Z|\Z|(?=[^\0-\x7f]))|(?<=[\0-\x7f])[^\0-\x7f]|[^\w\0-\x7f]")


@attrs.frozen
class FileMentions:
    """Implements `Mentions` on the files that the agent's tools work on."""

    _fs: Fs
    _sandbox: Sandbox
    _credentials: Credentials

    async def expand(self, agent: Agent, text: str) -> Expanded:
        """Return the text, followed by the files that it names."""
        found: dict[Path, tuple[str, Kind]] = {}
        for quoted, bare in dict.fromkeys(_MENTION.findall(text)):
            for name in [quoted] if quoted else _readings(bare):
                with contextlib.suppress(OSError, ValueError):  # No file can have this name.
                    if kind := await self._fs.kind(path := self._fs.resolve(name, agent.workspace)):
                        found.setdefault(path, (name, kind))
                        break
            if len(found) > MAX_MENTIONS:
                raise SnaffleError(f"A message can attach {MAX_MENTIONS} files at most.")
        content: list[Content] = [Text(text)]
        for path, (name, kind) in found.items():
            if self._is_hidden(agent, path):
                raise SnaffleError(f"@{name} is hidden from the model, as it may hold credentials.")
            try:
                content += await self._blocks(agent, name, path, kind)
            except OSError as error:
                raise SnaffleError(f"Cannot attach @{name}: {error.strerror}.") from None
        return Expanded(tuple(content), tuple(name for name, _ in found.values()))

    async def complete(self, workspace: Path, start: str) -> Sequence[str]:
        """Offer the entries of one folder. Those that start with a dot come only once it is typed."""
        above, slash, begun = start.removeprefix('"').rpartition("/")
        try:
            names = await self._names(workspace, self._fs.resolve(above + slash, workspace))
        except (OSError, ValueError):
            return []
        fitting = [name for name in names if name.casefold().startswith(begun.casefold())]
        return [_spelled(above + slash + name) for name in fitting if begun or name[0] != "."][:MAX_NAMES]

    def _is_hidden(self, agent: Agent, path: Path) -> bool:
        return covering(path, self._sandbox.hidden(agent.workspace), agent.workspace) is not None

    async def _names(self, workspace: Path, folder: Path) -> list[str]:
        hidden = self._sandbox.hidden(workspace)
        if covering(folder, hidden, workspace):
            return []
        left_out = {place.name for place in hidden if place.parent == folder}
        entries = [entry for entry in await self._fs.list(folder) if entry.name not in left_out]
        return [entry.name + "/" * (entry.kind == "folder") for entry in entries]

    async def _blocks(self, agent: Agent, name: str, path: Path, kind: Kind) -> list[Content]:
        if kind == "folder":
            names = await self._names(agent.workspace, path)
            more = [f"[{len(names) - MAX_NAMES} more]"] if len(names) > MAX_NAMES else []
            return [self._quoted("folder", name, "\n".join(names[:MAX_NAMES] + more))]
        if len(data := await self._fs.read(path, MAX_FILE + 1)) > MAX_FILE:
            raise SnaffleError(f"@{name} is over {MAX_FILE >> 20} MiB. Attach a part of it.")
        # A text that only speaks of a PDF's first bytes must not go unmasked, as if it were one.
        if (text := decoded(data)) is None or text.startswith("%PDF-"):
            try:
                return [Text(f'\n\n<file path="{name}"/>'), attachment(data, path.name)]
            except SnaffleError:
                raise SnaffleError(
                    f"@{name} is not an image, a PDF, or text in UTF-8 or UTF-16. Name it without the @."
                ) from None
        if len(data) > MAX_TEXT:
            raise SnaffleError(
                f"@{name} is over {MAX_TEXT >> 10} KiB. Without the @, the agent reads it in parts."
            )
        return [self._quoted("file", name, text)]

    def _quoted(self, tag: str, name: str, text: str) -> Text:
        return Text(f'\n\n<{tag} path="{name}">\n{self._credentials.mask(text).rstrip()}\n</{tag}>')


def _readings(word: str) -> Iterator[str]:
    """Yield what a word may name, longest first, as punctuation or Chinese can follow a name directly."""
    yield word
    for end in reversed(list(_ENDS.finditer(word, 1))[:8]):
        if (name := word[: end.start()]).strip("./") and not name.endswith("/"):
            yield name


def _spelled(path: str) -> str:
    """Quote a path that has spaces. A folder's quote stays open, for the name that comes next."""
    if not re.search(r"\s", path):
        return f"@{path}"
    return f'@"{path}' if path.endswith("/") else f'@"{path}"'


def apply(ctx: Context, fs: Fs, sandbox: Sandbox, credentials: Credentials) -> None:
    """Provide `Mentions`."""
    ctx.provide(Mentions, FileMentions(fs, sandbox, credentials))
