"""`${VAR}` and `${VAR:-default}` in a patch file's strings. `$${` is a literal `${`.

`${env:VAR}`, as editors write it in their MCP settings, means `${VAR}`.
"""

import os
import re
from typing import Any

from snaffle.kernel import ConfigText
from snaffle.kernel.tree.rows import Origin

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:(?:env:)?(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^{}]*))?\})?")


def expand(raw: Any, origin: Origin) -> Any:
    """Return `raw` with each string from a file as a `ConfigText`. Those from Python are left as they are."""
    if type(raw) is dict:
        return {key: expand(value, origin.at(key)) for key, value in raw.items()}
    if type(raw) is list:
        return [expand(item, origin.at(index)) for index, item in enumerate(raw)]
    if not (isinstance(raw, str) and origin.folder):
        return raw
    names: list[str] = []

    def value(reference: re.Match[str]) -> str:
        name, default = reference["name"], reference["default"]
        if reference[0] == "$${":
            return "${"
        if not name:
            raise origin.error("write a variable as ${NAME} or ${NAME:-default}, and a literal ${ as $${.")
        names.append(f"${{{name}}}")
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            import difflib

            close = "".join(
                f' Did you mean "{n}"?' for n in difflib.get_close_matches(name, os.environ, 1, 0.8)
            )
            advice = f"Set it, or give a default: ${{{name}:-value}}."
            raise origin.error(f"the environment variable {name} is not set. {advice}{close}")
        return os.environ[name]

    return ConfigText(_REFERENCE.sub(value, raw), origin.folder, " ".join(names) or None)
