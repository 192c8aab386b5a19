"""Lists dead letters and unknown deliveries, and tells one death of a handoff from its next.

A handoff that is repaired can come back with the same status and reason. So each death has an
**etag**, a short hash that a repair may be given, as HTTP's `If-Match` is. Users know it as the
`stamp` that `show` prints and `seen` takes. It covers the moment at which the handoff died or
became unknown. The row's token would not do, because a sink's reconcile function changes that with
every question, while the operator's facts stay the same.
"""

import hashlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from handoff_mq.errors import ConfigError
from handoff_mq.records import durations
from handoff_mq.records.durations import Duration, to_datetime
from handoff_mq.records.names import shown
from handoff_mq.records.queues import Phase, queue_prefix
from handoff_mq.records.records import RECORD_KINDS, Record
from handoff_mq.records.status import DeliveryStatus, Kind, Reason
from handoff_mq.store.repository import Repository

Age = Duration | datetime
"""How long ago, or when."""

_PAGE = 500
_ETAG_LENGTH = 16
_ETAG = re.compile(f"[0-9a-f]{{{_ETAG_LENGTH}}}")


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A handoff that has stopped, and waits for an operator to replay or discard it."""

    id: str
    channel: str
    key: str
    reason: Reason | None
    detail: str
    record: Kind
    """Which of the handoff's records died."""
    died_at: datetime


def _letter_of(record: Record) -> DeadLetter:
    envelope, since = record.envelope, record.due_at
    if record.status is DeliveryStatus.UNKNOWN and record.history:
        since = record.history[-1].at  # Its `due_at` is the time of its next check.
    names = envelope.id, envelope.channel, envelope.key
    return DeadLetter(*names, record.reason, record.detail, record.kind, to_datetime(since))


Seen = DeadLetter | str
"""A letter from a listing, or an etag."""


class Filters(NamedTuple):
    """Which dead letters an operator has asked for."""

    channel: str | None = None
    reason: str | None = None
    older_than: Age | None = None
    newer_than: Age | None = None


def parse_reason(text: str) -> Reason:
    try:
        return Reason(text.strip().lower().replace("-", "_").replace(" ", "_"))
    except ValueError:
        raise ConfigError(f"{text!r} is not a reason; they are {', '.join(Reason)}") from None


def to_moment(age: Age, now: int, name: str) -> int:
    if isinstance(age, datetime):
        return durations.from_datetime(age, name)
    return now - durations.age_to_ms(age, name)


async def find(
    repository: Repository, filters: Filters, limit: int | None
) -> AsyncIterator[DeadLetter]:
    """Yield dead letters queue by queue, oldest first, until each queue has given `limit`."""
    reason = None if filters.reason is None else parse_reason(filters.reason)
    survey = await repository.survey(Phase.DEAD)
    until, since = survey.now, 0
    if filters.older_than is not None:
        until = to_moment(filters.older_than, survey.now, "older_than")
    if filters.newer_than is not None:
        since = to_moment(filters.newer_than, survey.now, "newer_than")
    for queue in sorted(survey.heads):
        if queue.kind in RECORD_KINDS and filters.channel in (None, queue.channel):
            count = 0
            async for rows in repository.pages(queue, _PAGE, until, since=since):
                for record in await repository.decode(rows):
                    if reason in (None, record.reason):
                        count += 1
                        yield _letter_of(record)
                if limit is not None and count >= limit:
                    break


async def unknown(
    repository: Repository, channel: str | None, limit: int | None
) -> list[DeadLetter]:
    """The unknown deliveries, oldest first. Each queue is read until it has given `limit`."""
    survey = await repository.survey(queue_prefix(Kind.DELIVERY, DeliveryStatus.UNKNOWN))
    # By id, since a reconcile function may move a delivery that we have read into a later page.
    found: dict[str, DeadLetter] = {}
    for queue in sorted(queue for queue in survey.heads if channel in (None, queue.channel)):
        before = len(found)
        async for rows in repository.pages(queue, _PAGE, durations.LAST_MOMENT):
            for record in await repository.decode(rows):
                found[record.envelope.id] = _letter_of(record)
            if limit is not None and len(found) - before >= limit:
                break
    return sorted(found.values(), key=lambda letter: letter.died_at)


def etag_of_letter(letter: DeadLetter) -> str:
    return digest(letter.id, letter.record, letter.died_at.timestamp(), letter.detail)


def etag_of(record: Record) -> str:
    """A record's etag, which for a stopped one is that of its letter in a listing."""
    if record.status in ("dead", "unknown"):
        return etag_of_letter(_letter_of(record))
    return etag_of_send(record)


def etag_of_send(record: Record) -> str:
    """An etag that lasts a handoff's life. It differs for a later one under the same pruned key."""
    return digest(record.envelope.id, record.envelope.sent_at)


def digest(*facts: object) -> str:
    return hashlib.sha256("\0".join(map(str, facts)).encode()).hexdigest()[:_ETAG_LENGTH]


def parse(seen: Seen, name: str) -> str:
    """The etag that a caller gave. `name` is the argument that an error should blame."""
    if isinstance(seen, DeadLetter):
        return etag_of_letter(seen)
    if not (isinstance(seen, str) and _ETAG.fullmatch(seen)):
        wanted = f"a handoff's stamp, which is {_ETAG_LENGTH} hex digits"
        raise ConfigError(f"{name} takes {wanted}, not {shown(seen, 80)}")
    return seen


async def current_etags(repository: Repository, ids: Sequence[str]) -> dict[str, str]:
    """Each id's etag as of now. An id that names no handoff gets one that matches no record."""
    etags = {}
    for at in range(0, len(ids), _PAGE):
        batch = ids[at : at + _PAGE]
        for handoff_id, records in zip(batch, await repository.read_all(batch), strict=True):
            etags[handoff_id] = etag_of(records.decisive) if records.decisive else digest()
    return etags
