"""The places that hold secrets, and those that hold what will later run outside the sandbox.

Paths are as they are named, with their links. The policy resolves them.
"""

import functools
import sys
from collections.abc import Iterable
from pathlib import Path

from snaffle.kernel import Plugin
from snaffle.services.fs import Fs
from snaffle.services.shell import Protected

CREDENTIALS = (
    "~/.ssh",
    "~/.gnupg",
    "~/.aws",
    "~/.azure",
    "~/.kube",
    "~/.docker",
    "~/.oci",
    "~/.netrc",
    "~/.git-credentials",
    "~/.npmrc",
    "~/.pypirc",
    "~/.pgpass",
    "~/.vault-token",
    "~/.password-store",
    "~/.cargo/credentials",
    "~/.cargo/credentials.toml",
    "~/.gem/credentials",
    "~/.terraform.d/credentials.tfrc.json",
    "~/.cache/huggingface/token",
    "~/.cache/huggingface/stored_tokens",
    "~/.claude/.credentials.json",
    "~/.codex/auth.json",
    "~/.config/gcloud",
    "~/.config/gh",
    "~/.config/glab-cli",
    "~/.config/git/credentials",
    "~/.config/op",
    "~/.config/rclone",
    "~/.config/google-chrome",
    "~/.config/chromium",
    "~/.mozilla",
    "~/.local/share/keyrings",
    "~/Library/Keychains",
    "/run/secrets",
    "/run/user",
    "/etc/shadow",
)


def loaded(files: Iterable[Path], plugins: Iterable[Plugin]) -> list[Protected]:
    """Return what Snaffle would load at its next start: `files`, the plugins, its own code and its Python."""
    namespaces = [
        getattr(each.target, "__globals__", getattr(each.target, "__dict__", {})) for each in plugins
    ]
    foreign = [names for names in namespaces if not names.get("__name__", "").startswith("snaffle.")]
    sources = {Path(file).absolute() for names in foreign if (file := names.get("__file__"))}
    places = list(_installation())
    for named in sources.union(files):
        if (file := named.resolve()).suffix != ".py":
            places.append(Protected(named, b""))
            continue
        places += [Protected(named), Protected(file.with_name("__pycache__"))]
        if file.name != "__init__.py":  # A package of the same name would be imported in its place.
            places.append(Protected(file.with_suffix("") / "__init__.py"))
    return places


@functools.cache
def _installation() -> tuple[Protected, ...]:
    package = Path(__file__).parents[3]
    own = [package, *(package / part for part in ("kernel", "services", "plugins"))]
    return tuple(Protected(path.absolute()) for path in (*own, Path(sys.prefix), Path(sys.base_prefix)))


async def dotfiles(fs: Fs, workspace: Path) -> list[Protected]:
    """Shells, git and the desktop run what they find in the dotfiles of the user's home folder."""
    home = fs.resolve("~", workspace)
    if await fs.kind(home) != "folder":
        return []
    names = {".ssh", ".config", *(entry.name for entry in await fs.list(home) if entry.name.startswith("."))}
    # A link may lead to the workspace itself, which the user has chosen to work on.
    return [Protected(home / name) for name in names if fs.resolve(name, home) != workspace]
