"""Loads a model into mistral.rs. Quantised weights are kept on disk, so that later starts are quick."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mistralrs

from snaffle.plugins.models.local.protocol import Report, Status


def load(path: Path, quantization: str, template: str, report: Callable[[Report], None]) -> mistralrs.Runner:
    """Return a runner that takes its one message as the whole prompt. Raises `ValueError`."""
    os.environ |= {"HF_HUB_OFFLINE": "1", "RUST_LOG": "error", "NO_COLOR": "1"}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".jinja") as verbatim:
        # The real template stays as a comment, since mistral.rs learns a model's markup from its text.
        # It drops a <tool_call> token from replies, unless that text makes the model seem one that thinks.
        markup = template.replace("#}", "").replace("<tool_call>", "<tool_call><think></think>")
        verbatim.write("{#" + markup + " #}{{ messages[0]['content'] }}")
        verbatim.flush()

        def run(which: Any, quantization: str | None = None) -> mistralrs.Runner:
            try:
                return mistralrs.Runner(
                    which,
                    in_situ_quant=quantization,
                    jinja_explicit=verbatim.name,
                    max_seqs=1,
                    prefix_cache_n=2,  # Each conversation that is kept can take gigabytes.
                    token_source="none",
                )
            except ValueError as error:
                raise ValueError(f"mistral.rs cannot load {path}: {error}") from None

        if not path.is_dir():
            return run(mistralrs.Which.GGUF(str(path.parent), path.name))
        if not quantization:
            return run(mistralrs.Which.Plain(str(path)))
        try:
            return _kept(path, quantization, run, report)
        except OSError as error:
            report(Status(f"The quantised weights cannot be kept, so each start makes them anew: {error}"))
            return run(mistralrs.Which.Plain(str(path)), quantization)


def _kept(
    source: Path, quantization: str, run: Callable[..., mistralrs.Runner], report: Callable[[Report], None]
) -> mistralrs.Runner:
    """Load the kept weights, making them first if they are missing, damaged or older than their source."""
    from huggingface_hub.constants import HF_ASSETS_CACHE  # The worker sets the hub's options before this.

    name = hashlib.sha256(os.fsencode(source.resolve()) + quantization.upper().encode()).hexdigest()[:16]
    folder = Path(HF_ASSETS_CACHE, "snaffle", name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    stamp = folder.with_suffix(".stamp")
    with stamp.open("a+") as made:
        fcntl.flock(made, fcntl.LOCK_EX)  # Another process may be writing these weights.
        made.seek(0)
        if made.read() != _state(source, folder):
            shutil.rmtree(folder, ignore_errors=True)
            # Only the source's size is known beforehand, and the quantised weights are smaller.
            needed = sum(file.stat().st_size for file in source.glob("*.safetensors"))
            if shutil.disk_usage(folder.parent).free < needed:
                raise OSError(f"{folder.parent} has too little room.")
            folder.mkdir()
            report(Status(f"Quantising it to {quantization}, once. The result is kept in {folder}."))
            # All the weights wait in memory for their turn. A CPU's default type would take twice the room.
            half, target = mistralrs.ModelDType.BF16, str(folder / "model.uqff")
            run(mistralrs.Which.Plain(str(source), write_uqff=target, dtype=half), quantization)
            made.truncate(0)
            made.write(_state(source, folder))
        return run(mistralrs.Which.Plain(str(folder), from_uqff=sorted(map(str, folder.glob("*.uqff")))))


def _state(*folders: Path) -> str:
    """Describe the files and the library, so that a change in either shows."""
    files = [(file, file.stat()) for folder in folders for file in sorted(folder.glob("*")) if file.is_file()]
    return ascii([version("mistralrs"), *((file.name, at.st_size, at.st_mtime_ns) for file, at in files)])
