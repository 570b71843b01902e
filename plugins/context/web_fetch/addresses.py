"""Decides which addresses a fetch may connect to. Nothing here does I/O."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAME = re.compile(r"[\w*.-]*[a-z*][\w*.-]*", re.ASCII | re.IGNORECASE)
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_NOT_PUBLIC = [ip_network(each) for each in ("192.0.0.0/24", "168.63.129.16/32", "2001::/32", "2002::/16")]
"""Some versions of Python call these global: protocol assignments, Azure's host, and tunnels to IPv4."""


def is_allowed(host: str, address: str, allow_private: Sequence[str] = ()) -> bool:
    """Say whether `address`, which `host` resolved to, is public or is covered by `allow_private`."""
    target = _unwrapped(ip_address(address))
    return _is_public(target) or any(
        fnmatchcase(host, entry.lower())
        if _NAME.fullmatch(entry)
        else target in ip_network(entry, strict=False)
        for entry in allow_private
    )


def check_entries(_: object, __: object, entries: Sequence[str]) -> None:
    """Raise `ValueError` for an entry of `allow_private` that is no host, address or network."""
    for entry in entries:
        try:
            _NAME.fullmatch(entry) or ip_network(entry, strict=False)
        except ValueError:
            raise ValueError(
                f'"{entry}" is not a host, an address or a network. Write it with no scheme or port, such as'
                " localhost, *.corp.example or 10.0.0.0/8."
            ) from None


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """An IPv6 address may only be another way to write an IPv4 one."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    if address.is_multicast or (address.version == 6 and address not in _GLOBAL_UNICAST):
        return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)
