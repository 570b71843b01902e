"""The config tree: a profile's rows, changed by patches, and kept mounted as plugins.

Read it in this order: `rows`, `merge`, `tree`, `change`.
"""

from snaffle.kernel.tree.rows import Origin, Row
from snaffle.kernel.tree.tree import Changed, ChangeFailed, Tree

__all__ = ["ChangeFailed", "Changed", "Origin", "Row", "Tree"]
