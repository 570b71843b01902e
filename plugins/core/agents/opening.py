"""The options with which an agent is opened, checked before any session is touched."""

from collections.abc import Mapping
from typing import Any, cast

from snaffle.kernel import ConfigError, suggest
from snaffle.services.agents import Agent, AgentOptions
from snaffle.services.chat_messages import from_chat
from snaffle.services.metadata import checked, entries
from snaffle.services.roles import RoleOptions, check_type
from snaffle.services.sessions import Session
from snaffle.services.store import NoSession
from snaffle.support.folders import workspace_folder


class Opening:
    """One call of `Agents.open`, with what a subagent takes from its parent filled in."""

    def __init__(self, options: AgentOptions, parent: Agent | None) -> None:
        check_keywords(options, AgentOptions)
        check_type("session", options.get("session"), str | None, "an id that is a string")
        check_type("model", options.get("model"), str | None, 'a name such as "openai/NAME"')
        check_type("max_steps", options.get("max_steps"), int | None, "a whole number")
        if (max_steps := options.get("max_steps")) is not None and max_steps < 1:
            raise ConfigError(f"max_steps must be at least 1, not {max_steps}.")
        workspace, deps, metadata = options.get("workspace"), options.get("deps"), options.get("metadata")
        self.model = options.get("model") or (parent.model if parent else None)
        self.workspace = workspace_folder(workspace) if workspace else parent.workspace if parent else None
        self.deps = parent.deps if parent and deps is None else deps
        self._required = {} if metadata is None else checked(metadata)
        self.metadata = (parent.session.header.metadata if parent else {}) | self._required
        history = options.get("history")
        self._imported = from_chat(() if history is None else history)
        self._create = options.get("create", False)
        given = {name: value for name, value in options.items() if name in RoleOptions.__optional_keys__}
        self.role = cast(RoleOptions, {name: value for name, value in given.items() if value is not None})
        if self._imported.system:
            if "instructions" in self.role or "role" in self.role:
                raise ConfigError(
                    "The history has a system message, and the agent has instructions. Drop one."
                )
            self.role["instructions"] = "\n\n".join(self._imported.system)

    def check(self, session: Session) -> None:
        """Refuse a session that these options do not fit, such as another tenant's."""
        if not entries(self._required) <= entries(session.header.metadata):
            raise NoSession(f"There is no session {session.id} with this metadata.")
        if self._imported.events and session.history.messages and not self._create:
            raise ConfigError(f"Session {session.id} has a history already. Leave out history= to resume it.")

    def seed(self, session: Session) -> None:
        """Start a session that has no message yet with the given history."""
        for event in () if session.history.messages else self._imported.events:
            session.append(event, event.source)


def check_keywords(given: Mapping[str, object], options: Any) -> None:
    """Raise `TypeError`, as Python would, for a keyword that the `TypedDict` of options does not have."""
    for name in given.keys() - options.__optional_keys__:
        if name in ("output", "on_event", "key"):
            raise TypeError(f'"{name}" is an option of agent.run().')
        if name in AgentOptions.__optional_keys__:
            raise TypeError(f'"{name}" is an option of harness.agent().')
        known = [*options.__optional_keys__, *(() if options is AgentOptions else ["output", "key"])]
        raise TypeError(f'There is no option "{name}".{suggest(name, sorted(known))}')
