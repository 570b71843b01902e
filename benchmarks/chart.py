"""Draws each ratio as a bar, with its spread and its goal."""

import html
import math

from benchmarks.report import Ratio, figure

_WIDTH, _LEFT, _BARS, _TOP, _ROW = 860, 300, 370, 62, 26


def svg(ratios: list[Ratio]) -> str:
    most = max((max(ratio.high, ratio.goal.factor) for ratio in ratios), default=1)
    step = math.ceil(most / 10)
    bottom = _TOP + _ROW * len(ratios)

    def x(value: float) -> int:
        return _LEFT + round(_BARS * value / most)

    parts = [
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-size="15" font-weight="bold">The best peer\'s cost over Snaffle\'s</text>',
        '<text x="12" y="42" fill="#555">CPU time or memory; longer is better. The black mark is the goal,'
        " the thin line is the spread, and an orange bar misses its goal.</text>",
    ]
    for tick in range(0, int(most) + 1, step):
        parts += [
            f'<path d="M{x(tick)} {_TOP}V{bottom}" stroke="#ddd"/>',
            f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle" fill="#555">{tick}×</text>',
        ]
    for index, ratio in enumerate(ratios):
        y = _TOP + _ROW * index + _ROW // 2
        colour = "#5b9bd5" if ratio.met else "#f0a04b"
        label = f"{figure(ratio.median)}× {ratio.rival}"
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{html.escape(ratio.title)}</text>',
            f'<path d="M{_LEFT} {y}H{x(ratio.median)}" stroke="{colour}" stroke-width="16"/>',
            f'<path d="M{x(ratio.low)} {y}H{x(ratio.high)}" stroke="#333"/>',
            f'<path d="M{x(ratio.goal.factor)} {y - 11}v22" stroke="#000" stroke-width="2"/>',
            f'<text x="{x(max(ratio.high, ratio.goal.factor)) + 8}" y="{y + 4}">{html.escape(label)}</text>',
        ]
    size = f'viewBox="0 0 {_WIDTH} {bottom + 28}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
