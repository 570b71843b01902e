"""The places that hold secrets, and those that hold what will later run outside the sandbox."""

import sys
from collections.abc import Iterable
from pathlib import Path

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


def loaded(files: Iterable[Path]) -> list[Protected]:
    """Return what Snaffle would load at its next start: `files`, its own code and its Python."""
    package = Path(__file__).resolve().parents[2]
    own = [Path(__file__).parents[2], *(package / part for part in ("kernel", "services", "plugins"))]
    places = [Protected(path.resolve()) for path in (*own, Path(sys.prefix), Path(sys.base_prefix))]
    for file in files:
        if file.suffix != ".py":
            places.append(Protected(file, b""))
            continue
        places.append(Protected(file))
        if file.name != "__init__.py":  # A package of the same name would be imported in its place.
            places.append(Protected(file.with_suffix("") / "__init__.py"))
        if (bytecode := file.with_name("__pycache__")).exists():
            places.append(Protected(bytecode.resolve()))
    return places


async def dotfiles(fs: Fs, workspace: Path) -> list[Protected]:
    """Shells, git and the desktop run what they find in the dotfiles of the user's home folder."""
    home = fs.resolve("~", workspace)
    if await fs.kind(home) != "folder":
        return []
    names = {".ssh", ".config", *(entry.name for entry in await fs.list(home) if entry.name.startswith("."))}
    places = [fs.resolve(name, home) for name in names]
    # A link may lead to the workspace itself, which the user has chosen to work on.
    return [Protected(place) for place in places if place != workspace]
