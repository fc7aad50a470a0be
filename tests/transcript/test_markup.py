import random

import pytest

from turnkeeper.transcript.markup import MarkupFilter, blocks_without_markup, without_markup
from turnkeeper.transcript.messages import Text, Thinking, ToolCall

REMOVED = {
    "<think>SECRET</think>\n\nNo.": "No.",
    "\n<THINKING>\nSECRET\n</THINKING> No.": "No.",
    '<thought id="1">SECRET</thought>No.': "No.",
    "<seed:think>SECRET</seed:think>No.": "No.",
    "<reasoning>SECRET</reasoning>No.": "No.",
    "[THINK]SECRET[/THINK]No.": "No.",
    "◁think▷SECRET◁/think▷No.": "No.",
    "<|begin_of_thought|>SECRET<|end_of_thought|>No.": "No.",
    "<|channel>thought\nSECRET<channel|>No.": "No.",
    "One <think>SECRET</think> two.": "One two.",
    "One.\n\n<think>SECRET</think>\n\nTwo.<think>SECRET</think>": "One.\n\nTwo.",
    "No. <think>SECRET, cut off": "No.",
    "<think>A ` and a ``` and `</think>` SECRET</think>No.": "No.",
    f"<think>{'SECRET ' * 100}</think>No.": "No.",
    "<think>SECRET</think><final>No.</final>": "No.",
    "<final>[[reply_to_current]] No.</final>\n": "No.",
    "[[ reply_to: 12 ]]No. [[audio_as_voice]]": "No.",
    "No.</think>": "No.",
    "A ` alone <think>SECRET</think>\nNo.": "A ` alone \nNo.",
    "```\n<think>\n```\n<think>SECRET</think>No.": "```\n<think>\n```\nNo.",
    "<final>```py\nx = '</final>'\n```</final>": "```py\nx = '</final>'\n```",
    '<think>SECRET</think>{"a": "<think>b</think>"}': '{"a": "<think>b</think>"}',
}
QUOTED = [
    "Strip `<think>` and `</think>` first.",
    "Use ``a ` <final>`` here.",
    "```html\n<think>a</think>\n[[reply_to_current]]\n```\nLike so.",
    "````md\n```\n<think>a</think>\n```\n````",
    "~~~\n<final>a</final>\n~~~",
    "1. Run:\n   ```\n   <think>a</think>\n   ```",
    "```\n<think>a fence that never ends</think>",
    "Like so:\n\n    <think>a</think>\n    <final>\n\nDone.",
    "The <think> tag opens it.",
    'It ends with "</think>", you see.',
    "<answer>4</answer><reasoning>2 + 2</reasoning>",
    "if a < b and c[[0]] > <thinker>: see [[Final page]] or <finally>",
    "  Leading and trailing [space] stay. \n",
    "It ends with <",
]


def shown(text, ends):
    markup = MarkupFilter()
    return [markup.visible(text[:end]) for end in ends], markup.visible(text, finished=True)


@pytest.mark.parametrize(("text", "said"), [*REMOVED.items(), *zip(QUOTED, QUOTED, strict=True)])
def test_markup_goes_and_quotations_stay_at_any_split(text, said):
    assert without_markup(text) == without_markup(said) == said
    for ends in [range(len(text) + 1), *([end] for end in range(len(text)))]:
        previews, final = shown(text, ends)
        assert final == said
        assert all(said.startswith(preview.rstrip()) for preview in previews)


def test_text_streams_without_waiting_for_the_end():
    for text in ("<think>a</think>So a < b, and", "```html\n<think>a", "Use `a[0] + b"):
        assert MarkupFilter().visible(text) == text.removeprefix("<think>a</think>")


def test_a_closing_tag_alone_ends_reasoning_that_the_prompt_opened():
    assert without_markup("SECRET.\n</think>\n\nNo.") == "No."
    assert without_markup("<think>a<think>b</think>SECRET</think>No.") == "No."


def test_the_result_never_depends_on_the_pieces():
    parts = ["<think>", "</think>", "<final>", "[[reply_to:1]]", "`", "``", "```", "~~~", "\n"]
    parts += ["\n\n", " ", "    ", "a", "<", "[", '": "', '"', "\\", "b" * 300, "<reasoning>"]
    chance = random.Random(1)
    for _ in range(1500):
        text = "".join(chance.choices(parts, k=chance.randint(1, 12)))
        ends = sorted(chance.choices(range(len(text) + 1), k=20))
        previews, final = shown(text, ends)
        assert final == without_markup(text), text
        if "</think>" not in text:
            assert all(final.startswith(preview.rstrip()) for preview in previews), text


def test_a_tag_may_span_blocks_and_the_other_blocks_stay():
    thinking, call = Thinking("hm", "signed"), ToolCall("1", "look", {})
    blocks = (thinking, Text("<thi"), Text("nk>a</think>No.", "signed"), call)
    assert blocks_without_markup(blocks) == [thinking, Text("No."), Text("", "signed"), call]
