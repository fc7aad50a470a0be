"""A compaction provider that needs no model: it keeps what people wrote, and drops the replies.

Pass `plugins=[register]` to `open_runtime`, or have every runtime and gateway find it:

    [project.entry-points."turnkeeper.plugins"]
    requests-only = "compaction_plugin:register"

Then select it with `agents.defaults.compaction.provider: "requests-only"`.
"""

import turnkeeper

CHARS_PER_TOKEN = 3


def register(api: turnkeeper.Plugins) -> None:
    api.register_compaction_provider("requests-only", requests_only)


def requests_only(request: turnkeeper.CompactionRequest) -> str | None:
    said = [each.text for each in request.messages if isinstance(each, turnkeeper.UserMessage)]
    summary = "\n".join([request.previous_summary or "The user wrote:", *said])
    fits = len(summary) <= request.max_tokens * CHARS_PER_TOKEN
    return summary if fits else None  # With `None`, the built-in summariser takes over.
