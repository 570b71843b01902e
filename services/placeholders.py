"""The marks that a model sees in the place of text that was masked or cut. None may be saved as that text."""

import re

from snaffle.services.agents import Agent
from snaffle.services.content import text_of
from snaffle.services.credentials import MASK
from snaffle.services.log import PromptSnapshot, SessionEvent, ToolResult, UserMessage

_PLACEHOLDER = re.compile(
    rf"{re.escape(MASK)}|\[… (?:[\d,]+ )?more characters]"
    r"|\[[\d,]+ (?:of \d+ |earlier )?characters (?:are left out|were dropped)"
)


def copied_placeholder(text: str, agent: Agent | None, existing: str = "") -> str | None:
    """Return a placeholder in `text` that stands for something which the agent was not shown.

    One that is in the `existing` text to the letter is ordinary text, as in a page about masking. So is
    `[secret]` from an agent that has never been shown it: it may be the name of a TOML table.
    """
    for mark in dict.fromkeys(_PLACEHOLDER.findall(text)):
        if mark not in existing and (mark != MASK or agent is None or _has_seen_a_mask(agent)):
            return str(mark)
    return None


def _has_seen_a_mask(agent: Agent) -> bool:
    events = agent.session.events.select(PromptSnapshot, ToolResult, UserMessage)
    if any(MASK in _given_to_the_model(event) for event in events):
        return True
    return agent.parent is not None and _has_seen_a_mask(agent.parent)


def _given_to_the_model(event: SessionEvent) -> str:
    if type(event) is PromptSnapshot:
        return "".join(section.text for section in event.sections)
    if type(event) is ToolResult or (type(event) is UserMessage and event.source != "user"):
        return text_of(event.content)
    return ""
