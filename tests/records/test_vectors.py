"""The published test vectors and the specification, against the code."""

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal

import cbor2
import pytest

from handoff_mq import HandoffMQ
from handoff_mq.payloads.rules.signing import Signer, digest, signed_bytes
from handoff_mq.records import wire
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.remote.rules.receipt import Receipt
from handoff_mq.remote.transit.port import Location
from handoff_mq.state.forms import BY_NAME
from tests.support.docs import ROOT

VECTORS = json.loads((ROOT / "docs/vectors.json").read_text())
SIGNER = Signer([VECTORS["signing_key"].encode()])


@dataclass
class Quote:
    request_id: str
    cents: int
    currency: str = "EUR"


def read(name, cls):
    [item], fault = wire.decode_message(bytes.fromhex(VECTORS[name]["message"]), cls.from_wire)
    assert fault is None
    return item


@pytest.mark.parametrize("vector", VECTORS["states"])
def test_states(vector):
    state = eval(vector["python"], {c.__name__: c for c in (Quote, Decimal, datetime, timezone)})
    schema = HandoffMQ(types=[Quote]).channel("c")._route.state
    assert schema.encode(state, 1000).data.hex() == vector["cbor"]
    assert schema.decode(bytes.fromhex(vector["cbor"]), 1) == state


@pytest.mark.parametrize(
    ("name", "cls"), [("envelope", Envelope), ("receipt", Receipt), ("refusal", Receipt)]
)
def test_messages_and_their_signatures(name, cls):
    vector, item = VECTORS[name], read(name, cls)
    fields = item._replace(signature=b"").to_map()
    assert json.loads(json.dumps(fields, default=lambda b: f"h'{b.hex()}'")) == vector["fields"]
    assert signed_bytes(cls.__name__.lower(), fields).hex() == vector["signed"]
    assert SIGNER.sign(item).signature.hex() == vector["signature"]
    assert wire.encode_message([cbor2.dumps(item.to_map())]).hex() == vector["message"]


def test_ids_digests_and_places():
    envelope, result = read("envelope", Envelope), bytes.fromhex(VECTORS["checkpoint"]["cbor"])
    assert HandoffMQ().channel(envelope.channel).handoff(envelope.key).id == envelope.id
    assert digest(envelope) == read("refusal", Receipt).answers
    place = Location.of("pricing", envelope.id, "sent", envelope.checkpoint.sha256)
    assert place.name == VECTORS["transit_name"]
    checkpoint = PayloadRef(hashlib.sha256(result).digest(), len(result), 1)
    signed = SIGNER.sign_ref(envelope.id, "result", checkpoint)
    assert signed.signature.hex() == VECTORS["checkpoint"]["signature"]


def test_a_later_releases_field_is_kept_and_signed():
    fields = read("envelope", Envelope).to_map() | {"priority": 3}
    assert Envelope.from_wire(fields).to_map() == fields
    assert SIGNER.sign(Envelope.from_wire(fields)).signature != fields["signature"]


def test_the_specification_names_every_field_and_form():
    named = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/formats.md").read_text()))
    assert {*Envelope._fields, *Receipt._fields, *BY_NAME} - {
        "unknown",
        "is_asked",
        "is_fenced",
        "key_id",
    } - named == set()
