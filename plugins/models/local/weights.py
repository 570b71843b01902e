"""Finds a model's files: in a folder, in the Hugging Face cache, or by downloading them into it."""

import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors

from snaffle.plugins.models.local.protocol import Downloaded, Report, Status

_FORMS = "Name a model as local/ORG/NAME, local/ORG/NAME/FILE.gguf, local/./FOLDER or local//FOLDER."


class Unavailable(Exception):
    """Says why there are no files to load, and what to do."""


def locate(name: str, report: Callable[[Report], None]) -> Path:
    """Return a folder of safetensors weights, or a GGUF file."""
    # Only a name that looks like a path is one, so a folder in the workspace cannot pose as a hub model.
    if name.startswith(("/", ".", "~")):
        path = Path(name).expanduser().absolute()
        if path.is_dir():
            return path / _choose((entry.name for entry in path.iterdir()), "")[0]
        if path.is_file() and path.suffix == ".gguf":
            return path
        raise Unavailable(f"there is no folder or GGUF file at {path}.")
    if "/" not in name:
        raise Unavailable(f"that is neither a Hugging Face model nor a path. {_FORMS}")
    owner, model, *inside = name.split("/")
    repo, file = f"{owner}/{model}", "/".join(inside)
    try:
        with suppress(errors.CachedRepoTreeNotFoundError, errors.LocalEntryNotFoundError, Unavailable):
            target, files = _choose((entry.path for entry in hub.get_cached_repo_tree(repo)), file)
            return Path(hub.snapshot_download(repo, allow_patterns=files, local_files_only=True), target)
        return _download(repo, file, report)
    except errors.HFValidationError:
        raise Unavailable(f"that is not the name of a Hugging Face model. {_FORMS}") from None
    except errors.GatedRepoError:
        raise Unavailable("the model is gated. Accept its terms on Hugging Face, and set HF_TOKEN.") from None
    except errors.RepositoryNotFoundError:
        raise Unavailable("Hugging Face has no such model. If it is private, set HF_TOKEN.") from None
    except errors.HfHubHTTPError as error:
        raise Unavailable(f"Hugging Face refused the download: {error}") from None
    except (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        raise Unavailable(f"it is not downloaded yet, and Hugging Face cannot be reached: {error}") from None


def _choose(listing: Iterable[str], file: str) -> tuple[str, list[str]]:
    """Return what to load, and the files that takes. Repositories often hold several forms of a model."""
    names = sorted(listing)
    ggufs = [name for name in names if name.endswith(".gguf")]
    if file in ggufs:
        return file, [file]
    top = [name for name in names if "/" not in name]
    weights = [name for name in top if name.endswith(".safetensors")]
    weights = [name for name in weights if name.startswith("model")] or weights
    if not file and weights and "config.json" in top:
        return "", [*(name for name in top if name.endswith((".json", ".jinja"))), *weights]
    if not file and len(ggufs) == 1:
        return ggufs[0], ggufs
    if ggufs:
        raise Unavailable(f"end the model's name with one of its files: {', '.join(ggufs)}.")
    if file:
        raise Unavailable(f'it has no GGUF file "{file}". {_FORMS}')
    raise Unavailable("it has neither safetensors weights with a config.json, nor a GGUF file.")


def _download(repo: str, file: str, report: Callable[[Report], None]) -> Path:
    target, files = _choose(hub.list_repo_files(repo), file)
    plan = hub.snapshot_download(repo, allow_patterns=files, dry_run=True)
    missing = [entry for entry in plan if entry.will_download]
    if total := sum(entry.file_size or 0 for entry in missing):
        cache = Path(hub.constants.HF_HUB_CACHE)
        cache.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(cache).free) < total:
            raise Unavailable(
                f"it takes {_size(total)}, and {cache} has {_size(free)} free. "
                "Make room, or set HF_HOME to a folder on another disk."
            )
        report(Status(f"Downloading {repo} ({_size(total)}) from Hugging Face to {cache}."))
        meter: Any = _Meter(total, report)
        # One by one on this thread, which is the one that a signal interrupts.
        for entry in missing:
            hub.hf_hub_download(repo, entry.filename, revision=entry.commit_hash, tqdm_class=meter)
    # This records the revision, by which the files are found offline.
    return Path(hub.snapshot_download(repo, allow_patterns=files), target)


class _Meter:
    """Stands in for the hub's progress bar for each file, and counts across them all."""

    def __init__(self, total: int, report: Callable[[Report], None]) -> None:
        self._done, self._total, self._report = 0, total, report

    def __call__(self, **options: object) -> "_Meter":
        return self

    def __enter__(self) -> "_Meter":
        return self

    def __exit__(self, *raised: object) -> None:
        pass

    def update(self, count: int) -> None:
        self._done += count
        self._report(Downloaded(self._done, self._total))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, round(count / 1e6))} MB"
