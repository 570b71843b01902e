"""Reads the metadata at the start of a GGUF file. The `gguf` package needs numpy, and seconds for this."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_MAX_STRING = 1 << 26


def metadata(path: Path) -> dict[str, Any]:
    """Return the file's keys and values. Raises `ValueError` if it is not a whole GGUF file."""
    with path.open("rb") as file:
        try:
            if file.read(4) == b"GGUF":
                _version, _tensors, count = struct.unpack("<IQQ", file.read(20))
                return {_string(file): _value(file, _number(file, "I")) for _ in range(count)}
        except (struct.error, KeyError, RecursionError):
            pass
    raise ValueError(f"cannot load {path}: it is not a GGUF file, or it is damaged.")


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return _string(file)
    if kind == _ARRAY:
        kind, count = struct.unpack("<IQ", file.read(12))
        return [_value(file, kind) for _ in range(count)]
    return _number(file, _NUMBERS[kind])


def _string(file: BinaryIO) -> str:
    if (size := _number(file, "Q")) > _MAX_STRING:
        raise struct.error
    return file.read(size).decode(errors="replace")


def _number(file: BinaryIO, code: str) -> Any:
    return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]
