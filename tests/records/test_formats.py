"""What is stored changes only on purpose, and `docs/formats.md` lists all of it."""

import hashlib
import re

import cbor2

from handoff_mq.events.rules import Stream
from handoff_mq.limits.rules.tickets import Ticket
from handoff_mq.limits.rules.usage import Holder, Quota
from handoff_mq.ordering.rules.lines import Departure
from handoff_mq.payloads.pools import Sweep
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import stored
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.execution import Cancel, Ending, Execution, Saved
from handoff_mq.records.history import HistoryLine
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.queues import CANCELLING, DORMANT, PHASES, STATUSES, lane_for
from handoff_mq.records.records import from_row, put, to_row
from handoff_mq.records.rows import SAME_BODY
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind, Place, Reason
from handoff_mq.remote.rules.follow_ups import REPORTS, FollowUp
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.schedules.scheduler import Position
from handoff_mq.waits.rules.nudges import Nudge
from tests.support.docs import ROOT

PAGE = (ROOT / "docs/formats.md").read_text()
SIGNER = Signer([b"k" * 32])
STATE = PayloadRef(b"s" * 32, 9, 2)
SIGNED = SIGNER.sign_ref("0" * 32, "saved", STATE)
HISTORY = (HistoryLine(1, "failed", "x"), HistoryLine(2, "dead"))

# Each has every field set.
ENVELOPE = SIGNER.sign(
    Envelope(
        *("0" * 32, "c", "k", STATE, 1, 2, 3, True, 4, 5),
        *("1" * 32, 6, ["t"], {"h": 1}, {"p": "q"}, "svc"),
    )
)
DELIVERY = Delivery(
    *(ENVELOPE, DeliveryStatus.DEAD, 7, 8, None, True, True, Reason.EXPIRED, "d", HISTORY),
    *(1, 2, 3, 4, 5, "m", True, 6, ["a"]),
)
EXECUTION = Execution(
    *(Kind.CONSUMER, ENVELOPE, ExecutionStatus.WAITING, 7, 8, None, False, Reason.TOO_OLD, "d"),
    *(HISTORY, 1, 2, 3, 4, 5, 11, 6, True, SIGNED, (Saved(1, SIGNED, 2, 3),), 7, 8, SIGNED),
    *(["too_large", 1, 2], True, 9, True, 10, True),
)
IN_THE_ROW = {"kind", "envelope", "status", "due_at", "token", "place", "is_dormant"}


def table(heading):
    """The cells of each row of the first table whose header begins so."""
    lines = PAGE[PAGE.index(heading) :].partition("\n\n")[0].splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_bytes_do_not_change():
    receipt = SIGNER.sign(Receipt.of(EXECUTION)._replace(answers=b"a"))
    written = [
        to_row(DELIVERY).body,
        to_row(EXECUTION).body,
        cbor2.dumps(receipt.to_map()),
        FollowUp("h", 1, "to", {"a": 1}).put(REPORTS).row.body,
    ]
    assert [hashlib.sha256(data).hexdigest()[:16] for data in written] == [
        "65176932711fe2ac",
        "b1a6c1ae00085b74",
        "4b3e8d9bb260d8d1",
        "503f9049f61d5f1a",
    ]
    assert [from_row(to_row(record)) for record in (DELIVERY, EXECUTION)] == [DELIVERY, EXECUTION]


def test_every_field_on_the_wire_has_a_stored_name():
    for cls, required, optional in (
        (Envelope, stored.ENVELOPE_REQUIRED, stored.ENVELOPE_OPTIONAL),
        (Receipt, stored.RECEIPT_REQUIRED, stored.RECEIPT_OPTIONAL),
    ):
        assert set(cls._fields) - {"unknown"} == {*required.values(), *optional.values()}


def test_a_change_of_status_alone_writes_no_body():
    sent = Delivery(ENVELOPE, DeliveryStatus.SENT, 7, 8, attempts=1)
    assert put(sent, sent.delivered(9)).row.body == SAME_BODY
    assert from_row(put(sent, sent.delivered(9, "by hand")).row).history


def test_the_page_lists_the_keys_and_positions():
    assert [names(row[1]) for row in table("| Record |")] == [
        [name for name in cls.__struct_fields__ if name not in IN_THE_ROW]
        for cls in (Delivery, Execution)
    ]
    arrays = [PayloadRef._fields, HistoryLine._fields, Saved._fields, FollowUp.__struct_fields__]
    arrays += [
        Nudge.__struct_fields__,
        stored.WAIT,
        Cancel._fields,
        Ending._fields,
        stored.SIGNAL,
        stored.PROMPT,
        Stream._fields,
        Obituary.__struct_fields__,
        Position._fields,
    ]
    arrays += (
        Departure.__struct_fields__,
        Sweep.__struct_fields__,
        Ticket.__struct_fields__,
        stored.USAGE,
        Quota._fields,
        stored.WINDOW,
        Holder._fields,
    )
    assert [tuple(names(row[1])) for row in table("| Array |")] == arrays
    for heading, keys in (
        ("| Field | Type | Meaning |\n|---|---|---|\n| `format` |", stored.ENVELOPE_REQUIRED),
        ("| Field | Type | Meaning |\n|---|---|---|\n| `format`,", stored.RECEIPT_REQUIRED),
    ):
        optional = stored.ENVELOPE_OPTIONAL if "key" in keys else stored.RECEIPT_OPTIONAL
        listed = {name for row in table(heading) for name in names(row[0])}
        assert listed == {stored.FORMAT_KEY, *keys, *optional}


def test_the_page_lists_the_keys_of_an_entrys_details():
    written = {stored.MADE_BY_KEY, stored.ERROR_KEY, stored.CHANGES_KEY, stored.WAIT_KEY}
    written |= {stored.VALUE_KEY, *stored.DETAILS}
    listed = {name for row in table("| Key | Holds |") for name in names(row[0])}
    assert listed == written | {"call", "answers", "cut_off"}  # those three are only read


def test_the_page_lists_the_kinds_stages_lanes_and_parts():
    kinds = {names(row[0])[0]: names(row[1]) for row in table("| Kind |")}
    assert list(kinds) == list(Kind)
    assert all(kinds[kind] == list(statuses) for kind, statuses in STATUSES.items())
    for kind in Kind.CHORE, Kind.CELL:
        assert kinds[kind] == [v for name, v in vars(stored).items() if name.endswith(kind.name)]
    further = [name for row in table("| Further stage |") for name in names(row[0])]
    assert further == [DORMANT, CANCELLING, *Place]
    phases = {stage: names(row[0])[0] for row in table("| Phase |") for stage in names(row[1])}
    assert phases == PHASES
    *pieces, remote = [name for row in table("| Lane |") for name in names(row[0])]
    assert ("".join(pieces), remote) == (lane_for("<version>", 2, True), EXECUTION.queue.lane)
    parts = {name.partition(":")[0] for row in table("| Part |") for name in names(row[0])}
    parts = {name.removeprefix("<kind>") for name in parts}
    assert {v.rstrip(":") for name, v in vars(stored).items() if name.endswith("_PART")} <= parts


def test_a_receipt_may_have_more_in_it():
    receipt = Receipt.of(EXECUTION).to_map() | {"cost": 3, "result": [b"s" * 32, 9, 2, "zstd"]}
    assert Receipt.from_wire(dict(receipt)).to_map() == receipt
