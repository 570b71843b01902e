"""The rules of docs/architecture.md that import-linter cannot express. Each test lists what breaks one."""

import ast
import functools
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import snaffle

PACKAGE = Path(snaffle.__file__).parent
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@functools.cache
def modules():
    """Return each module's syntax tree, by its name."""
    files = [
        *PACKAGE.glob("*.py"),
        *(file for part in PACKAGE.iterdir() if part.is_dir() for file in part.rglob("*.py")),
    ]
    return {
        ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            file.read_bytes()
        )
        for file in files
    }


def under(package):
    return {name: tree for name, tree in modules().items() if f"{name}.".startswith(f"{package}.")}


def imports(node, *, at_run_time=False):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom) and not child.level:
            for alias in child.names:
                submodule = f"{child.module}.{alias.name}"
                yield submodule if submodule in modules() else child.module
        elif not (at_run_time and isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)):
            yield from imports(child, at_run_time=at_run_time)


def has_apply(tree):
    return any(
        re.match(r"((async )?def apply\(|apply =|from .* import.* apply\b)", ast.unparse(n))
        for n in tree.body
    )


@functools.cache
def plugins():
    return [name for name, tree in under("snaffle.plugins").items() if has_apply(tree)]


def plugin_of(module):
    return next((plugin for plugin in plugins() if f"{module}.".startswith(f"{plugin}.")), None)


def expect_none(offenders):
    if listed := "\n".join(map(str, offenders)):
        pytest.fail(listed, pytrace=False)


def test_no_plugin_imports_another_plugin():
    assert "snaffle.plugins.models.retry" in plugins()
    expect_none(
        f"{name} imports {other}"
        for name, tree in under("snaffle.plugins").items()
        for other in imports(tree)
        if plugin_of(other) not in (None, plugin_of(name))
    )


def test_a_module_that_plugins_share_is_used_only_in_its_own_group():
    expect_none(
        f"{name} imports {other}"
        for name, tree in under("snaffle.plugins").items()
        for other in imports(tree)
        if other.startswith("snaffle.plugins.") and other.split(".")[2] != name.split(".")[2]
    )


def test_nothing_in_services_is_a_plugin_or_does_io():
    banned = {"fcntl", "httpx2", "shutil", "socket", "sqlite3", "subprocess", "tempfile"}
    acts = re.compile(
        r"(?<![\w.])(?<!def )(open|print)\(|\bos\.(open|stat|environ|replace|listdir)\b"
        r"|\.(read|write)_(text|bytes)\(|\.(exists|mkdir|unlink)\(|\btrio\.(open_tcp|open_file|run_process)"
    )

    def calls(tree):
        return [ast.unparse(node.func) + "(" for node in ast.walk(tree) if isinstance(node, ast.Call)]

    expect_none(
        name
        for name, tree in under("snaffle.services").items()
        if has_apply(tree) or banned.intersection(imports(tree)) or any(map(acts.search, calls(tree)))
    )


def test_every_key_that_a_built_in_plugin_provides_is_a_protocol():
    keys = {
        getattr(importlib.import_module(source), key)
        for tree in under("snaffle.plugins").values()
        for key in re.findall(r"\.provide\((\w+),", ast.unparse(tree))
        for source in [next(n.module for n in ast.walk(tree) if key in imported_names(n))]
    }
    assert {snaffle.Tools, snaffle.Llm, snaffle.Sessions, snaffle.Prompt, snaffle.Agents} <= keys
    expect_none(key for key in keys if not getattr(key, "_is_protocol", False))


def imported_names(node):
    return [alias.name for alias in node.names] if isinstance(node, ast.ImportFrom) else []


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imports(tree, at_run_time=True)) - {name} for name, tree in modules().items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_no_module_uses_the_private_names_of_another():
    def own(tree):
        for node in ast.walk(tree):
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                yield node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield node.attr if ast.unparse(node.value) == "self" else ""

    def used(tree):
        for node in ast.walk(tree):
            yield from imported_names(node)
            if isinstance(node, ast.Attribute):
                yield node.attr

    documented = {"_exit", "_getframe", "_current_frames", "_replace", "_asdict", "_fields"}  # By Python.
    documented.add("_run")  # trio's only hook for seeded scheduling, which pytest-trio uses too.
    expect_none(
        f"{name}: {private}"
        for name, tree in modules().items()
        for private in sorted(set(used(tree)) - set(own(tree)) - documented)
        if re.fullmatch(r"_[^_].*", private)
    )


def test_every_public_class_and_function_has_a_docstring():
    """A plugin's `apply` is described by its module's."""
    expect_none(
        f"{name}.{getattr(node, 'name', '__doc__')}"
        for name, tree in modules().items()
        if name != "snaffle.__main__"
        for node in [tree, *(node for node in tree.body if isinstance(node, (*FUNCTIONS, ast.ClassDef)))]
        if not re.fullmatch("_.*|apply", getattr(node, "name", "module"))
        and not ast.get_docstring(node)
        and "overload" not in map(ast.unparse, getattr(node, "decorator_list", ()))
    )


def test_every_method_of_a_contract_has_a_docstring():
    expect_none(
        f"{name}.{node.name}.{method.name}"
        for name, tree in under("snaffle.services").items()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and any("Protocol" in ast.unparse(base) for base in node.bases)
        for method in node.body
        if isinstance(method, FUNCTIONS) and not ast.get_docstring(method)
        if "overload" not in map(ast.unparse, method.decorator_list)
    )
