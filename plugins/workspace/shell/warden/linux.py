"""The C library, for the system calls that Python does not wrap."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)


def check(result: int) -> int:
    """Return what a C function returned, or raise the `OSError` that it stands for."""
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result


def syscall(number: int, *arguments: int | bytes) -> int:
    """Make a system call. Bytes are passed by their address."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    return check(libc.syscall(*words))


def parents(path: str) -> list[str]:
    """Return the folders that lead to an absolute path, from the root down."""
    return [path[:index] or "/" for index, letter in enumerate(path) if letter == "/"]
