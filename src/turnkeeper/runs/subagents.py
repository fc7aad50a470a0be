"""Sub-agents: a tool call that is answered by a run in a child session. All of this is pure.

These invariants hold:

- The child's key and its run's id follow from the call's id. So a call that is made again after a
  crash is a repeated message, and finds the same run.
- A child's run lasts only while its parent's does. The child watches for that itself, so an abort
  reaches it after a crash, and on any node.
- A child has no route, so nothing that it says is delivered.
- A child is linked to its parent in storage before it holds any text, so an erasure finds it.
"""

from turnkeeper.runs.record import Outcome, ParentRun, Request, fingerprint_of

_MAY_HAVE_ACTED = "What its tools did may have taken effect."
TIMED_OUT = f"The agent was stopped after {{:g}} s. {_MAY_HAVE_ACTED}"
TAKEN_OVER = f"The agent was stopped, because a colleague took this chat over. {_MAY_HAVE_ACTED}"


def child_of(parent_key: str, call_id: str, agent_id: str) -> tuple[str, str]:
    """The key of the session that answers a call, and the id of its run."""
    name = f"subagent:{fingerprint_of((parent_key, call_id))}"
    return f"agent:{agent_id}:{name}", name


def child_request(parent_key: str, run_id: str, request: Request, task: str) -> Request:
    """The message that gives `task` to a child of the run that has this id and `request`."""
    return Request(
        text=task,
        sender=request.sender,
        metadata=request.metadata,
        origin="cron" if request.origin == "system" else request.origin,
        parents=(*request.parents, ParentRun(parent_key, run_id, request.route)),
    )


def answer_of(outcome: Outcome) -> str:
    """What the parent's model is told. An error's text may quote a provider, so it is left out."""
    match outcome.status:
        case "reply" if outcome.stop_reason == "stop":
            return outcome.text
        case "reply":
            return f"{outcome.text}\n\n[The agent's answer is incomplete.]"
        case "silence":
            return "The agent finished, and gave no answer."
        case "aborted":
            return f"The agent was stopped. {_MAY_HAVE_ACTED}"
        case "error":
            return f"The agent failed ({outcome.error_kind}). {_MAY_HAVE_ACTED}"
