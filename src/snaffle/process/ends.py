"""What the two sides give to the crossings, and the values that several of those share."""

import importlib.util
import itertools
import linecache
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import attrs
import msgspec

from snaffle.kernel import Context, Handle, PluginError
from snaffle.kernel.tree import Program
from snaffle.process.link import Link, encode
from snaffle.process.names import Name

if TYPE_CHECKING:
    from snaffle.services.agents import Agent


class Start(msgspec.Struct):
    """The host's first message: what to import."""

    row: str
    source: Any
    attribute: str
    written: tuple[Any, int | None]
    """The file and line that named it."""
    config: Any
    texts: dict[str, bytes]

    @classmethod
    def of(cls, row: str, program: Program) -> "Start":
        """Describe a program."""
        written, texts = program.origin.at("name"), {str(path): text for path, text in program.texts.items()}
        return cls(
            row, program.source, program.attribute, (written.source, written.line), program.config, texts
        )


def remember_source(path: Path, text: bytes) -> None:
    """Have tracebacks show this text, whatever the file says."""
    lines = importlib.util.decode_source(text).splitlines(keepends=True)
    linecache.cache[str(path)] = len(text), None, lines, str(path)


class Need(msgspec.Struct, frozen=True):
    """A service that the plugin's `apply` takes."""

    key: Name
    optional: bool


class Imported(msgspec.Struct):
    """The answer to `Start`."""

    needs: list[Need]
    runtime: str
    wrong_config: tuple[list[str | int], str] | None = None
    """The keys that lead to a wrong value, and the message."""


class Offer(msgspec.Struct):
    """Something that the plugin has registered. Its `id` is the same after a restart."""

    id: str
    crossing: str
    body: msgspec.Raw


@attrs.frozen
class RemoteAgent:
    """What a plugin in a process gets in place of an `Agent`."""

    id: str
    workspace: Path
    model: str = attrs.field(eq=False)

    @classmethod
    def of(cls, agent: "Agent") -> "RemoteAgent":
        """Return the part of an agent that crosses."""
        return cls(agent.id, agent.workspace, agent.model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise refusal(f"agent.{name}", "An agent there has id, workspace and model.")


def refusal(what: str, advice: str = "") -> PluginError:
    """Return the error for something that a plugin cannot use from a process of its own."""
    return PluginError(f"{what} cannot cross to another process. {advice or 'Take `process` off its row.'}")


class Outlet:
    """The child's side: offers the plugin's registrations to the host."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.calls: dict[object, int] = {}
        """The number that each running tool's call was sent with."""
        self.failing = False
        """Set once the plugin has failed. The host must not take that for a policy which has stepped down."""
        self._ids: set[str] = set()

    def offer(
        self,
        owner: Context,
        crossing: str,
        label: str,
        body: object,
        functions: Mapping[str, tuple[Callable[[Any], Any], Any]],
    ) -> Handle:
        """Have the host register `body`. It can call each function, with its type, as the id plus its key."""
        stem = f"{crossing} {label}"
        ids = itertools.chain([stem], (f"{stem} ({count})" for count in itertools.count(2)))
        id = next(id for id in ids if id not in self._ids)
        offer = Offer(id, crossing, msgspec.Raw(encode(body)))

        def withdraw() -> None:
            self._ids.remove(id)
            for key in functions:
                self.link.withdraw(id + key)
            if not self.failing:
                self.link.tell("withdraw", id)

        handle = owner.register(withdraw, crossing, label)
        self._ids.add(id)
        for key, (function, kind) in functions.items():
            self.link.serve(id + key, function, kind)
        self.link.tell("offer", offer)
        return handle


class Remote(Protocol):
    """The host's side: reaches the plugin, whichever process it is in by now."""

    agent: "Agent | None"
    reporting: dict[int, Callable[[str], None]]
    """Where the progress of each running tool goes, by the number that its call was sent with."""

    def is_harmless(self) -> bool:
        """Say whether its agent's sandbox now keeps it from changing anything."""

    async def link(self) -> Link:
        """Wait for the process if it is restarting. Raises `Lost` if it cannot be had soon."""

    async def ask(self, name: str, argument: object, kind: Any) -> Any:
        """Call one of the functions that came with an offer."""

    async def ask_briefly(self, name: str, argument: object, kind: Any, otherwise: Any) -> Any:
        """Like `ask`, for what can be done without. Returns `otherwise` if there is no answer soon."""

    def tell(self, name: str, argument: object) -> None:
        """Like `ask`, without waiting. It is dropped if the process is not there."""
