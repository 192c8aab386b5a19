"""What is stored stays as the first release wrote it, and `docs/formats.md` lists all of it."""

import hashlib
import re

import cbor2
import pytest

from handoff_mq.limits.rules.tickets import Ticket
from handoff_mq.limits.rules.usage import Holder, Quota
from handoff_mq.ordering.rules.lines import Departure
from handoff_mq.payloads.pools import Sweep
from handoff_mq.payloads.rules.signing import Signer
from handoff_mq.records import bodies, stored
from handoff_mq.records.delivery import Delivery
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.execution import Execution, Saved
from handoff_mq.records.history import Event
from handoff_mq.records.obituaries import Obituary
from handoff_mq.records.queues import STATUSES, lane_for
from handoff_mq.records.records import from_row, to_row
from handoff_mq.records.status import DeliveryStatus, ExecutionStatus, Kind, Reason
from handoff_mq.remote.rules.follow_ups import REPORTS, FollowUp
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.schedules.scheduler import Position
from handoff_mq.waits.rules.nudges import Nudge
from tests.support.docs import ROOT
from tests.support.tampering import maps

PAGE = (ROOT / "docs/formats.md").read_text()
SIGNER = Signer([b"k" * 32])
STATE = PayloadRef(b"s" * 32, 9, 2)
SIGNED = SIGNER.sign_ref("0" * 32, "saved", STATE)
HISTORY = (Event(1, "failed", "x"), Event(2, "dead"))

# Each has every field set.
ENVELOPE = SIGNER.sign(
    Envelope(
        *("0" * 32, "c", "k", STATE, 1, 2, 3, True, 4, 5),
        *("1" * 32, 6, ["t"], {"h": 1}, {"p": "q"}, "svc"),
    )
)
DELIVERY = Delivery(
    *(ENVELOPE, DeliveryStatus.DEAD, 7, 8, True, True, Reason.EXPIRED, "d", HISTORY),
    *(1, 2, 3, 4, 5, "m", True, 6, ["a"]),
)
EXECUTION = Execution(
    *(Kind.CONSUMER, ENVELOPE, ExecutionStatus.WAITING, 7, 8, Reason.TOO_OLD, "d", HISTORY),
    *(1, 2, 3, 4, 5, 6, True, SIGNED, (Saved(1, SIGNED, 2, 3),), 7, 8, SIGNED),
    *(["too_large", 1, 2], True, 9, True, 10),
)


def table(heading):
    """The cells of each row of the first table whose header begins so."""
    lines = PAGE[PAGE.index(heading) :].partition("\n\n")[0].splitlines()[2:]
    return [line.strip("| ").split(" | ") for line in lines]


def names(cell):
    return re.findall(r"`([^`]+)`", cell)


def test_the_bytes_are_those_of_the_first_release():
    receipt = SIGNER.sign(Receipt.of(EXECUTION)._replace(answers=b"a"))
    written = [
        to_row(DELIVERY).body,
        to_row(EXECUTION).body,
        cbor2.dumps(receipt.to_map()),
        FollowUp("h", 1, "to", {"a": 1}).put(REPORTS).row.body,
    ]
    assert [hashlib.sha256(data).hexdigest()[:16] for data in written] == [
        "ccbfbfa37f52695c",
        "c03acf55a42d1b5e",
        "4b3e8d9bb260d8d1",
        "503f9049f61d5f1a",
    ]
    assert [from_row(to_row(record)) for record in (DELIVERY, EXECUTION)] == [DELIVERY, EXECUTION]


def test_every_field_has_a_stored_name():
    in_the_row = {"kind", "envelope", "status", "due_at", "token", "needs", "place"}
    for cls, first, second, others in (
        (Delivery, stored.DELIVERY, stored.DELIVERY_TRAILER, in_the_row),
        (Execution, stored.EXECUTION, stored.EXECUTION_TRAILER, in_the_row),
        (Envelope, stored.ENVELOPE_REQUIRED, stored.ENVELOPE_OPTIONAL, {"unknown"}),
        (Receipt, stored.RECEIPT_REQUIRED, stored.RECEIPT_OPTIONAL, {"unknown"}),
    ):
        assert set(cls._fields) - others == {*first.values(), *second.values()}
    assert (PayloadRef._fields, Event._fields, Saved._fields) == (
        stored.CHECKPOINT,
        stored.EVENT,
        stored.SAVED,
    )


def test_the_page_lists_the_keys_and_positions():
    assert [[names(cell) for cell in row[1:]] for row in table("| Record |")] == [
        [list(stored.DELIVERY), ["reason", *stored.DELIVERY_TRAILER]],
        [list(stored.EXECUTION), ["reason", *stored.EXECUTION_TRAILER]],
    ]
    arrays = [stored.CHECKPOINT, stored.EVENT, stored.SAVED, FollowUp.__struct_fields__]
    arrays += [
        Nudge.__struct_fields__,
        stored.WAIT,
        stored.CANCEL,
        stored.ENDING,
        stored.SIGNAL,
        stored.PROMPT,
        stored.STREAM,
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


def test_the_page_lists_the_kinds_statuses_reasons_lanes_and_parts():
    kinds = {names(row[0])[0]: names(row[1]) for row in table("| Kind |")}
    assert list(kinds) == list(Kind)
    assert all(kinds[kind] == list(statuses) for kind, statuses in STATUSES.items())
    assert {stored.COUNTS_BOARD, stored.MINIMUMS_BOARD} <= set(kinds["process"])
    assert kinds["errand"] == [stored.FOLLOW_UP_STATUS, stored.MAILBOX_STATUS]
    phases = {status: names(row[0])[0] for row in table("| Phase |") for status in names(row[1])}
    assert phases == stored.PHASES
    first, later = (set(names(row[1])) for row in table("| Stored in |"))
    assert (first, later) == (stored.FIRST_REASONS, set(Reason) - stored.FIRST_REASONS)
    listed = [name for row in table("| Lane |") for name in names(row[0])]
    assert listed[2:] == [
        stored.ALONE_SUFFIX,
        stored.REMOTE_LANE,
        *stored.FOLLOW_UP_LANES,
        stored.MAILBOX_LANE,
        stored.SWEEP_LANE,
    ]
    assert f"`{lane_for(1, 0, abilities=2)}` is schema version 1" in PAGE
    parts = {name.partition(":")[0] for row in table("| Part |") for name in names(row[0])}
    parts = {name.removeprefix("<kind>") for name in parts}
    assert {v.rstrip(":") for name, v in vars(stored).items() if name.endswith("_PART")} <= parts


@pytest.mark.parametrize("reason", Reason)
def test_the_first_map_holds_only_reasons_that_the_first_release_knows(reason):
    row = to_row(EXECUTION._replace(reason=reason))
    first, _ = maps(row.body)
    assert first["reason"] in stored.FIRST_REASONS
    assert from_row(row).reason is reason
    assert from_row(row._replace(body=cbor2.dumps(first))).reason == first["reason"]


def test_an_added_field_goes_in_the_trailer_under_its_stored_key():
    first = {key: name for key, name in stored.EXECUTION.items() if name != "refreshes"}
    layout = bodies.BodyLayout(first, {"renewals": "refreshes"})
    body = layout.write(EXECUTION)
    assert ("refreshes" in maps(body)[0], maps(body)[1]) == (False, {"renewals": 6})
    assert layout.read(body)["refreshes"] == 6


def test_a_receipt_may_have_more_in_it():
    receipt = Receipt.of(EXECUTION).to_map() | {"cost": 3, "result": [b"s" * 32, 9, 2, "zstd"]}
    assert Receipt.from_wire(dict(receipt)).to_map() == receipt
