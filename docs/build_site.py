"""Gathers the manual in build/manual, where `make docs` has Zensical build it.

The pages are written to be read in a clone too, so their links are paths in the repository. Each source
file that they link to becomes a page, as do the README and each module of the API reference.
"""

import os
import pkgutil
import re
import shutil
from pathlib import Path

from ruamel.yaml import YAML

import snaffle
import snaffle.kernel
import snaffle.services
import snaffle.testing

DOCS = Path(__file__).resolve().parent
REPO = DOCS.parent
BUILD = REPO / "build/manual"
TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}
CODE_OR_LINK = re.compile(r"^```.*?^```$|\]\((?!https?:)(?P<path>[^)#\s]+)", re.MULTILINE | re.DOTALL)

FRONT_DOORS = {
    "snaffle.harness": ["open_harness", "Harness", "OpeningAgent"],
    "snaffle.asking": None,
    "snaffle.aio": None,
    "snaffle.aio.ag_ui": None,
    "snaffle.kernel": None,
    "snaffle.kernel.tree": None,
    "snaffle.testing": snaffle.testing.__all__,
}
"""Each module with the names to show, or None for all of its public ones."""
SERVICES = [module.name for module in pkgutil.iter_modules(snaffle.services.__path__, "snaffle.services.")]


def main() -> None:
    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(DOCS, BUILD / "docs", ignore=shutil.ignore_patterns("*.md", "*.py", "*.yml"))
    linked: set[Path] = set()
    for page in [*DOCS.glob("*.md"), *(REPO / name for name in TOP_PAGES)]:
        write(address(page), relink(page, linked) + (exports() if page.name == "api.md" else ""))
    for path in linked:
        write(address(path), listing(path))
    for module in [*FRONT_DOORS, *SERVICES]:
        write(f"api/{module}.md", reference(module))

    config = YAML().load(DOCS / "site.yml")
    [section] = [entry["API"] for entry in config["nav"] if "API" in entry]
    section += [{module: f"api/{module}.md"} for module in FRONT_DOORS]
    section.append({"snaffle.services": [{name.split(".")[-1]: f"api/{name}.md"} for name in SERVICES]})
    options = config["plugins"][-1]["mkdocstrings"]["handlers"]["python"]["options"]
    options["extensions"] = [str(DOCS / "docstring_examples.py")]
    YAML().dump(config, BUILD / "mkdocs.yml")


def write(name: str, text: str) -> None:
    file = BUILD / "docs" / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")


def address(path: Path) -> str:
    """Return the place in the site of a file or folder of the repository."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    name = path.relative_to(REPO).as_posix()
    return TOP_PAGES.get(name, f"source/{name.replace('.', '-')}.md")


def relink(page: Path, linked: set[Path]) -> str:
    """Return the page with its links leading into the site, and add the sources among them to `linked`."""

    def replace(found: re.Match[str]) -> str:
        if not found["path"]:
            return found[0]
        path = Path(os.path.normpath(page.parent / found["path"]))
        if address(path).startswith("source/"):
            linked.add(path)
        return f"]({address(path)}"

    text = CODE_OR_LINK.sub(replace, page.read_text("utf-8"))
    # In a table, GitHub needs a backslash before a bar in code, and Zensical would show it.
    return re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "|"), text)


def listing(path: Path) -> str:
    """Return a page that shows a file, or the files of a folder."""
    parts = ["---\nsearch: {exclude: true}\n---", f"# `{path.relative_to(REPO)}`"]
    for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
        language = {".py": "python", ".yml": "yaml", ".toml": "toml"}.get(file.suffix, "text")
        parts.append(f'`````{language} title="{file.name}"\n{file.read_text("utf-8")}\n`````')
    return "\n\n".join(parts)


def reference(module: str) -> str:
    """Return a page that mkdocstrings fills from the module's docstrings."""
    members = FRONT_DOORS.get(module)
    return f"# {module}\n\n::: {module}\n" + (f"    options: {{members: {members}}}\n" if members else "")


def exports() -> str:
    """Link each name of the package to its entry in the reference."""
    homes = {name: getattr(snaffle, name).__module__ for name in snaffle.__all__}
    homes |= {name: "snaffle.kernel" for name in snaffle.__all__ if name in snaffle.kernel.__all__}
    return "\n" + ", ".join(f"[`{name}`][{home}.{name}]" for name, home in homes.items()) + "\n"


if __name__ == "__main__":
    main()
