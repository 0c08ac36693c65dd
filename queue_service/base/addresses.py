"""Decide which network addresses the service may call on a user's behalf."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Network = IPv4Network | IPv6Network

# Ranges whose last 32 bits are an IPv4 address: mapped, translated, compatible, and NAT64.
_CARRIERS = [IPv6Network(n) for n in ("::ffff:0:0/96", "::ffff:0:0:0/96", "::/96", "64:ff9b::/96")]
# Python treats these as global: protocol assignments (before 3.11.10), Azure's host, site-local.
_ALSO_PRIVATE = [ip_network(n) for n in ("192.0.0.0/24", "168.63.129.16/32", "fec0::/10")]


def is_allowed(address: str, allow_private: Iterable[Network]) -> bool:
    """Whether an IP address is public, or in a private range that the operator has listed."""
    given = ip_address(address)
    target = _unwrap(given) if isinstance(given, IPv6Address) else given
    if any(given in network or target in network for network in allow_private):
        return True
    special = target.is_multicast or target.is_reserved or any(target in n for n in _ALSO_PRIVATE)
    return target.is_global and not special


def refusal(address: str) -> str:
    return f"{address} is a private address, and the setting webhooks.allow_private doesn't list it"


def _unwrap(address: IPv6Address) -> IPv4Address | IPv6Address:
    if any(address in network for network in _CARRIERS):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address
