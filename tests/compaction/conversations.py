"""Conversations, jobs and summarisers for the tests of compaction."""

import inspect
from itertools import count

import trio
from hypothesis import strategies as st

from turnkeeper.compaction.budget import Budget, total_tokens
from turnkeeper.compaction.job import Job
from turnkeeper.compaction.prompts import HEADINGS
from turnkeeper.config.schema import CompactionConfig
from turnkeeper.models.model import Completion, ModelInfo
from turnkeeper.plugins.registry import Plugins
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Text,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.tokens import estimate_tokens

WITH_HEADINGS = "\n".join(f"## {heading}\nNone." for heading in HEADINGS)
_ids = count()


class FakeModel:
    """Gives its answers in turn, and then the last one for ever.

    An answer is text, a completion, an error to raise, or a function of the request.
    """

    def __init__(self, *answers, window=8192, name="writer", **info):
        self.info = ModelInfo("fake", name, context_window=window, **info)
        self.answers = list(answers or ["They talked."])
        self.requests = []

    async def complete(self, request, on_text):
        self.requests.append(request)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if callable(answer):
            answer = answer(request)
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Exception):
            raise answer
        return Completion((Text(answer),)) if isinstance(answer, str) else answer

    @property
    def read(self):
        """All that it was sent."""
        return "\n".join(map(text_of, self.requests))


def text_of(request):
    return "\n".join([request.system, *(message.text for message in request.messages)])


def size_of(request):
    """With its output budget."""
    tools = sum(estimate_tokens(f"{tool}") for tool in request.tools)
    prompt = estimate_tokens(request.system) + tools + total_tokens(request.messages)
    return prompt + request.max_output_tokens


async def never(request):
    await trio.sleep_forever()


def cut_off(text="and so on " * 20):
    return Completion((Text(text),), "length")


def prose(tokens):
    return "and " * tokens


def user(text, **fields):
    return UserMessage(text, **fields)


def reply(text, **fields):
    return AssistantMessage((Text(text),), **fields)


def calls(*ids, name="lookup", arguments=None, **fields):
    return AssistantMessage(tuple(ToolCall(each, name, arguments or {}) for each in ids), **fields)


def result(call_id, text, name="lookup", **fields):
    return ToolResultMessage((Text(text),), call_id, name, **fields)


def chat(turns, tokens=100):
    """Each message takes about `tokens`, and says which turn it is of."""
    return [
        message
        for turn in range(turns)
        for message in (
            user(f"question {turn}. {prose(tokens)}"),
            reply(f"answer {turn}. {prose(tokens)}"),
        )
    ]


def entries_of(messages):
    return [Entry("message", f"e{next(_ids)}", message=message) for message in messages]


def context_of(messages):
    return Context.of(entries_of(messages))


def job_for(context, *models, window=8192, reason="threshold", config=None, **fields):
    """`context` may be a list of messages. `config` is the compaction settings, as a dict."""
    context = context if isinstance(context, Context) else context_of(context)
    config = CompactionConfig(**config or {})
    fields = {"overhead_tokens": 0, "plugins": Plugins(), **fields}
    fields.setdefault("tokens_before", fields["overhead_tokens"] + total_tokens(context.messages))
    return Job(
        session_key="agent:main:main",
        context=context,
        budget=Budget.of(window, config),
        config=config,
        reason=reason,
        models=models,
        **fields,
    )


def after(context, summary):
    """The context once `summary` is stored."""
    entry_id = f"c{next(_ids)}"
    entry = Entry(
        "compaction",
        entry_id,
        summary=summary.text,
        first_kept_entry_id=summary.first_kept_entry_id or entry_id,
        details=summary.details,
    )
    return context.extended([entry])


def pairs_are_whole(messages):
    awaited = []
    for message in messages:
        if isinstance(message, ToolResultMessage):
            if not awaited or awaited.pop(0) != message.tool_call_id:
                return False
        elif awaited:
            return False
        elif isinstance(message, AssistantMessage):
            awaited = [call.id for call in message.tool_calls]
    return not awaited


@st.composite
def conversations(draw):
    """Messages in any order that a crash could leave. Each is of numbered words, used only once."""
    numbers = count()
    sizes = st.sampled_from([1, 3, 20, 20, 80, 80, 300, 1500])

    def text():
        stem = draw(st.sampled_from(["w", "w", "語"]))
        return " ".join(f"{stem}{next(numbers)}z" for _ in range(draw(sizes)))

    messages = [user(text())]
    kinds = st.sampled_from(
        ["user", "user", "reply", "reply", "tools", "tools", "aborted", "stray"]
    )
    for kind in draw(st.lists(kinds, min_size=1, max_size=25)):
        ids = [f"call{next(numbers)}" for _ in range(draw(st.integers(1, 3)))]
        if kind == "user":
            messages.append(user(text()))
        elif kind == "reply":
            messages.append(reply(text()))
        elif kind == "aborted":
            messages.append(calls(*ids, stop_reason="aborted"))
        elif kind == "stray":
            messages.append(result(ids[0], text()))
        else:
            messages.append(calls(*ids, arguments={"q": f"w{next(numbers)}z"}))
            messages += [result(each, text()) for each in ids if draw(st.integers(0, 9))]
    return messages


class FakeNotes:
    def __init__(self, notes=()):
        self.notes = dict(notes)

    async def append(self, name, text):
        self.notes[name] = self.notes.get(name, "") + f"{text}\n"

    async def read(self):
        return self.notes
