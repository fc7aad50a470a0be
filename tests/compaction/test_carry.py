import pytest
from msgspec.structs import replace

from tests.compaction.conversations import (
    WITH_HEADINGS,
    FakeModel,
    after,
    calls,
    chat,
    context_of,
    entries_of,
    job_for,
    prose,
    reply,
    result,
    user,
)
from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.cut import plan_cut
from turnkeeper.errors import CompactionError
from turnkeeper.transcript.tokens import estimate_tokens

REQUEST = "Déplace la commande ZX-4471-Q vers db7.example.test:6543, sans toucher aux sauvegardes."
FRENCH = [
    user("Renomme le rapport."),
    reply(f"C'est fait. {prose(600)}"),
    user(REQUEST),
    calls("a"),
    result("a", "ZX-4471-Q : en attente"),
]
AGENTS_MD = (
    "\ufeff## Red Lines\r\nNo refunds.\r\n### Detail\r\n```\r\n# a comment\r\n```\r\nEver.\r\n"
    "## Jokes\r\nMany.\r\n"
)


async def text_for(messages, answer="They talked.", **fields):
    return (await compact(job_for(messages, FakeModel(answer), **fields))).text


def tool_loop(steps):
    return [each for n in range(steps) for each in (calls(f"c{n}"), result(f"c{n}", prose(200)))]


async def test_the_open_request_survives_a_summary_that_drops_it():
    text = await text_for(FRENCH, "Le rapport est renommé.", reason="manual")
    assert text.endswith(f"still to be answered:\n{REQUEST}")
    assert "Renomme" not in text
    assert text.count("ZX-4471-Q") == 1


async def test_a_last_request_that_had_a_reply_is_quoted_but_not_called_open():
    text = await text_for([*FRENCH, reply("Je m'en occupe.")], reason="manual")
    assert REQUEST in text
    assert "to be answered" not in text


async def test_a_request_is_carried_through_every_compaction_of_its_turn():
    context = context_of([user(REQUEST)])
    for _ in range(3):
        context = context.extended(entries_of(tool_loop(30)))
        summary = await compact(job_for(context, FakeModel(), reason="overflow", mid_turn=True))
        assert summary.text.endswith(f"still to be answered:\n{REQUEST}")
        context = after(context, summary)


async def test_a_summary_that_would_crowd_out_the_request_is_refused():
    job = job_for([user(prose(600)), *tool_loop(200)], mid_turn=True)
    room = plan_cut(job).max_tokens
    with pytest.raises(CompactionError, match="there is room for"):
        await compact(replace(job, models=[FakeModel(prose(room - 10), window=200_000)]))


async def test_identifiers_come_from_messages_arguments_and_the_hidden_part_of_results():
    messages = [
        user("See https://example.test/a."),
        calls("a", arguments={"files": [{"text": "one\nAB-1001"}]}),
        result("a", f"{prose(9000)} CD-2002 {prose(9000)}"),
        reply("It is in /srv/out."),
        *chat(1),
    ]
    text = await text_for(messages, reason="manual")
    assert "https://example.test/a AB-1001 CD-2002 /srv/out" in text


async def test_an_identifier_that_the_summary_garbled_is_carried_and_one_that_it_kept_is_not():
    text = await text_for([user("AB-100 and CD-200"), *chat(32)], "On AB-1000 and CD-200.")
    assert text.endswith(": AB-100")


async def test_the_newest_identifiers_are_carried_within_a_twentieth_of_the_window():
    messages = [each for n in range(900) for each in (user(f"ID-{n:04}"), reply("Noted."))]
    listed = (await text_for(messages, reason="manual")).split("\n\n")[1]
    assert 8192 / 20 * 0.8 < estimate_tokens(listed) <= 8192 / 20
    assert listed.endswith("ID-0897 ID-0898")


async def test_a_listing_does_not_push_out_what_the_user_said():
    listing = " ".join(f"ROW-{n:04}" for n in range(2000))
    messages = [user("Mine is ZX-4471-Q."), calls("a"), result("a", listing), *chat(2)]
    text = await text_for(messages, reason="manual")
    assert "ZX-4471-Q" in text
    assert "ROW-1950" in text


async def test_identifiers_outlast_ten_compactions_by_a_summariser_that_drops_them():
    context = context_of([])
    for cycle in range(10):
        context = context.extended(entries_of([user(f"Remember KEY-{cycle}00."), *chat(20)]))
        job = job_for(context, FakeModel(), reason="manual", recall_tool="history_search")
        context = after(context, await compact(job))
    assert " ".join(f"KEY-{cycle}00" for cycle in range(10)) in context.summary
    assert context.summary.count("history_search") == 1


@pytest.mark.parametrize("policy", ["off", "custom"])
async def test_only_the_strict_policy_carries_identifiers(policy):
    text = await text_for([user("AB-1001"), *chat(32)], config={"identifier_policy": policy})
    assert text == "They talked."


async def test_named_sections_of_agents_md_follow_the_summary():
    config = {"post_compaction_sections": ("red lines", "Absent")}
    text = await text_for(chat(32), agents_md=AGENTS_MD, config=config)
    assert text.endswith("## Red Lines\nNo refunds.\n### Detail\n```\n# a comment\n```\nEver.")
    assert "refunds" not in await text_for(chat(32), agents_md=AGENTS_MD)


async def test_what_is_added_each_time_is_not_summarised():
    fields = {
        "agents_md": AGENTS_MD,
        "recall_tool": "history_search",
        "config": {"post_compaction_sections": ("Red Lines",)},
    }
    job = job_for(chat(32), FakeModel(), **fields)
    context, model = after(job.context, await compact(job)), FakeModel()
    await compact(job_for(context.extended(entries_of(chat(18))), model, **fields))
    assert "refunds" not in model.read
    assert "history_search" not in model.read


async def test_safeguard_quotes_the_last_turns_and_the_tool_failures():
    failed = [user("Try."), calls("a"), result("a", "disk full", is_error=True), reply("No luck.")]
    config = {"mode": "safeguard", "recent_turns_preserve": 2}
    text = await text_for([*failed, *chat(9)], WITH_HEADINGS, reason="manual", config=config)
    assert "- lookup: disk full" in text
    assert "- User: question 7." in text
    assert "- Assistant: answer 8." in text
    assert "answer 6." not in text
