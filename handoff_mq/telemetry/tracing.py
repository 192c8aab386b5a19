"""Spans, after OpenTelemetry's messaging conventions. With no SDK, they cost next to nothing.

A span never holds a key, a state or an exception's text, any of which may be confidential.
"""

import asyncio
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from handoff_mq.model.envelope import Envelope
from handoff_mq.model.status import Refused

_NO_SPAN = nullcontext()
_KINDS = {"create": "PRODUCER", "send": "CLIENT", "process": "CONSUMER"}


def _api() -> Any:
    """`opentelemetry.trace`, if the application or a command has given it a provider."""
    trace = sys.modules.get("opentelemetry.trace")
    provider = getattr(trace, "get_tracer_provider", None)
    return None if provider is None or type(provider()).__name__ == "ProxyTracerProvider" else trace


def is_on() -> bool:
    return _api() is not None


def carrier(parent: Mapping[str, str]) -> Mapping[str, str]:
    """The current context, for an envelope. A process with no SDK passes its parent's on."""
    if _api() is None:
        return parent
    from opentelemetry.propagate import inject

    fields: dict[str, str] = {}
    inject(fields)
    return fields


def fail(cause: str) -> None:
    if trace := _api():
        _fail(trace, trace.get_current_span(), cause)


def _fail(trace: Any, span: Any, cause: str) -> None:
    span.set_attribute("error.type", cause)
    span.set_status(trace.StatusCode.ERROR)


def inner(name: str) -> AbstractContextManager[None]:
    trace = _api()
    return _current(trace, trace.get_tracer("handoff_mq").start_span(name)) if trace else _NO_SPAN


@contextmanager
def _current(trace: Any, span: Any) -> Iterator[None]:
    with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            _fail(trace, span, error_type(error))
            raise


def error_type(error: BaseException) -> str:
    return str(error.reason) if isinstance(error, Refused) else type(error).__qualname__


class Tracer:
    def __init__(self, system: str) -> None:
        self._system = system

    def create(self, channel: str, handoff_id: str) -> AbstractContextManager[None]:
        trace = _api()
        return (
            _current(trace, self._start(trace, "create", channel, handoff_id))
            if trace
            else _NO_SPAN
        )

    def process(self, envelope: Envelope) -> AbstractContextManager[None]:
        trace = _api()
        return _current(trace, self._follow(trace, "process", envelope)) if trace else _NO_SPAN

    @contextmanager
    def send(self, envelopes: Sequence[Envelope]) -> Iterator[set[str]]:
        """A span in each handoff's own trace. The block adds the ids that failed to the set."""
        trace, failed = _api(), set[str]()
        spans = {e.id: self._follow(trace, "send", e) for e in envelopes} if trace else {}
        try:
            yield failed
        finally:
            for handoff_id, span in spans.items():
                if handoff_id in failed:
                    _fail(trace, span, "not_confirmed")
                span.end()

    def _follow(self, trace: Any, operation: str, envelope: Envelope) -> Any:
        from opentelemetry.context import Context
        from opentelemetry.propagate import extract

        context = extract(envelope.trace, Context())
        created = trace.get_current_span(context).get_span_context()
        links = [trace.Link(created)] if created.is_valid else []
        return self._start(
            trace, operation, envelope.channel, envelope.id, context=context, links=links
        )

    def _start(self, trace: Any, operation: str, channel: str, handoff_id: str, **more: Any) -> Any:
        attributes = {
            "messaging.system": self._system,
            "messaging.operation.name": operation,
            "messaging.operation.type": operation,
            "messaging.destination.name": channel,
            "messaging.message.id": handoff_id,
        }
        return trace.get_tracer("handoff_mq").start_span(
            f"{operation} {channel}",
            kind=trace.SpanKind[_KINDS[operation]],
            attributes=attributes,
            **more,
        )
