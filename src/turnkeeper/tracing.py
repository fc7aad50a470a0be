"""OpenTelemetry spans, on the program's global tracer provider.

Nothing here imports OpenTelemetry unless the program has, and nothing makes a span unless the
program has set a provider. A parent travels as a W3C `traceparent`, which a run can store.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context, ContextVar, Token
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import trio

from turnkeeper import __version__

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer, TracerProvider

_TRACEPARENT = re.compile(
    r"(?!ff)[\da-f]{2}-(?!0{32})[\da-f]{32}-(?!0{16})[\da-f]{16}-[\da-f]{2}", re.ASCII
)
_caller = ContextVar[str | None]("turnkeeper.caller", default=None)
"""Set in a task that works for a caller elsewhere: that caller's `traceparent`, or else empty."""


def is_on() -> bool:
    """Whether the program has set up tracing."""
    return _tracer() is not None


def traceparent() -> str | None:
    """The span that this task's work belongs under, if there is one."""
    if (given := _caller.get()) is not None:
        return given or None
    if not is_on():
        return None
    from opentelemetry.trace import get_current_span

    span = get_current_span().get_span_context()
    ids = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return ids if span.is_valid else None


def call_from(parent: str | None) -> Token[str | None]:
    """For the rest of this task, `traceparent` gives `parent`. One that is not valid is ignored."""
    found = _TRACEPARENT.match(parent.strip()) if parent else None
    return _caller.set(found[0] if found else "")


@contextmanager
def called_from(parent: str | None) -> Iterator[None]:
    """`call_from`, within a block and in the tasks that it starts."""
    token = call_from(parent)
    try:
        yield
    finally:
        _caller.reset(token)


def with_current_span(context: Context) -> Context:
    """A copy of `context`, in which this task's span is the current one."""
    context = context.copy()
    if is_on():
        from opentelemetry.context import attach, get_current

        context.run(attach, get_current())
    return context


@contextmanager
def open_span(
    name: str, attributes: Mapping[str, Any], parent: str | None, *, is_client: bool = False
) -> Iterator["Span"]:
    """A span that is current within the block. Call it only if `is_on()`.

    With no `parent` it starts a trace. Attributes that are `None` are left out. Of an exception it
    records only the kind, as the text may quote a conversation.
    """
    from opentelemetry.context import Context as Root
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    tracer = _tracer()
    assert tracer is not None
    token = _caller.set(None)
    try:
        with tracer.start_as_current_span(
            name,
            TraceContextTextMapPropagator().extract({"traceparent": parent or ""}, Root()),
            SpanKind.CLIENT if is_client else SpanKind.INTERNAL,
            present(attributes),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except trio.Cancelled:
                span.set_attribute("turnkeeper.cancelled", True)
                raise
            except Exception as error:
                if (kind := kind_of(error)) == "aborted":
                    span.set_attribute("turnkeeper.cancelled", True)
                else:
                    mark_failed(span, kind)
                raise
    finally:
        _caller.reset(token)


def mark_failed(span: "Span", kind: str) -> None:
    """Give `span` an error status, and `kind` as its `error.type`."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def kind_of(error: Exception) -> str:
    """The `kind` of one of our errors, or else the name of its class."""
    return str(getattr(error, "kind", None) or type(error).__name__)


def present(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are `None`, which OpenTelemetry refuses."""
    return {name: value for name, value in attributes.items() if value is not None}


def _tracer() -> "Tracer | None":
    # Another thread may be halfway through importing the module.
    get_provider = getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None)
    return _tracer_of(get_provider()) if get_provider else None


@lru_cache(maxsize=1)
def _tracer_of(provider: "TracerProvider") -> "Tracer | None":
    from opentelemetry.trace import NoOpTracerProvider, ProxyTracerProvider

    if isinstance(provider, NoOpTracerProvider | ProxyTracerProvider):
        return None
    return provider.get_tracer("turnkeeper", __version__)
