"""Names a plugin that blocks the event loop, with the line.

A thread looks at the loop's stack a few times a second. If it finds a plugin's code there, it asks the loop
for a sign of life. So tasks pay nothing for each step, and an idle loop is not woken.
"""

import inspect
import logging
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from types import FrameType, ModuleType

import attrs
import msgspec
import trio

from snaffle.kernel import Context, Plugin
from snaffle.services.host import Notice

_LOOKS = 4
"""How many times a block is seen before it is reported."""
_ADVICE = (
    "Await instead, or move the work to a thread with trio.to_thread.run_sync(),"
    ' or give the plugin its own process with "process: true" on its row.'
)


@attrs.frozen
class Config:
    """How long a plugin may block the event loop."""

    after: float = attrs.field(default=0.5, validator=attrs.validators.gt(0))
    """Seconds that a plugin may block for without a warning."""
    stuck_after: float = attrs.field(default=5.0, validator=attrs.validators.gt(0))
    """Seconds after which the warning is logged at once, as the loop may never be free to deliver it."""


class _Culprit(msgspec.Struct, frozen=True):
    plugin: str
    place: str

    def warning(self, verb: str, seconds: float) -> str:
        return f"{self.plugin} {verb} the event loop for {seconds:.1f} s. {_ADVICE}\n  {self.place}"


class _Watch:
    def __init__(self, ctx: Context, config: Config) -> None:
        self._ctx, self._config = ctx, config
        self._token, self._loop = trio.lowlevel.current_trio_token(), threading.get_ident()
        self._interval = config.after / _LOOKS
        self._stopped = threading.Event()
        self._told: set[_Culprit] = set()
        self._thread = threading.Thread(target=self._run, name="snaffle watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        """Count looks and not seconds, so that a suspended process blames nobody."""
        entry, alive, culprit, looks = None, threading.Event(), None, 0
        while not self._stopped.wait(self._interval):
            if not (frames := _plugin_frames(sys._current_frames().get(self._loop))):
                entry = None
                continue
            if frames[-1] is not entry or alive.is_set():
                entry, alive, culprit, looks = frames[-1], threading.Event(), None, 0
                self._token.run_sync_soon(alive.set)
                continue
            looks += 1
            seconds = looks * self._interval
            if looks >= _LOOKS and not culprit:
                with suppress(RuntimeError):  # The loop has woken, and changed the tree under us.
                    culprit = _culprit(frames, self._ctx.kernel.plugins())
                if culprit:
                    self._token.run_sync_soon(self._tell, culprit, time.monotonic() - seconds)
            if culprit and looks == max(_LOOKS, round(self._config.stuck_after / self._interval)):
                logging.getLogger("snaffle").warning("%s", culprit.warning("has been blocking", seconds))

    def _tell(self, culprit: _Culprit, began: float) -> None:
        """Runs on the loop, as soon as the block has ended."""
        if culprit not in self._told:
            self._told.add(culprit)
            self._ctx.emit(Notice(culprit.warning("blocked", time.monotonic() - began), "warning"))


def _plugin_frames(innermost: FrameType | None) -> list[FrameType]:
    """Return the frames of other people's code that Snaffle has called in this task, innermost first."""
    stack = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    # Only the running task's frames are in a coroutine. Those around them started the loop.
    while stack and not (
        _package(stack[-1]) == "snaffle" and stack[-1].f_code.co_flags & inspect.CO_COROUTINE
    ):
        stack.pop()
    return [frame for frame in stack if _package(frame) not in ("snaffle", "trio", "outcome")]


def _culprit(frames: list[FrameType], plugins: list[Plugin]) -> _Culprit | None:
    """Find the plugin whose module is on the stack, or else those whose package or folder is."""
    modules = {plugin.name: _module(plugin) for plugin in plugins}
    on_stack = [str(frame.f_globals.get("__name__")) for frame in frames]
    own = next((module for module in on_stack if module in modules.values()), None)
    for frame in frames:
        kin = {
            name: module for name, module in modules.items() if module.partition(".")[0] == _package(frame)
        }
        if kin:
            names = [name for name, module in kin.items() if module == own] or list(kin)
            line = traceback.extract_stack(frame, 1)[0]
            return _Culprit(" or ".join(names), f"{line.filename}:{line.lineno}: {line.line}")
    return None


def _module(plugin: Plugin) -> str:
    target = plugin.target.func if isinstance(plugin.target, partial) else plugin.target
    return target.__name__ if isinstance(target, ModuleType) else str(getattr(target, "__module__", ""))


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def apply(ctx: Context, config: Config) -> None:
    """Watch the event loop until this plugin is unloaded."""
    ctx.defer(_Watch(ctx, config).stop)
