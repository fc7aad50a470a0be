"""What Open WebUI's requests mean, beyond what Chat Completions can say. All pure.

It sends a chat's id in a header. Under the same header it asks for titles, tags and suggestions,
and it shows an edit or a regenerate only by sending a shorter history.
"""

from collections.abc import Mapping, Sequence

from turnkeeper.http.completion_format import CompletionPost
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage

CHAT_HEADER = "x-openwebui-chat-id"
USER_HEADER = "x-openwebui-user-id"
TASK_HEADER = "x-openwebui-task"

# How its built-in prompts begin. The one that adds a document's text to a question is no task.
_TASKS = ("### Task:", "Available Tools:", "Your task is to reflect", "You have been provided with")
_QUESTION_WITH_SOURCES = "### Task:\nRespond to the user query"


def is_task(post: CompletionPost, headers: Mapping[str, str], chat_has_begun: bool) -> bool:
    """Whether the front end asks for its own purposes, and no person wrote the message."""
    if headers.get(TASK_HEADER):
        return True
    if len(post.conversation) > 1:
        return False
    first = post.messages[0].text
    if first.startswith(_TASKS) and not first.startswith(_QUESTION_WITH_SOURCES):
        return True
    # An admin can rewrite the prompts. A task is never streamed, and never has the history.
    return chat_has_begun and not post.stream


def replaced_entry(post: CompletionPost, stored: Sequence[Entry], is_whole: bool) -> Entry | None:
    """The stored message that the request's last one takes the place of, if there is one.

    That is the person's message after the one which the request has before its last. `stored` is
    the newest part of the history, and `is_whole` says that nothing is older.
    """
    asked = [entry for entry in stored if isinstance(entry.message, UserMessage)]
    said = [each.text for each in post.conversation if each.role == "user"]
    if len(said) == 1:
        return asked[0] if asked and is_whole else None
    for at in reversed(range(len(asked))):
        message = asked[at].message
        if message and message.text == said[-2]:
            return asked[at + 1] if at + 1 < len(asked) else None
    return None
