"""The events of the pipeline, in order, and the answers that their listeners give.

They share a gate: no call goes on while a plugin that listens to one is starting, reloading or has crashed.
"""

from typing import Any

import attrs

from snaffle.kernel import Collect, Emit, Gate, Serial, Waterfall
from snaffle.services.cards import Card
from snaffle.services.content import Content
from snaffle.services.log import ToolResult
from snaffle.services.tools.call import Call, Outcome

POLICY = Gate("tools")


@attrs.frozen
class Allow:
    """Waives each `Ask` that is only a default. It never overrides a `Deny` or another `Ask`."""

    reason: str = ""


@attrs.frozen
class Ask:
    """The call runs only if the user approves it."""

    reason: str
    """Shown to the user."""
    unless_allowed: bool = False
    """True for a default, which another listener's `Allow` waives."""
    covers: str | None = None
    """What "allow for the session" allows, in words that the user is shown: "reading files under /etc".

    It then answers each later `Ask` for this tool with the same words. If None, only this very call again.
    """
    otherwise: str = ""
    """What the model can do instead. It reads this last if the call is not approved, whoever refuses it."""


@attrs.frozen
class Deny:
    """The call does not run, whatever other listeners say. The model reads the reason."""

    reason: str


@attrs.frozen
class PreExecute(Collect[Allow | Ask | Deny], name="tools/pre-execute", gate=POLICY):
    """Every listener is asked. Deny beats ask, which beats allow. One that raises denies."""

    call: Call


@attrs.frozen
class Guard(Collect[str], name="tools/guard", gate=POLICY):
    """The last check, after any approval. An answer is a reason to deny."""

    call: Call


@attrs.frozen
class Execute(Waterfall[Outcome], name="tools/execute", gate=POLICY):
    """Wraps the tool. Whatever event is passed on, the call that runs is the one that was checked.

    Middleware may return a value of its own in place of an `Outcome`, which is checked as the tool's is.
    Only an idempotent tool can be run twice.
    """

    call: Call


@attrs.frozen
class Replace:
    """Use this value instead. It is validated and rendered again."""

    value: Any


@attrs.frozen
class Rewrite:
    """Use this content and card instead. The tool's value is dropped."""

    content: tuple[Content, ...]
    card: Card | None = None
    reason: str = ""
    """For the log."""
    value: Any = None
    """Plain data to stand in for the tool's value. It is not checked against the tool's schema."""


@attrs.frozen
class Block:
    """Withhold the result."""

    reason: str


@attrs.frozen
class AddContext:
    """Add this text to what the model reads of the result."""

    text: str


Revision = Replace | Rewrite | Block | AddContext


@attrs.frozen
class PostExecute(Collect[Revision], name="tools/post-execute", gate=POLICY):
    """Sees every outcome, errors too. One that raises withholds it.

    Listeners run last first, each on what the one before left, so the profile's have the last word.
    """

    last_first = True

    call: Call
    outcome: Outcome


@attrs.frozen
class Finished(Emit, name="tools/result"):
    """A call has its final result, which nothing can change now."""

    call: Call
    result: ToolResult


@attrs.frozen
class ToolExpected(Serial[bool], name="tools/expected"):
    """A permission rule names a tool that is not registered. Answer True if your plugin may yet offer it.

    Otherwise the rule is taken for a typo, and refused.
    """

    name: str
