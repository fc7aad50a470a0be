"""What Open WebUI's requests mean, beyond what Chat Completions can say. All pure.

It sends a chat's id in a header. Under the same header it asks for titles, tags and suggestions,
and it shows an edit or a regenerate only by sending a shorter history.

Another client may borrow that header and send only its newest message. So a lone message is taken
for a task, or for an edit of the first, only beside the user's header that Open WebUI sends too.
"""

from collections.abc import Mapping

from turnkeeper.http.completion_format import CompletionPost
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History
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
    return chat_has_begun and not post.stream and USER_HEADER in headers


def replaced_entry(
    post: CompletionPost, headers: Mapping[str, str], stored: History
) -> Entry | None:
    """The stored message that the request's last one takes the place of, if there is one.

    That is the person's message after the one which the request has before its last. `stored` is
    the newest page of the history.
    """
    asked = [entry for entry in stored.entries if isinstance(entry.message, UserMessage)]
    said = [each.text for each in post.conversation if each.role == "user"]
    if len(said) == 1:
        return asked[0] if asked and not stored.has_more and USER_HEADER in headers else None
    for at in reversed(range(len(asked))):
        message = asked[at].message
        if message and message.text == said[-2]:
            return asked[at + 1] if at + 1 < len(asked) else None
    return None
