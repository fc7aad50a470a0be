"""From text to the words that a full-text index is given, and is asked for."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC
from itertools import filterfalse, pairwise

import msgspec

from turnkeeper import jsontext
from turnkeeper.patterns import lazy_pattern
from turnkeeper.transcript.recall import Hit

MAX_QUERY_CHARS = 1000
MAX_TERMS = 64
PREFIX_CHARS = 4

# Scripts that do not put spaces around words, or not before particles: Thai, Lao, Burmese, Khmer,
# Japanese, Chinese and Korean. Each character is indexed as a word, and pairs are looked for.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_UNSPACED_RUN = lazy_pattern(f"[{_UNSPACED}]+")
_WORD = lazy_pattern(r"[^\W_]+")
_CHUNK = lazy_pattern(r"[^\W_](?:\S*[^\W_])?")
_CONTRACTION = lazy_pattern(r"['’](?:s|t|d|m|re|ve|ll)\b")
_OPAQUE = lazy_pattern(r"\d|[_/.:@\\]")
_JOINER = "\ue000"  # A private-use character, which the index takes for a letter.
_MONTHS = "january february march april may june july august september october november december"
_STOP_WORDS = frozenset(
    _WORD.findall(
        """a about after all also am an and any are as at be because been before being both but by
        can could did didn do does doesn doing don during each for from had has have having he her
        here hers him his how i if in into is isn it its just many me more most much my no nor not
        of on or other our ours she should so some such than that the their theirs them then there
        these they this those to too us very was wasn we were what when where which while who whom
        whose why will with would you your yours"""
    )
)


class Terms(msgspec.Struct, frozen=True):
    """A query. Nothing in it is syntax."""

    phrases: tuple[str, ...]
    """Each is one word, or several that must follow each other."""
    prefixes: tuple[str, ...]
    """The start of each longer word. It finds forms that an English stemmer does not know."""
    literals: tuple[str, ...]
    """Identifiers, and the like: a passage that has one as it was written comes first."""


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def indexed_words(hit: Hit) -> str:
    """Its text, and its month and year. The index splits at what is no letter, and stems."""
    moment = hit.moment(UTC)
    return f"{_spaced(folded(hit.text))}\n{_MONTHS.split()[moment.month - 1]} {moment.year}"


def terms_of(query: str) -> Terms:
    query = _cleaned(query)
    runs = _UNSPACED_RUN.findall(query)
    chunks = _CHUNK.findall(_CONTRACTION.sub("", _UNSPACED_RUN.sub(" ", query)))
    words = [word for chunk in chunks for word in _WORD.findall(chunk)]
    telling = [word for word in words if word not in _STOP_WORDS]
    literals = [chunk for chunk in chunks if _is_identifier(chunk)]
    if len(whole := query.split()) == 1 and whole[0] not in words:
        literals.append(whole[0])
    phrases = [
        *literals,
        *(chunk for chunk in chunks if not chunk.isalnum()),
        *(telling if telling or runs else words),
        *(run[at : at + 2] for run in runs for at in range(len(run) - 1)),
        *"".join(runs),
    ]
    prefixes = [it[:PREFIX_CHARS] for it in telling if it.isalpha() and len(it) >= PREFIX_CHARS]
    return Terms(_few(_spaced(it).strip() for it in phrases), _few(prefixes), _few(literals))


def searchable_words(text: str) -> str:
    """What the index of all sessions is given. It does not know where in a passage a word is, so
    the neighbouring parts of an identifier, or of unspaced writing, are also given as one word.
    """
    text = folded(text)
    return " ".join([_spaced(text), *_pairs(text)])


def required_words(query: str) -> str:
    """The words of `searchable_words` that a session needs all of, to be found by `query`."""
    words = filter(_WORD.fullmatch, terms_of(query).phrases)
    pairs = _pairs(_CONTRACTION.sub("", _cleaned(query)))
    return " ".join([*words, *_few(pairs)])


def _cleaned(query: str) -> str:
    return folded(jsontext.well_formed(query[:MAX_QUERY_CHARS])).replace("\0", " ")


def _pairs(text: str) -> Iterator[str]:
    sequences: list[Sequence[str]] = []
    if not text.isascii():
        sequences += _UNSPACED_RUN.findall(text)
        text = _UNSPACED_RUN.sub(" ", text)
    for chunk in _CHUNK.findall(" ".join(filterfalse(str.isalnum, text.split()))):
        if not chunk.isascii() or _is_identifier(chunk):
            sequences.append(_WORD.findall(chunk))
    return (_JOINER.join(pair) for sequence in sequences for pair in pairwise(sequence))


def _few(terms: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(terms))[:MAX_TERMS]


def _is_identifier(chunk: str) -> bool:
    """A year or a small number is a word like any other."""
    return len(chunk) > 4 and _OPAQUE.search(chunk) is not None


def _spaced(text: str) -> str:
    return text if text.isascii() else _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", text)
