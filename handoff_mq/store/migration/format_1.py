"""Reads a row of format 1, which versions 0.1.0 and 0.2.0 wrote, and makes that of format 2.

So that the two could share a store, 0.2.0 hid what 0.1.0 did not know:

- A queue's name was `<phase>[:<real stage>]/<kind>/<status>/<channel>/<lane>`.
- A lane was `v[<abilities>_]<version>[-alone]`. The lowest bit of the abilities meant "has waited".
- A record's body was a CBOR map with the envelope in it, and newer fields followed in a second map.
- A suspended execution with no timeout was due thousands of years after its suspension.
- Only a dead letter's words said which margin it had missed, and that a mirror had progress.
- Chores and cells had the kinds `errand`, named by their lanes, and `process`.
"""

import re
from contextlib import suppress
from io import BytesIO
from typing import Any

import cbor2
import msgspec

from handoff_mq.records import cbor, durations, labels, stored
from handoff_mq.records.envelope import NO_STATE
from handoff_mq.records.names import new_token
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.queues import DORMANT, REMOTE_LANE, Queue, lane_for
from handoff_mq.records.records import from_row, to_row
from handoff_mq.records.rows import ABSENT, Change, Put, Row
from handoff_mq.records.status import ExecutionStatus, Kind, Reason, Refused
from handoff_mq.store.port import OlderFormat

BATCH = 2000
HEARTBEATS = "live/process/consuming//"
HEARTBEAT_SECONDS = 10

_LANE = re.compile(r"v(?:([0-9]+)_)?([0-9]+)(-alone)?")
_MARGIN = re.compile(r"left, less than the margin of ([0-9]+(?:\.[0-9]+)?(?:ms|[smhd]))\b")
_NEVER, _FENCE = 200_000_000_000_000, 10**9
_CELLS = (stored.LINE_CELL, stored.BLOCKED_CELL, stored.TENANT_CELL, stored.MAILBOX_CELL)
_RENAMED = {
    "stray": "is_quarantined",
    "counted": "is_counted",
    "idle": "is_idle",
    "tidy": "is_tidy",
    "by_name": "by_name_until",
}
_DAMAGE = (Refused, cbor2.CBORError, msgspec.MsgspecError, AttributeError, LookupError)
_DAMAGE_OF_A_VALUE = (OverflowError, TypeError, ValueError)


def in_use(older: OlderFormat, heartbeat: Row) -> OlderFormat:
    worker = cbor.loads(heartbeat.body)
    return OlderFormat(
        f"{older.problem}, and an older worker is using it "
        f"(process {worker['pid']} on {worker['host']})",
        "stop the older workers, and then run handoff-mq migrate",
    )


def require_nothing_attached(older: OlderFormat, attached: list[str]) -> None:
    """The table of rows is replaced, and what a user built on it would be lost with it."""
    if attached:
        raise OlderFormat(
            f"{older.problem}, and the migration would lose what is attached to its records "
            f"table: {', '.join(attached)}",
            "drop these, run handoff-mq migrate, and make them again",
        )


def convert(row: Row) -> Change:
    """A damaged body stays as it is, so that its first reader makes the usual dead letter of it."""
    phase, kind, status, channel, lane = [*row.queue.split("/", 4), *[""] * 4][:5]
    if row.kind in ("errand", "process"):
        queue = _of_chore_or_cell(row, lane if kind == "errand" else status, channel)
        return _inserted(row._replace(kind=queue.kind, queue=queue.name))
    stage, due_at = phase.partition(":")[2] or status, row.due_at
    if stage == "suspended" and due_at >= _NEVER:
        stage, due_at = DORMANT, due_at - _NEVER
    abilities, lane = _read_lane(lane, is_joining=stage in ("joining", "following"), kind=kind)
    queue = Queue.of(Kind(row.kind), stage, channel, lane)
    row = row._replace(queue=queue.name, due_at=due_at, token=new_token())
    with suppress(*_DAMAGE, *_DAMAGE_OF_A_VALUE):
        record = from_row(row._replace(body=_body(row, has_waited=bool(abilities & 1))))
        envelope = record.envelope
        is_send = row.kind == Kind.DELIVERY and envelope.checkpoint != NO_STATE
        parts = labels.parts(envelope) if is_send else {}
        if record.queue.is_local(ExecutionStatus.SUSPENDED):
            parts[labels.while_suspended(envelope.channel, envelope.sent_at, envelope.id)] = b""
        return _inserted(to_row(record), parts)
    return _inserted(row)


def _inserted(row: Row, parts: dict[tuple[str, str], bytes] | None = None) -> Change:
    return Change([Put(row, ABSENT)], parts or {})


def _of_chore_or_cell(row: Row, name: str, channel: str) -> Queue:
    if name.startswith("died-"):  # and then a hash of the channel
        with suppress(*_DAMAGE, *_DAMAGE_OF_A_VALUE):
            channel = Obituary(*cbor.loads(row.body)).channel
        return Queue.of(Kind.CHORE, stored.OBITUARY_CHORE, str(channel))
    is_cell = row.kind == "process" or name in _CELLS
    return Queue.of(Kind.CELL if is_cell else Kind.CHORE, name, channel)


def _read_lane(lane: str, *, is_joining: bool, kind: str) -> tuple[int, str]:
    """Its abilities, and a lane for the row in case its body is damaged."""
    if not (match := _LANE.fullmatch(lane)):
        return 0, REMOTE_LANE if lane == REMOTE_LANE else ""
    if is_joining and kind == Kind.DELIVERY:
        return 0, ""
    return int(match[1] or 0), lane_for(int(match[2]) % _FENCE, lapses=0)


def _body(row: Row, *, has_waited: bool) -> bytes:
    stream, fields = BytesIO(row.body), dict[str, Any]()
    while stream.tell() < len(row.body):
        fields |= cbor2.load(stream, semantic_decoders=cbor.NO_TAGS)
    envelope = fields.pop("envelope")
    fields = {_RENAMED.get(key, key): value for key, value in fields.items()}
    if has_waited and row.kind != Kind.DELIVERY:
        fields["has_waited"] = True
    if row.kind == Kind.CONSUMER and fields.get("reason") == Reason.EXPIRED:
        fields |= _read_staleness(fields.get("detail", ""), is_mirror=bool(fields.get("remote")))
    return msgspec.msgpack.encode((envelope, fields))


def _read_staleness(detail: str, *, is_mirror: bool) -> dict[str, Any]:
    margin = _MARGIN.search(detail)
    return {
        "margin_ms": durations.to_ms(margin[1], "margin") if margin else 0,
        "has_remote_progress": is_mirror and "work is already recorded" in detail,
    }
