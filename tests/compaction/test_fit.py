import base64
import re

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.compaction.conversations import (
    calls,
    context_of,
    conversations,
    pairs_are_whole,
    prose,
    result,
    user,
)
from turnkeeper.compaction.budget import Budget, total_tokens
from turnkeeper.compaction.fit import fit_history, fit_results, squeeze_results
from turnkeeper.config.schema import CompactionConfig
from turnkeeper.transcript.messages import Document, Image, ToolResultMessage, UserMessage

BUDGET = Budget.of(8192, CompactionConfig())
HUGE = f"start {prose(3 * 8192)} end"


def test_a_request_without_a_large_result_is_not_even_copied():
    messages = [user(prose(5000)), calls("a"), result("a", prose(2000))]
    assert fit_results(messages, BUDGET) is messages


def test_a_huge_result_keeps_its_ends_around_a_marker_and_is_the_same_each_time():
    messages = [calls("a"), result("a", HUGE)]
    fitted = fit_results(messages, BUDGET)[1]
    assert fitted.tokens <= 8192 * 0.3
    assert re.fullmatch(r"start .*\n\[truncated: .*\]\n.* end", fitted.text)
    assert fit_results([*messages, user("More.")], BUDGET)[1] is fitted
    assert messages[1].text == HUGE


def test_pictures_that_do_not_fit_a_result_are_counted_in_a_marker():
    pictures = ToolResultMessage((Image("AAAA", "image/png"),) * 9, "a")
    [fitted] = fit_results([pictures], Budget.of(32_000, CompactionConfig()))
    assert fitted.tokens <= 9600
    assert fitted.text.strip() == f"[truncated: {10 - len(fitted.blocks)} images left out]"


def test_a_document_in_a_long_result_is_shortened_or_named():
    log = Document(base64.b64encode(f"START {prose(20_000)}".encode()).decode(), "text/plain")
    result = ToolResultMessage((log, Document("JVBERg==", "application/pdf", "a.pdf")), "a")
    [fitted] = fit_results([result], Budget.of(32_000, CompactionConfig()))
    assert fitted.tokens <= 9600
    assert "START" in fitted.text
    assert "a.pdf:\n[This PDF is too long" in fitted.text


def test_squeezing_takes_from_the_largest_results_first():
    messages = [calls("a", "b"), result("a", prose(300)), result("b", prose(2000))]
    squeezed = squeeze_results(messages, 500)
    assert squeezed[1] is messages[1]
    assert 500 <= total_tokens(messages) - total_tokens(squeezed) < 1000


def test_squeezing_refuses_if_it_cannot_free_enough():
    assert squeeze_results([user(prose(5000)), calls("a"), result("a", prose(300))], 500) is None


def test_a_result_that_is_shortened_twice_says_how_much_is_gone_in_all():
    [twice] = squeeze_results(fit_results([result("a", HUGE)], BUDGET), 1000)
    [left_out] = re.findall(r"truncated: (\d+)", twice.text)
    assert int(left_out) > len(HUGE) - len(twice.text)


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(conversations(), st.integers(1, 6000))
def test_what_is_made_to_fit_does_fit_with_its_pairs_whole(messages, tokens):
    messages = context_of(messages).messages
    fitted = fit_history(messages, tokens)
    assert total_tokens(fitted) <= tokens
    assert pairs_are_whole(fitted)
    assert not fitted or isinstance(fitted[0], UserMessage)
    if squeezed := squeeze_results(messages, tokens):
        assert total_tokens(squeezed) <= total_tokens(messages) - tokens


def test_two_shortened_histories_share_no_first_message_that_could_remember_them():
    one, other = (fit_history([user(prose(100)) for _ in range(20)], 500) for _ in range(2))
    assert "left out" in one[0].text
    assert one[0] is not other[0]
