"""Spans, after OpenTelemetry's messaging conventions. With no SDK, they cost next to nothing.

A span never holds a key, a state or an exception's text, any of which may be confidential.
"""

import asyncio
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from handoff_mq.records.envelope import Envelope
from handoff_mq.records.status import Refused
from handoff_mq.telemetry.providers import tracing_api

BAGGAGE = "baggage"
NOT_CONFIRMED = "not_confirmed"

_NO_SPAN = nullcontext()
_KINDS = {"create": "PRODUCER", "send": "CLIENT", "process": "CONSUMER"}


def _has_baggage(fields: Mapping[str, str]) -> bool:
    """Whether an envelope or the current context has any. Baggage works without an SDK."""
    if BAGGAGE in fields:
        return True
    if "opentelemetry.baggage" not in sys.modules:
        return False
    from opentelemetry import baggage

    return bool(baggage.get_all())


def is_wanted() -> bool:
    """Whether work needs `Tracer.process` even if its envelope has no baggage."""
    return tracing_api() is not None or _has_baggage({})


def carrier(parent: Mapping[str, str]) -> Mapping[str, str]:
    """The current trace context, as the fields that an envelope carries.

    A process with no SDK passes on the trace in `parent`, so that the trace is not broken there.
    """
    has_sdk = tracing_api() is not None
    if not (has_sdk or _has_baggage(parent)):
        return parent
    from opentelemetry.propagate import inject

    fields = {} if has_sdk else without_baggage(parent)
    inject(fields)
    return fields


def without_baggage(fields: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in fields.items() if name != BAGGAGE}


def _context_of(envelope: Envelope) -> Any:
    """The sender's span and baggage, with nothing of the code that happened to start the worker."""
    from opentelemetry.context import Context
    from opentelemetry.propagate import extract

    return extract(envelope.trace, Context())


def fail(cause: str) -> None:
    """Mark the current span as failed."""
    if trace := tracing_api():
        _fail(trace, trace.get_current_span(), cause)


def _fail(trace: Any, span: Any, cause: str) -> None:
    span.set_attribute("error.type", cause)
    span.set_status(trace.StatusCode.ERROR)


def inner(name: str, *, is_wait: bool = False) -> AbstractContextManager[None]:
    """A child of the current span, for the length of the block.

    A wait that is cancelled has not failed, as that is how its handler is suspended.
    """
    if not (trace := tracing_api()):
        return _NO_SPAN
    return _current(trace, trace.get_tracer("handoff_mq").start_span(name), is_wait=is_wait)


@contextmanager
def _current(trace: Any, span: Any, *, is_wait: bool = False) -> Iterator[None]:
    with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, Exception) or not is_wait:
                _fail(trace, span, error_type(error))
            raise


def error_type(error: BaseException) -> str:
    return str(error.reason) if isinstance(error, Refused) else type(error).__qualname__


class Tracer:
    """Makes the spans in which a handoff is created, sent to the broker and processed."""

    def __init__(self, system: str) -> None:
        self._system = system

    def create(self, channel: str, handoff_id: str) -> AbstractContextManager[None]:
        if trace := tracing_api():
            return _current(trace, self._start(trace, "create", channel, handoff_id))
        return _NO_SPAN

    def process(self, envelope: Envelope) -> AbstractContextManager[None]:
        """Runs the block in the sender's trace, and with the sender's baggage."""
        trace = tracing_api()
        return self._process(trace, envelope) if trace or _has_baggage(envelope.trace) else _NO_SPAN

    @contextmanager
    def _process(self, trace: Any, envelope: Envelope) -> Iterator[None]:
        from opentelemetry.context import attach, detach

        token = attach(context := _context_of(envelope))
        try:
            span = trace and self._start_linked(trace, "process", envelope, context)
            with _current(trace, span) if trace else _NO_SPAN:
                yield
        finally:
            detach(token)

    @contextmanager
    def send(self, envelopes: Sequence[Envelope]) -> Iterator[set[str]]:
        """Open a span in each handoff's own trace. The block adds failed ids to the set."""
        trace, failed = tracing_api(), set[str]()
        traced = envelopes if trace else ()
        spans = {e.id: self._start_linked(trace, "send", e, _context_of(e)) for e in traced}
        cause = NOT_CONFIRMED
        try:
            yield failed
        except (Exception, asyncio.CancelledError) as error:
            failed, cause = set(spans), error_type(error)
            raise
        finally:
            for handoff_id, span in spans.items():
                if handoff_id in failed:
                    _fail(trace, span, cause)
                span.end()

    def _start_linked(self, trace: Any, operation: str, envelope: Envelope, context: Any) -> Any:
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
        tracer, kind = trace.get_tracer("handoff_mq"), trace.SpanKind[_KINDS[operation]]
        return tracer.start_span(f"{operation} {channel}", kind=kind, attributes=attributes, **more)
