"""Finding dead letters.

Stamps, which tell one death of a handoff from its next, so that a repair can name its own.

A handoff that is repaired can come back with the same status and reason. A stamp therefore covers
the moment at which it died or became unknown. The row's token would not do, because a sink's
reconcile function changes it with every question, while the operator's facts stay the same.
"""

import hashlib
import re
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from handoff_mq.errors import ConfigError
from handoff_mq.records import durations
from handoff_mq.records.durations import Duration, to_datetime
from handoff_mq.records.names import shown
from handoff_mq.records.queues import Phase, live_prefix
from handoff_mq.records.records import RECORD_KINDS, Record
from handoff_mq.records.status import DeliveryStatus, Kind, Reason
from handoff_mq.store.repository import Repository

Age = Duration | datetime
"""How long ago, or when."""

_PAGE = 500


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

    @classmethod
    def of(cls, record: Record) -> Self:
        id_, channel, key = record.envelope.id, record.envelope.channel, record.envelope.key
        died_at = durations.to_datetime(record.due_at)
        return cls(id_, channel, key, record.reason, record.detail, record.kind, died_at)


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
    """Queue by queue, oldest first, and until a queue has given `limit`."""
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
                        yield DeadLetter.of(record)
                if limit is not None and count >= limit:
                    break


async def unknown(
    repository: Repository, channel: str | None, limit: int | None
) -> list[DeadLetter]:
    """Oldest first, with at least `limit` from each queue that has as many."""
    survey = await repository.survey(live_prefix(Kind.DELIVERY, DeliveryStatus.UNKNOWN))
    found: dict[str, DeadLetter] = {}  # a check moves a delivery on, into a page that is to come
    for queue in sorted(queue for queue in survey.heads if channel in (None, queue.channel)):
        before = len(found)
        async for rows in repository.pages(queue, _PAGE, durations.LAST_MOMENT):
            for record in await repository.decode(rows):
                # Its `due_at` is the time of the next check, not the time it became unknown.
                since = record.history[-1].at if record.history else record.due_at
                found[record.envelope.id] = DeadLetter.of(record._replace(due_at=since))
            if limit is not None and len(found) - before >= limit:
                break
    return sorted(found.values(), key=lambda letter: letter.died_at)


Seen = DeadLetter | str
"""A letter from a listing, or a stamp."""

_LENGTH = 16
_STAMP = re.compile(f"[0-9a-f]{{{_LENGTH}}}")
_BATCH = 500


def of_letter(letter: DeadLetter) -> str:
    return digest(letter.id, letter.record, letter.died_at.timestamp(), letter.detail)


def of_record(record: Record) -> str:
    """The same as the stamp of the letter that a listing makes of this record."""
    is_unknown = record.status is DeliveryStatus.UNKNOWN
    if not is_unknown and record.status != "dead":
        return of_send(record)
    # An unknown delivery's own time is that of its next check.
    since = to_datetime(record.history[-1].at if is_unknown else record.due_at)
    return digest(record.envelope.id, record.kind, since.timestamp(), record.detail)


def of_send(record: Record) -> str:
    """The stamp of any other record. It tells a handoff from a later one under its pruned key."""
    return digest(record.envelope.id, record.envelope.sent_at)


def digest(*facts: object) -> str:
    return hashlib.sha256("\0".join(map(str, facts)).encode()).hexdigest()[:_LENGTH]


def parse(seen: Seen, name: str) -> str:
    """The stamp that a caller gave. `name` is the argument that an error should blame."""
    if isinstance(seen, DeadLetter):
        return of_letter(seen)
    if not (isinstance(seen, str) and _STAMP.fullmatch(seen)):
        wanted = f"a handoff's stamp, which is {_LENGTH} hex digits"
        raise ConfigError(f"{name} takes {wanted}, not {shown(seen, 80)}")
    return seen


async def current(repository: Repository, ids: Sequence[str]) -> dict[str, str]:
    """Each id's stamp as of now. An id that names no handoff gets one that matches no record."""
    stamps = {}
    for at in range(0, len(ids), _BATCH):
        batch = ids[at : at + _BATCH]
        for handoff_id, records in zip(batch, await repository.read_all(batch), strict=True):
            stamps[handoff_id] = of_record(records.decisive) if records.decisive else digest()
    return stamps
