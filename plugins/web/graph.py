"""Lays out the dependency graph in columns, each plugin to the right of all that it needs."""

from collections.abc import Mapping, Sequence

import attrs

WIDTH, HEIGHT = 132, 28
COLUMN, ROW = 184, 40


@attrs.frozen
class Layout:
    """Where each node of the graph goes, in pixels."""

    places: dict[str, tuple[int, int]]
    width: int
    height: int
    node_width: int = WIDTH


def lay_out(needs: Mapping[str, Sequence[str]]) -> Layout:
    """Put the nodes in columns, each to the right of those that it needs."""
    depths = dict.fromkeys(needs, 0)
    # Rows can need each other through their children. The bound ends such a cycle.
    for _ in range(min(len(needs), 12)):
        depths = {id: max((depths[other] + 1 for other in needs[id]), default=0) for id in needs}
    needed = {other for others in needs.values() for other in others}
    loose = [id for id in needs if not needs[id] and id not in needed]
    places: dict[str, tuple[int, int]] = {}

    def pull(id: str) -> float:
        """The height of what it needs: being level with that keeps edges from crossing."""
        heights = [places[other][1] for other in needs[id] if other in places]
        return sum(heights) / len(heights) if heights else 0

    levels = sorted(set(depths.values()))
    columns = [[id for id in needs if depths[id] == depth and id not in loose] for depth in levels]
    tallest = max(map(len, columns), default=0)
    for column, ids in enumerate(columns):
        for row, id in enumerate(sorted(ids, key=pull)):
            places[id] = column * COLUMN + 2, (2 * row + tallest - len(ids)) * ROW // 2 + 2
    for index, id in enumerate(loose):
        row, column = divmod(index, len(columns))
        places[id] = column * COLUMN + 2, (tallest + 1 + row) * ROW + 2
    width, height = (max((place[axis] for place in places.values()), default=0) for axis in (0, 1))
    return Layout(places, width + WIDTH + 2, height + HEIGHT + 2)
