"""The config tree: rows, changed by YAML patches, and kept mounted as plugins. It needs only the kernel.

Read it in this order: `rows`, `merge`, `layers`, `tree`, `change`, `watching`.
"""

from snaffle.kernel.tree.events import Changed, ChangeFailed
from snaffle.kernel.tree.programs import Process, Program
from snaffle.kernel.tree.rows import Origin, Row
from snaffle.kernel.tree.tree import Tree
from snaffle.kernel.tree.watching import watch

__all__ = ["ChangeFailed", "Changed", "Origin", "Process", "Program", "Row", "Tree", "watch"]
