"""Reads a handoff's records and its mailbox as of one moment."""

from collections.abc import Sequence
from typing import NamedTuple

from handoff_mq.errors import HandoffFailed
from handoff_mq.model.mailbox import MAILBOXES, Mailbox
from handoff_mq.model.records import RECORD_KINDS, Records, from_row, group
from handoff_mq.model.status import Refused
from handoff_mq.outbox.access import Access


class Standing(NamedTuple):
    """All that a signal or a cancel is decided by."""

    records: Records
    mailbox: Mailbox


async def read_standing(access: Access, ids: Sequence[str]) -> list[Standing]:
    rows = await access.rows(ids)
    try:
        found = group(from_row(row) for row in rows if row.kind in RECORD_KINDS)
    except Refused:  # reading them as records makes a dead letter of the damaged one
        found = dict(zip(ids, await access.read(ids), strict=True))
    try:
        mailboxes = {row.id: Mailbox.from_row(row) for row in rows if row.queue == MAILBOXES.name}
    except Refused as damage:
        raise HandoffFailed(damage.reason, damage.detail) from damage
    return [Standing(found.get(i, Records()), mailboxes.get(i, Mailbox())) for i in ids]
