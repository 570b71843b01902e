"""Where each bar goes in the Trajectory's timeline. The time between turns is left out."""

import itertools
from collections.abc import Sequence

import attrs

from snaffle.plugins.web.jobs import exited_badly
from snaffle.plugins.web.logs import Log, ToolUse
from snaffle.services.log import (
    AssistantMessage,
    SessionEvent,
    SessionFormat,
    StepStart,
    ToolCalled,
    ToolStarted,
    TurnEnd,
    TurnStart,
    UserMessage,
)

RESOLUTION = 300
"""A bar is at least one part in this many wide. Those that start closer together are drawn as one."""
MAX_TRACKS = 6
"""The lines that a lane can spread over, to show calls that ran at the same time."""


@attrs.define
class Bar:
    """One event, placed in seconds from the start of the chart."""

    seq: int
    label: str
    start: float
    seconds: float = 0.0
    kind: str = ""


@attrs.frozen
class Chart:
    """The tracks of each lane with their bars, the turns above them, and the whole length."""

    lanes: dict[str, list[list[Bar]]]
    turns: list[Bar]
    seconds: float


def has_failed(use: ToolUse) -> bool:
    """Say whether a call gave an error, or its command or job ended badly."""
    if use.job_end:
        return use.job_end.status == "failed"
    return bool(use.result and (use.result.is_error or exited_badly(use.result.card)))


def draw(events: Sequence[SessionEvent], log: Log) -> Chart:
    """Lay out a session's events."""
    inputs, model, tools, turns = list[Bar](), list[Bar](), list[Bar](), list[Bar]()
    now, last, asking = 0.0, None, None
    waiting: dict[str, Bar] = {}
    for event in events:
        if last is not None and not _came_late(event, log):
            now += max(event.time - last, 0)
        last = event.time if last is not None or type(event) is TurnStart else None
        match event:
            case TurnStart():
                turns.append(Bar(event.seq, f"Turn {event.turn}", now))
            case UserMessage():
                inputs.append(Bar(event.seq, f"Input from {event.source}", now))
            case StepStart():
                model.append(asking := Bar(event.seq, f"Step {event.step}", now))
            case AssistantMessage() if asking:
                asking.seq, asking.seconds, asking = event.seq, now - asking.start, None
            case TurnEnd():
                if asking:
                    asking.seconds = now - asking.start
                    if event.reason == "error":
                        asking.seq, asking.kind = event.seq, "failed"
                last = asking = None
            case ToolCalled():
                use = log.uses[event.seq]
                tools.append(Bar(event.seq, event.name, now, use.seconds or 0, "failed" * has_failed(use)))
                waiting[event.call_id] = tools[-1]
            case ToolStarted() if bar := waiting.pop(event.call_id, None):
                if now - bar.start > 0.1:
                    tools.append(
                        Bar(bar.seq, f"Approval of {bar.label}", bar.start, now - bar.start, "waiting")
                    )
                bar.start = now
    total = max(now, 0.001)
    least = total / RESOLUTION
    lanes = {"input": [inputs], "model": [model], "tools": _tracks(tools, log, least)}
    thinned = {name: [_thinned(bars, least) for bars in tracks] for name, tracks in lanes.items()}
    return Chart(thinned, _thinned(turns, least * 6), total)


def _came_late(event: SessionEvent, log: Log) -> bool:
    """A turn that was cut short gets its last events when the session is next opened, perhaps days later."""
    if use := log.uses.get(event.seq):
        return use.was_cut_off
    return event.source == "session" and type(event) is not SessionFormat


def _tracks(bars: list[Bar], log: Log, least: float) -> list[list[Bar]]:
    """Put each of a step's calls on the first track where it covers no other of them."""
    tracks: list[list[Bar]] = [[]]
    in_order = sorted(bars, key=lambda bar: bar.start)
    for _, step in itertools.groupby(in_order, lambda bar: log.places[bar.seq - 1][1]):
        ends = [0.0] * MAX_TRACKS
        for bar in step:
            free = (index for index, end in enumerate(ends) if end <= bar.start)
            if (index := next(free, ends.index(min(ends)))) == len(tracks):
                tracks.append([])
            tracks[index].append(bar)
            ends[index] = bar.start + max(bar.seconds, least)
    return tracks


def _thinned(bars: list[Bar], least: float) -> list[Bar]:
    """A long session has more bars than a screen has pixels. Failures stay apart, and are drawn on top."""
    others, failures = list[Bar](), list[Bar]()
    for bar in bars:
        kept = failures if bar.kind == "failed" else others
        if kept and bar.start - (near := kept[-1]).start < least:
            near.seconds = max(near.seconds, bar.start + bar.seconds - near.start)
        else:
            kept.append(bar)
    return others + failures
