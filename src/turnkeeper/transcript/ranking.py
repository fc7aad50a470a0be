"""Which passages answer a query best. An index only says where each term is."""

import heapq
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, repeat

from turnkeeper.transcript.recall import Hit
from turnkeeper.transcript.terms import Terms, folded

MAX_PLACES = 5000
"""Of a term that is in more passages than this, the newest count."""
MAX_CANDIDATES = 400

# In a conversation the subject is named once, and the turns around it say "it". So a term counts
# for its neighbours too, by how far they come after it.
_NEARNESS = {-4: 0.1, -3: 0.15, -2: 0.25, -1: 0.25, 0: 1.0, 1: 0.5, 2: 0.35, 3: 0.15, 4: 0.15}
_SATURATION = 1.2
_PREFIX_WEIGHT = 0.5
_SPEAKER_BOOST = 2
_SPEAKER = re.compile(r"([^\W\d][\w .'-]{0,40}): ")


def scores(
    of_phrases: Iterable[Collection[int]], of_prefixes: Iterable[Collection[int]], total: int
) -> dict[int, float]:
    """The best places, from those of each term among `total`. As in BM25, rare terms count most."""
    summed: defaultdict[int, float] = defaultdict(float)
    weighted = chain(zip(of_phrases, repeat(1.0)), zip(of_prefixes, repeat(_PREFIX_WEIGHT)))
    for found, weight in weighted:
        if not found:
            continue
        span = total - min(found) + 1 if len(found) >= MAX_PLACES else total
        rarity = math.log(1 + (span - len(found) + 0.5) / (len(found) + 0.5))
        presence: defaultdict[int, float] = defaultdict(float)
        for distance, nearness in _NEARNESS.items():
            for place in found:
                presence[place + distance] += nearness
        for place, amount in presence.items():
            summed[place] += weight * rarity * amount / (amount + _SATURATION)
    best = heapq.nlargest(MAX_CANDIDATES, summed, key=summed.__getitem__)
    return {place: summed[place] for place in best}


def ranked(hits: Iterable[Hit], terms: Terms, scored: Mapping[int, float]) -> list[Hit]:
    """Best first; of two that are as good, the newer."""
    literals = [re.compile(rf"(?<![a-z\d]){re.escape(it)}(?![a-z\d])") for it in terms.literals]

    def merit(hit: Hit) -> tuple[int, float, int]:
        text, score = folded(hit.text), scored.get(hit.place, 0)
        # In a group each message starts with its speaker, and a question about them names them.
        speaker = _SPEAKER.match(text)
        if speaker and any(name in terms.phrases for name in speaker[1].split()):
            score *= _SPEAKER_BOOST
        return sum(bool(literal.search(text)) for literal in literals), score, hit.place

    return sorted(hits, key=merit, reverse=True)
