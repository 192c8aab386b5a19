"""Reads a result, or the reason why it could not be stored."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from handoff_mq.context.attempt import current_attempt
from handoff_mq.errors import HandoffError, HandoffFailed, SchemaError, SerializationError, TooLarge
from handoff_mq.outbox.route import Route
from handoff_mq.payloads.chunks import Listing
from handoff_mq.payloads.packed import Role
from handoff_mq.payloads.payloads import Payloads, decode
from handoff_mq.payloads.pools import Load
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import printable
from handoff_mq.records.records import Record
from handoff_mq.records.status import Reason, Refused, TooNew


def store_error(error: SerializationError | TooLarge) -> Sequence[Any]:
    """Returns what an execution keeps in place of a result that cannot be stored."""
    if isinstance(error, TooLarge):
        return "too_large", error.size, error.limit
    kind = "schema" if isinstance(error, SchemaError) else "serialization"
    path = error.path.replace("state", "result", 1)
    return kind, printable(error.problem, 1000), printable(path, 1000)


def bad_result(error: SerializationError | TooLarge) -> Refused:
    cause = _restore_error(store_error(error))
    return Refused(Reason.BAD_RESULT, f"the handler's value cannot be stored: {cause}")


def _restore_error(stored: Sequence[Any]) -> HandoffError:
    kind, first, second = stored
    if kind == "too_large":
        return TooLarge("result", first, second, "max_state_bytes")
    return (SchemaError if kind == "schema" else SerializationError)(first, second)


async def read_result(
    load: Load,
    payloads: Payloads,
    route: Route,
    record: Record,
    on_chunks: Callable[[Envelope, Listing], Awaitable[None]] | None = None,
) -> Any:
    """Reads the result of a handoff that has succeeded. A sink's is None."""
    if not isinstance(record, Execution):
        return None
    if record.result_error:
        raise _restore_error(record.result_error)
    if record.reason:  # its record was damaged after it had completed
        raise HandoffFailed(record.reason, record.detail)
    if record.result is None:
        return None
    try:
        loaded = await payloads.fetch_to_use(load, record.envelope, Role.RESULT, record.result)
        if on_chunks and loaded.listing.entries:
            await on_chunks(record.envelope, loaded.listing)
        return await decode(route.result, loaded.data, record.result.version)
    except Refused as refusal:
        if isinstance(refusal, TooNew) and (attempt := current_attempt.get()):
            attempt.progress.doom(refusal)
        detail = f"the handler completed, but its result cannot be read: {refusal.detail}"
        raise HandoffFailed(refusal.reason, detail) from refusal
