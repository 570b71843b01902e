"""Takes a fallback tool out of the registry for as long as another shared tool has its name."""

from snaffle.services.tools import ToolEntry, ToolRegistry


class Fallbacks:
    """Adds and removes a registry's entries, and holds the fallbacks that have given way."""

    def __init__(self, registry: ToolRegistry) -> None:
        self._registry = registry
        self._waiting: dict[str, ToolEntry] = {}
        self._present: dict[str, ToolEntry] = {}

    def add(self, entry: ToolEntry) -> ToolEntry | None:
        """Add `entry`, or return the one that it clashes with."""
        name = entry.tool.name
        if entry.fallback:
            if rival := self._present.get(name) or self._waiting.get(name):
                return rival
            (self._waiting if self._registry.add(entry) else self._present)[name] = entry
            return None
        if not entry.agent and name in self._present:
            self._waiting[name] = self._present.pop(name)
            self._registry.remove(self._waiting[name])
        if rival := self._registry.add(entry):
            self._bring_back(name)
        return rival

    def remove(self, entry: ToolEntry) -> None:
        """Remove an entry that was added."""
        name = entry.tool.name
        if self._waiting.get(name) is entry:
            del self._waiting[name]
            return
        if entry.fallback:
            del self._present[name]
        self._registry.remove(entry)
        self._bring_back(name)

    def _bring_back(self, name: str) -> None:
        if fallback := self._waiting.pop(name, None):
            self.add(fallback)
