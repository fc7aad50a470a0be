"""What is assumed of a model that the config does not describe."""

import re

import msgspec

UNKNOWN_WINDOW = 128_000


class Traits(msgspec.Struct, frozen=True):
    """A hopeful guess costs one refused request, from which the client learns."""

    context_window: int = UNKNOWN_WINDOW
    max_output_tokens: int | None = None
    supports_images: bool = True
    reasoning: bool = True


# The first match wins. Where a family's windows differ, the usual smaller one is given.
_FAMILIES = {
    r"claude-3": Traits(200_000, 4096, reasoning=False),
    r"claude-\w+-4($|[-.][015]\b|-20)": Traits(200_000, 32_000),
    r"claude-": Traits(1_000_000, 32_000),
    r"gpt-4\.1": Traits(1_047_576, reasoning=False),
    r"gpt-4o": Traits(128_000, reasoning=False),
    r"gpt-[56]": Traits(272_000),
    r"o[134]\b": Traits(200_000),
    r"gemini-(2\.5|3)": Traits(1_048_576),
}


def traits_of(model_id: str) -> Traits:
    name = model_id.rpartition("/")[2].lower()  # Routers put the maker first.
    matches = (traits for family, traits in _FAMILIES.items() if re.match(family, name))
    return next(matches, Traits())
