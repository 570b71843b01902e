"""What an agent's and a run's own options add to the prompt of each step, before that is logged."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from snaffle.plugins.core.agents.answers import Form
from snaffle.services.history import History
from snaffle.services.log import Message, PromptSnapshot, Section, ToolResult, ToolSchema, UserMessage
from snaffle.services.model_settings import NO_SETTINGS, ModelSettings


class Offer(msgspec.Struct, frozen=True):
    """One run's additions. The agent's own are read from the log at each step, as a hand-off changes them."""

    _history: History
    _settings: ModelSettings | None
    _form: Form | None
    _visible: Callable[[], Sequence[ToolSchema]]
    """All of the agent's tools. Under tool search, a step offers only some."""

    def __call__(self, prompt: PromptSnapshot) -> PromptSnapshot:
        setup = self._history.setup
        if setup.instructions is not None:
            own = [Section("system", setup.instructions, "agent")] if setup.instructions else []
            others = [section for section in prompt.sections if section.name != "system"]
            prompt = replace(prompt, sections=(*own, *others))
        settings = setup.settings
        for layer in (setup.role_settings, self._settings):
            if layer and layer != NO_SETTINGS:
                settings = layer.over(settings)
        if settings.tool_choice not in (None, "auto", "none") and _has_called(self._history.messages):
            settings = replace(settings, tool_choice=None)  # Or else the model could never answer.
        if (name := settings.tool_choice) and all(each.name != name for each in prompt.tools):
            forced = [each for each in self._visible() if each.name == name]
            prompt = replace(prompt, tools=(*prompt.tools, *forced)) if forced else prompt
        if settings != NO_SETTINGS:
            prompt = replace(prompt, settings=settings)
        return self._form.offer(prompt) if self._form else prompt


def _has_called(messages: Sequence[Message]) -> bool:
    """Say whether the model has called a tool since the user last spoke."""
    for message in reversed(messages):
        if type(message) is ToolResult:
            return True
        if type(message) is UserMessage and message.source == "user":
            break
    return False
