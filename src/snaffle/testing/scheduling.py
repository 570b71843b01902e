"""Puts the order in which trio runs its tasks under a seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from trio._core import _run


class _InOrder(random.Random):
    def shuffle(self, batch: Any) -> None:
        batch.reverse()  # trio sorts them by age, and takes them from the end.


@contextmanager
def seeded_scheduler(seed: int) -> Iterator[None]:
    """Make trio's choices repeatable. With 0, the oldest of the tasks that are ready always runs first.

    These are the hooks that trio keeps for Hypothesis and pytest-trio.
    """
    order = random.Random(seed) if seed else _InOrder()
    with mock.patch.multiple(_run, _ALLOW_DETERMINISTIC_SCHEDULING=True, _r=order):
        yield
