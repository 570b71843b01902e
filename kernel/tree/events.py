"""What a tree announces: one event for each change after boot. `str()` of one is a line for the user."""

import attrs

from snaffle.kernel import Emit


@attrs.frozen
class Changed(Emit, name="config/changed"):
    """A change has been applied. These are ids of rows: none if it only undid a broken edit."""

    added: tuple[str, ...] = ()
    reloaded: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def __str__(self) -> str:
        groups = {"Loaded": self.added, "Reloaded": self.reloaded, "Unloaded": self.removed}
        news = " ".join(f"{verb} {', '.join(ids)}." for verb, ids in groups.items() if ids)
        return news or "The files are back to what is running."


@attrs.frozen
class ChangeFailed(Emit, name="config/failed"):
    """A change was refused or rolled back, because of `error`."""

    error: Exception

    def __str__(self) -> str:
        return "The change was not applied, and the old version stays."
