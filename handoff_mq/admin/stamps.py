"""Stamps, which tell one death of a handoff from its next, so that a repair can name its own.

A handoff that is repaired can come back with the same status and reason. A stamp therefore covers
the moment at which it died or became unknown. The row's token would not do, because a sink's
reconcile function changes it with every question, while the operator's facts stay the same.
"""

import hashlib
import re
from collections.abc import Sequence

from handoff_mq.admin.letters import DeadLetter
from handoff_mq.errors import ConfigError
from handoff_mq.model.durations import to_datetime
from handoff_mq.model.names import shown
from handoff_mq.model.records import Record
from handoff_mq.model.status import DeliveryStatus
from handoff_mq.storage.repository import Repository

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
