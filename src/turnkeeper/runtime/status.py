"""The answer to `/status`."""

from datetime import timedelta

from turnkeeper import __version__
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.work.setup import budget_for


def status_card(state: SessionState, asking: LiveRun) -> str:
    row, services = state.row_or_new(), state.services
    model = services.catalog.describe(state.agent, row.chosen_model)
    uptime = timedelta(seconds=max(state.clock.now_ms() - services.started_at, 0) // 1000)
    used = row.total_tokens or 0
    context = f"{'about ' if used and not row.total_tokens_fresh else ''}{used:,} tokens"
    if model:
        window = budget_for(model, state.agent).window_tokens
        context += f" of {window:,} ({used / window:.0%})"
    waiting = len(state.unended) - bool(state.turn)
    work = "answering" if state.turn else "tidying up" if state.chore else "idle"
    return "\n".join(
        [
            f"Turnkeeper {__version__}, up {uptime}",
            f"Session: {state.key}",
            f"Model: {model.ref if model else 'none'}",
            f"Last turn: {row.input_tokens or 0:,} tokens in, {row.output_tokens or 0:,} out, "
            f"{row.cache_read or 0:,} cached",
            f"Context: {context}",
            f"🧹 Compactions: {row.compaction_count or 0}",
            f"Queue: {work}, {waiting} waiting ({state.queue_settings(asking).mode})",
        ]
    )
