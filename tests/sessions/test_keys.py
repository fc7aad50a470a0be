import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper import Inbound
from turnkeeper.config.load import load_config
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import route_key


def config(**session):
    return load_config("/nonexistent", {"session": session}, environ={})


DEFAULTS = config()


@pytest.mark.parametrize(
    ("given_key", "canonical"),
    [
        ("main", "agent:main:main"),
        (" Agent:OPS:Main ", "agent:ops:main"),
        ("cron:Job1", "agent:main:cron:job1"),
        ("hook:1f2e", "agent:main:hook:1f2e"),
        ("agent:main:Slack:Channel:C01", "agent:main:slack:channel:c01"),
        ("agent:main:Signal:Group:QmFz/+==", "agent:main:signal:group:QmFz/+=="),
        ("matrix:room:!AbC:example.test", "agent:main:matrix:room:!AbC:example.test"),
    ],
)
def test_keys_have_one_spelling(given_key, canonical):
    assert keys.canonical_key(given_key, DEFAULTS) == canonical


def test_main_follows_the_main_key():
    assert keys.canonical_key("main", config(mainKey="Home")) == "agent:main:home"


@pytest.mark.parametrize(
    ("scope", "name"),
    [
        (None, "telegram:direct:17"),
        ("main", "main"),
        ("per-peer", "direct:17"),
        ("per-account-channel-peer", "telegram:shop:direct:17"),
    ],
)
def test_direct_messages_are_apart_unless_the_scope_says_otherwise(scope, name):
    inbound = Inbound("Telegram", "17", account="shop")
    assert route_key(inbound, config(dmScope=scope)) == f"agent:main:{name}"


@pytest.mark.parametrize(
    ("inbound", "name"),
    [
        (Inbound("telegram", "-100", "group", thread="42"), "telegram:group:-100:topic:42"),
        (Inbound("slack", "C01", "channel", thread="17.5"), "slack:channel:c01:thread:17.5"),
        (Inbound("discord", "9", "room"), "discord:room:9"),
        (Inbound("signal", "QmFz", "group"), "signal:group:QmFz"),
        (Inbound("line", "Ua"), "line:direct:%55a"),
    ],
)
def test_each_kind_of_chat_has_its_pattern(inbound, name):
    assert route_key(inbound, DEFAULTS) == f"agent:main:{name}"


def test_linked_identities_share_a_session_that_no_namesake_reaches():
    linked = config(dmScope="per-peer", identityLinks={"owner": ["telegram:17", "discord:99"]})
    found = [
        route_key(Inbound(*who), linked)
        for who in [("telegram", "17"), ("discord", "99"), ("discord", "17"), ("irc", "owner")]
    ]
    assert found[0] == found[1] == "agent:main:direct:owner"
    assert len(set(found)) == 3


IDS = (
    st.lists(
        st.sampled_from(["a", "A", ":", "thread", "topic", "%", "41", ".", "/", " ", "İ"]),
        max_size=4,
    )
    .map("".join)
    .filter(str.strip)
)
CHATS = st.builds(
    Inbound,
    st.sampled_from(["line", "signal", "matrix"]),
    IDS,
    st.sampled_from(["direct", "group"]),
    thread=st.none() | IDS,
)


@given(st.lists(CHATS, max_size=30, unique=True))
def test_different_chats_get_different_keys_that_survive_the_wire(chats):
    found = [route_key(chat, DEFAULTS) for chat in chats]
    assert len(set(found)) == len(chats)
    assert [keys.canonical_key(key, DEFAULTS) for key in found] == found


@pytest.mark.parametrize(
    ("name", "synthetic"),
    [
        ("cron:job", True),
        ("main:heartbeat", True),
        ("irc:direct:nick:heartbeat", True),
        ("irc:direct:heartbeat", False),
        ("irc:channel:c:thread:heartbeat", False),
        ("hook:direct:17", False),
    ],
)
def test_no_person_is_taken_for_a_program(name, synthetic):
    assert keys.is_synthetic(f"agent:main:{name}") == synthetic
