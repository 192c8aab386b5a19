"""Finding dead letters."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from handoff_mq.errors import ConfigError
from handoff_mq.model import durations
from handoff_mq.model.durations import Duration
from handoff_mq.model.queues import Phase, live_prefix
from handoff_mq.model.records import RECORD_KINDS, Record
from handoff_mq.model.status import DeliveryStatus, Kind, Reason
from handoff_mq.storage.repository import Repository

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
