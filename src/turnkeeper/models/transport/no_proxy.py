"""The hosts that `NO_PROXY` says to reach directly."""

import re
from ipaddress import ip_address, ip_network


def is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """Whether any entry of `no_proxy` covers the host.

    Entries are separated by commas or spaces. Each is `*`, an address, a CIDR range, or a domain,
    which covers its subdomains and may start with `.` or `*.`. An entry may end with a port.
    """
    entries = no_proxy.lower().replace(",", " ").split()
    return any(_covers(entry, host.lower().rstrip("."), port) for entry in entries)


def _covers(entry: str, host: str, port: int) -> bool:
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):(\d+)", entry):
        return int(with_port[2]) == port and _covers(with_port[1], host, port)
    try:
        return ip_address(host) in ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        domain = entry.removeprefix("*").strip(".")
        return entry == "*" or host == domain or host.endswith(f".{domain}")
