import pytest

import turnkeeper
from turnkeeper.models import local
from turnkeeper.transcript.tokens import estimate_tokens

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not local.is_installed(), reason="needs the extra `local`"),
]

OPENING = [
    "I am planning a trip to Lisbon in May with my dog. What should I see?",
    "My booking reference is LX-4471-Q. I am allergic to peanuts. Which dishes should I try?",
]
TOPICS = [
    "keeping a dog calm on a train",
    "saving money on hotels",
    "fado music",
    "three days in Sintra",
    "travel insurance",
    "photographs at sunset",
    "the Lisbon earthquake",
    "board games for a journey",
    "making espresso",
    "how tides work",
]


async def test_a_conversation_five_windows_long_carries_on(tmp_path):
    results = []
    config = {
        "agents": {"defaults": {"contextTokens": 2048, "compaction": {"timeoutSeconds": 600}}}
    }
    async with turnkeeper.open_runtime(
        tmp_path, config=config, plugins=[lambda api: api.on("after_compaction", results.append)]
    ) as runtime:
        session, tokens = runtime.session("agent:main:main"), 0
        for text in [*OPENING, *(f"Tell me in detail about {topic}." for topic in TOPICS * 10)]:
            reply = await (await session.send(text)).reply()
            assert reply.text
            if (tokens := tokens + estimate_tokens(text + reply.text)) > 5 * 2048:
                break

    print(*(result.summary for result in results), sep="\n---\n")
    assert tokens > 5 * 2048
    assert len(results) >= 5
    assert "LX-4471-Q" in results[-1].summary
