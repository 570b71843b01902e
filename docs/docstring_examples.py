"""Shows a docstring's example as code in the API reference.

An example is indented, but ruff takes that indent away when no prose follows it.
"""

import ast
import contextlib
import re
import textwrap
from typing import Any

import griffe


class IndentExamples(griffe.Extension):
    """Indents the paragraphs at the end of a docstring that are all Python."""

    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if not obj.docstring:
            return
        text = obj.docstring.value
        for gap in re.finditer(r"\n\n", text):
            with contextlib.suppress(SyntaxError):
                ast.parse(example := text[gap.end() :])
                obj.docstring.value = text[: gap.end()] + textwrap.indent(example, "    ")
                return
