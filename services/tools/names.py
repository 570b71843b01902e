"""Resolves quoted names in type hints, also those that are local or imported only for the type checker."""

import ast
import inspect
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any


def resolve(hint: Any, written_in: Any, known: dict[str, Any]) -> Any:
    """Return a hint of a function or class with no quoted names left in it. Raises `NameError`."""
    written_in = inspect.unwrap(written_in)
    holder = types.SimpleNamespace(__annotations__={"hint": hint})
    scope = getattr(written_in, "__globals__", None) or getattr(inspect.getmodule(written_in), "__dict__", {})
    known = {name: value for name, value in known.items() if name not in scope}
    hints = _finding_names(lambda found: typing.get_type_hints(holder, scope, found, True), written_in, known)
    return hints["hint"]


def field_hints(record: type) -> dict[str, Any]:
    """Return the hints of a record's fields. Raises `NameError`."""
    known = {record.__name__: record}
    return _finding_names(lambda found: typing.get_type_hints(record, None, found, True), record, known)


def _finding_names(
    evaluate: Callable[[dict[str, Any]], dict[str, Any]], written_in: Any, known: dict[str, Any]
) -> dict[str, Any]:
    found = {each.__name__: each for each in getattr(written_in, "__type_params__", ())} | known
    while True:
        try:
            return evaluate(found)
        except NameError as error:
            if not error.name or error.name in found:
                raise
            found[error.name] = _find(error.name, written_in)


def _find(name: str, written_in: Any) -> Any:
    """Look in the function or class body that is making the tool, and then under `if TYPE_CHECKING`."""
    frame, module = inspect.currentframe(), inspect.getmodule(written_in)
    enclosing = getattr(written_in, "__qualname__", "").split(".")[:-1]
    while frame := frame and frame.f_back:
        is_around = frame.f_code.co_name in enclosing and frame.f_globals["__name__"] == written_in.__module__
        if is_around and name in frame.f_locals:
            return frame.f_locals[name]
    for statement in _imports_for_the_checker(module):
        for alias in statement.names:
            if (alias.asname or alias.name.partition(".")[0]) == name:
                statement.names, scope = [alias], {"__package__": getattr(module, "__package__", None)}
                try:
                    exec(compile(ast.Module([statement], []), "<type hints>", "exec"), scope)
                except ImportError as error:
                    raise NameError(
                        f'"{name}" is needed at run time, and its import failed: {error}'
                    ) from None
                return scope[name]
    raise NameError(f'"{name}" is not defined. Define or import it at the top level of the module')


def _imports_for_the_checker(module: types.ModuleType | None) -> Iterator[ast.Import | ast.ImportFrom]:
    try:
        tree = ast.parse(inspect.getsource(module) if module else "")
    except (OSError, TypeError, SyntaxError):  # It has no source, as at a prompt.
        return
    for block in ast.walk(tree):
        if isinstance(block, ast.If) and ast.unparse(block.test).rpartition(".")[2] == "TYPE_CHECKING":
            yield from (each for each in block.body if isinstance(each, ast.Import | ast.ImportFrom))
