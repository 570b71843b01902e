"""The system calls that namespaces do not contain.

A Unix socket of the host can be reached through a read-only mount, wherever it is. So a confined command gets
only the kinds of Unix socket that Landlock or the warden guards. It never gets io_uring, which goes round
these filters, or the kernel's keyring.
"""

import errno
import socket
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Calls(NamedTuple):
    """The numbers of the system calls on one kind of machine."""

    architecture: int
    socket: int
    socketpair: int
    keyring: tuple[int, ...]
    seccomp: int
    folders: dict[str, int]
    """The calls that make or move a folder, by name."""
    addresses: dict[str, int]
    """The calls that give a socket an address, by name."""


_X86_FOLDERS = {"mkdir": 83, "mkdirat": 258, "rename": 82, "renameat": 264, "renameat2": 316}
_ARM_FOLDERS = {"mkdirat": 34, "renameat": 38, "renameat2": 276}
MACHINES = {
    "x86_64": Calls(0xC000003E, 41, 53, (248, 249, 250), 317, _X86_FOLDERS, {"bind": 49, "connect": 42}),
    "aarch64": Calls(0xC00000B7, 198, 199, (217, 218, 219), 277, _ARM_FOLDERS, {"bind": 200, "connect": 203}),
}
CONNECTED = (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
"""The kinds of socket that reach others only through `connect`. A datagram can be sent to any address."""
_IO_URING_SETUP, _X32 = 425, 0x40000000
_LOAD, _AND, _EQUALS, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _HAND_OVER, _REFUSE, _KILL = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.EPERM, 0x80000000

Instruction = tuple[int, int, int, int]
"""An operation, how many instructions to skip if it is true and if it is false, and an operand."""


def refusing(calls: Calls, unix_kinds: Sequence[int] = ()) -> bytes:
    """Return the filter that every confined command is under, as classic BPF."""
    kind = [(_LOAD, 0, 0, _SECOND_ARGUMENT), (_AND, 0, 0, 0xF)]
    families = [
        *_when(socket.AF_UNIX, *kind, *_only(*unix_kinds)),
        *_only(socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK),
    ]
    instructions = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_EQUALS, 1, 0, calls.architecture),
        (_RETURN, 0, 0, _KILL),
        (_LOAD, 0, 0, _NUMBER),
        (_AT_LEAST, 0, 1, _X32),
        (_RETURN, 0, 0, _REFUSE),
        *_when(calls.socket, (_LOAD, 0, 0, _FIRST_ARGUMENT), *families),
        *_when(calls.socketpair, *kind, *_only(*(unix_kinds or CONNECTED))),
        *(
            step
            for call in (_IO_URING_SETUP, *calls.keyring)
            for step in _when(call, (_RETURN, 0, 0, _REFUSE))
        ),
        (_RETURN, 0, 0, _ALLOW),
    ]
    return _packed(instructions)


def handing_over(calls: Iterable[int]) -> bytes:
    """Return the filter that hands these calls to the warden."""
    steps = [step for call in calls for step in _when(call, (_RETURN, 0, 0, _HAND_OVER))]
    return _packed([(_LOAD, 0, 0, _NUMBER), *steps, (_RETURN, 0, 0, _ALLOW)])


def _packed(instructions: list[Instruction]) -> bytes:
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)


def _when(value: int, *then: Instruction) -> list[Instruction]:
    return [(_EQUALS, 0, len(then), value), *then]


def _only(*values: int) -> list[Instruction]:
    allowed = [step for value in values for step in _when(value, (_RETURN, 0, 0, _ALLOW))]
    return [*allowed, (_RETURN, 0, 0, _REFUSE)]
