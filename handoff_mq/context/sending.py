"""The sends that an attempt makes: their keys, their staging, and the chunks that they share."""

from types import FrameType
from typing import Any

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.context.attempt import Attempt, current_attempt
from handoff_mq.errors import ConfigError
from handoff_mq.outbox.outgoing import Options, address
from handoff_mq.outbox.route import Route
from handoff_mq.outbox.sharing import Sending
from handoff_mq.payloads.chunks import CHUNKED_FROM, Listing
from handoff_mq.payloads.packed import Packed
from handoff_mq.payloads.pools import Shelf, privately
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.names import derive_id, new_id
from handoff_mq.records.subjects import holdings
from handoff_mq.state.schema import Encoded
from handoff_mq.steps.open_steps import current_step
from handoff_mq.steps.staging import OUTSIDE


def stage(
    attempt: Attempt, route: Route, state: Any, key: str | None, options: Options, caller: FrameType
) -> None:
    attempt.progress.require_active()
    attempt.outbox.ordered.require(route)
    payloads, shelf = attempt.outbox.payloads, shelf_for(attempt, route, options)
    owners = _owners(attempt)
    encoded = payloads.encode_here(route.name, route.state, state)
    packed = payloads.pack_here(encoded, shelf.adding_if_met if shelf else privately)
    options = options.ordered(route, state)
    attempt.steps.setbacks.note_going_on(attempt.steps.origin().branch, f"a send to {route.name}")
    if key is None:  # a replay cannot come again to a send that we cannot trace to its step
        is_traced = owners in ([OUTSIDE], [attempt.steps.current()]) and not _is_given_up()
        key = attempt.steps.keys.staged(route.name, caller) if is_traced else new_id()
    parent, now = attempt.lease.record.envelope, attempt.lease.clock.now()
    envelope = address(route, key, packed.checkpoint, now, parent)
    with attempt.outbox.tracer.create(route.name, envelope.id):
        send = attempt.outbox.prepare(route, envelope, packed, options)
        attempt.progress.staging.add(send, owners)
    if held := holdings(parent, [send.envelope]):
        attempt.outbox.list_holder(held)


def shelf_for(attempt: Attempt, route: Route, options: Options) -> Shelf | None:
    """Returns the chunks that a send may share with this handoff, or None if it must share none."""
    own = attempt.lease.record.envelope.subject
    is_same_subject = options.stored_subject(attempt.outbox.payloads.cipher, own) == own
    is_local = attempt.outbox.serves(route) and attempt.outbox.sharing.stays_here(route)
    return attempt.progress.shelf if is_same_subject and is_local else None


async def build_on(attempt: Attempt, child: Envelope, result: Listing) -> None:
    """Lets sends share the chunks of a child's result, which stay while the parent may run."""
    if child.subject == attempt.lease.record.envelope.subject:
        attempt.progress.shelf.keep(result)


async def pack(
    attempt: Attempt, route: Route, id_: str, encoded: Encoded, options: Options
) -> Packed:
    """Cuts a state into parts, for a send that is written under this attempt's lease."""
    payloads = attempt.outbox.payloads
    if encoded.checkpoint.size < CHUNKED_FROM:
        return payloads.pack_here(encoded)
    if options.order:
        subject = options.stored_subject(payloads.cipher, attempt.lease.record.envelope.subject)
        to = Sending(route, id_, subject, options.order, HANDLER)
        return await attempt.outbox.sharing.pack(encoded, to)
    if not (shelf := shelf_for(attempt, route, options)):
        return await payloads.pack(encoded)
    running = attempt.lease.record
    if not running.has_waited:
        return await payloads.pack(encoded, shelf.adding_if_met)
    if attempt.stocked_at != running.position:  # it may have asked before it was suspended
        attempt.stocked_at = running.position
        await attempt.outbox.sharing.restock(shelf, running.envelope.id, HANDLER)
    return await payloads.pack(encoded, shelf.adding)


def _owners(attempt: Attempt) -> list[object]:
    """Returns the steps that a send being staged may belong to."""
    if current_attempt.get() is not attempt:  # it is a thread pool's job, maybe for any step
        return [*attempt.steps.open.running()] or [OUTSIDE]
    return [attempt.steps.current() or OUTSIDE]


async def key_for_send(attempt: Attempt, channel: str, sha256: bytes) -> str:
    """Returns the key of a keyless send. It is the same if its step is cut off and sends again."""
    step = current_step.get()
    if step is None or step.owner is not attempt.steps:
        raise ConfigError(
            "a send with no key would be repeated by a retry; "
            "give it a key, send it inside ctx.step, or use ctx.send_on_complete"
        )
    key = attempt.steps.keys.sent(step, channel)
    if attempt.lease.record.history and not any(entry.code_version for entry in attempt.entries):
        old = attempt.steps.keys.sent_by_format_1(step, channel, sha256)
        if (await attempt.lease.repository().read(derive_id(channel, old), HANDLER)).delivery:
            return old
    return key


def _is_given_up() -> bool:
    step = current_step.get()
    return step is not None and step.is_given_up
