"""Where each bar goes in the Trajectory's timeline. The time between turns is left out."""

from collections.abc import Sequence

import attrs

from snaffle.plugins.web.logs import Log
from snaffle.services.log import (
    AssistantMessage,
    SessionEvent,
    StepStart,
    ToolCalled,
    TurnEnd,
    TurnStart,
    UserMessage,
)

RESOLUTION = 400
"""Bars that start closer together than one part in this many are drawn as one."""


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
    """The bars of each lane, the turns above them, and the whole length."""

    lanes: dict[str, list[Bar]]
    turns: list[Bar]
    seconds: float


def draw(events: Sequence[SessionEvent], log: Log) -> Chart:
    """Lay out a session's events."""
    inputs, model, tools, turns = list[Bar](), list[Bar](), list[Bar](), list[Bar]()
    now, last, asking = 0.0, None, None
    for event in events:
        if last is not None:
            # An interrupted turn gets its end when the session is next opened, perhaps days later.
            now += max(event.time - last, 0) if event.source != "session" else 0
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
                    asking.seconds, asking.kind = now - asking.start, "failed"
                last = asking = None
            case ToolCalled():
                tools += _call_bars(event, log, now)
    total = max(now, 0.001)
    lanes = {"input": inputs, "model": model, "tools": tools}
    return Chart(
        {name: _thinned(bars, total) for name, bars in lanes.items()}, _thinned(turns, total * 8), total
    )


def _call_bars(call: ToolCalled, log: Log, now: float) -> list[Bar]:
    if not (result := log.uses[call.seq].result):
        return [Bar(call.seq, call.name, now)]
    # Only a call that is logged as waiting is logged before its approval.
    waited = result.timings.get("approval", 0) if call.waiting else 0
    kind = "failed" if result.is_error else ""
    ran = Bar(call.seq, call.name, now + waited, result.timings.get("execute", 0), kind)
    return [Bar(call.seq, f"Approval of {call.name}", now, waited, "waiting"), ran] if waited > 0.1 else [ran]


def _thinned(bars: list[Bar], total: float) -> list[Bar]:
    """A long session has more bars than a screen has pixels. A failure still shows."""
    kept: list[Bar] = []
    for bar in bars:
        if kept and bar.start - (near := kept[-1]).start < total / RESOLUTION:
            near.seconds = max(near.seconds, bar.start + bar.seconds - near.start)
            if bar.kind == "failed":
                near.seq, near.label, near.kind = bar.seq, bar.label, bar.kind
        else:
            kept.append(bar)
    return kept
