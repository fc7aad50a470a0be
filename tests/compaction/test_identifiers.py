import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.compaction.identifiers import find_identifiers

IDENTIFIERS = [
    "ZX-4471-Q",
    "db7.example.test:6543",
    "example.test",
    "https://example.test/a_(b)?x=1,2&y=%20#top",
    "s3://bucket/key",
    "/etc/hosts",
    "~/notes/plan.md",
    "../src/main.py",
    "src/lib/core",
    "/srv/données/été.txt",
    "/data/報告.pdf",
    r"C:\Users\ops\report",
    "report.pdf",
    ".env",
    "ops@example.test",
    "@night_shift",
    "192.0.2.7:8080",
    "2001:db8::1",
    "550e8400-e29b-41d4-a716-446655440000",
    "9f86d081884c",
    "123abc",
    "deadbeef",
    "v2.10.3",
    "2027-01-02",
    "4471",
    "#812",
    "+15550100",
    "MAX_RETRIES",
    "PROJ-ALPHA",
    "cus_NffrFeUfNV",
    "qXzTrkWpLmBv",
]


@pytest.mark.parametrize("identifier", IDENTIFIERS)
def test_an_identifier_is_found_exactly_whatever_surrounds_it(identifier):
    frames = [
        "{}",
        "Use {}.",
        "({}), then",
        "`{}`",
        '"{}"',
        "**{}**",
        "« {} »",
        "請用 {}。",
        "id={}",
        "see:\n{}",
    ]
    for frame in frames:
        assert find_identifiers(frame.format(identifier)) == [identifier], frame


def test_chinese_needs_no_spaces_around_an_identifier():
    text = "把訂單ZX-4471-Q移到db7.example.test:6543，見https://example.test/a謝謝"
    assert find_identifiers(text) == [
        "ZX-4471-Q",
        "db7.example.test:6543",
        "https://example.test/a",
    ]


def test_a_url_keeps_its_scheme_after_a_label_and_in_markdown():
    text = "link:https://example.test/a and [this](https://example.test/b)."
    assert find_identifiers(text) == ["https://example.test/a", "https://example.test/b"]


def test_prose_has_none():
    prose = (
        "On the 21st, at 10am or 9:30, e.g. in a well-known 3-day and/or 2.5 km walk... "
        "I paid $20. It's 100% true, isn't it? U.S. friends (aged 12-14) agreed. Été très chaud! "
        "See YouTube or JavaScript."
    )
    assert find_identifiers(prose) == []


@pytest.mark.parametrize("unit", ["a", "a.", "/", "1-", "a:", "a://", ")", "_", "/語", "http://x,"])
def test_a_long_run_of_one_thing_is_data_and_no_identifier(unit):
    assert len(find_identifiers(unit * 100_000)) == 0


@given(st.text("ab1Z:/.-_@ ()\\", max_size=40).filter(lambda text: "://" not in text))
def test_a_list_of_identifiers_reads_back_as_itself(text):
    found = find_identifiers(text)
    assert find_identifiers(" ".join(found)) == found
