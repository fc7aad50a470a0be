import pytest

from turnkeeper.access.origin import lockout_key, origin_is_allowed, remote_peer

PROXIED = {"x-forwarded-for": "203.0.113.9"}


@pytest.mark.parametrize(
    ("peer", "origin", "host", "allowed"),
    [
        ("192.0.2.1", None, "gw.example", True),
        ("127.0.0.1", "http://localhost:5173", "127.0.0.1:18789", True),
        ("::1", "http://[::1]:5173", "[::1]:18789", True),
        ("192.0.2.1", "http://localhost:5173", "10.0.0.2:18789", False),
        ("172.17.0.1", "http://localhost:18789", "localhost:18789", True),  # A container's port.
        ("10.0.0.3", "http://10.0.0.2:18789", "10.0.0.2:18789", True),
        ("10.0.0.3", "http://10.0.0.9:18789", "10.0.0.2:18789", False),
        ("10.0.0.3", "https://box.ts.net", "box.ts.net", True),
        ("127.0.0.1", "http://rebound.example:18789", "rebound.example:18789", False),
        ("127.0.0.1", "http://localhost.other.example", "127.0.0.1:18789", False),
        ("127.0.0.1", "null", "127.0.0.1:18789", False),
        ("127.0.0.1", "", "", False),
        ("127.0.0.1", "http://[", "127.0.0.1:18789", False),
        ("192.0.2.1", "https://App.example", "gw.example", True),
    ],
)
def test_which_pages_may_connect(peer, origin, host, allowed):
    visitor = remote_peer(
        peer, {"host": host, **({} if origin is None else {"origin": origin})}, ()
    )
    assert origin_is_allowed(visitor, ["https://app.example/"]) == allowed


def test_a_client_behind_a_local_proxy_is_not_local():
    visitor = remote_peer("127.0.0.1", {**PROXIED, "origin": "http://localhost:1"}, ())
    assert not origin_is_allowed(visitor, ())
    assert lockout_key(visitor, exempt_loopback=True) == "127.0.0.1"


@pytest.mark.parametrize(
    ("peer", "forwarded", "address"),
    [
        ("10.0.0.1", "203.0.113.9", "203.0.113.9"),
        ("10.0.0.1", "198.51.100.1, 203.0.113.9, 10.0.0.2", "203.0.113.9"),
        ("10.0.0.1", "nonsense", "10.0.0.1"),
        ("192.0.2.1", "203.0.113.9", "192.0.2.1"),
        ("::ffff:10.0.0.1", "203.0.113.9", "203.0.113.9"),
    ],
)
def test_only_trusted_proxies_name_the_client(peer, forwarded, address):
    assert remote_peer(peer, {"x-forwarded-for": forwarded}, ["10.0.0.0/8"]).address == address


def test_one_hosts_ipv6_addresses_share_a_lockout():
    hosts = ["2001:db8::1", "2001:db8::2", "2001:db8:1::1"]
    first, second, other = (lockout_key(remote_peer(host, {}, ()), True) for host in hosts)
    assert first == second != other


def test_loopback_is_exempt_unless_the_config_says_not():
    visitor = remote_peer("127.0.0.1", {}, ())
    assert (lockout_key(visitor, True), lockout_key(visitor, False)) == (None, "loopback")
