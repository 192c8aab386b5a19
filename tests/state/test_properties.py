"""Seeded: exact or refused for generated states, and a typed error for damaged bytes."""

import hashlib
from collections import deque
from dataclasses import dataclass
from typing import Any

import cbor2
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from handoff_mq import SerializationError
from handoff_mq.payloads.fetching import Fetcher
from handoff_mq.payloads.rules.encryption import PLAIN
from handoff_mq.records.envelope import Envelope, PayloadRef
from handoff_mq.records.status import Refused
from handoff_mq.records.wire import decode_message
from handoff_mq.state.faults import Fault
from handoff_mq.state.forms import BY_NAME
from handoff_mq.state.outline import outline
from tests.state.codec import cross, encode, schema

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=list(HealthCheck),
)


@dataclass
class Holder:
    value: Any


class Model(BaseModel):
    value: Any = None


class Odd(int):
    pass


TYPES = [Holder, Model]
hashables = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.binary(),
    st.uuids(),
    st.dates(),
    st.timedeltas(),
    st.times(),
    st.datetimes(timezones=st.none() | st.timezones()),
    st.decimals(allow_nan=False),
    st.complex_numbers(),
)


def states(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner),
            st.lists(inner).map(tuple),
            st.lists(inner).map(deque),
            st.dictionaries(hashables, inner),
            st.dictionaries(st.text(), inner),
            st.sets(hashables),
            inner.map(Holder),
            inner.map(lambda value: Model(value=value)),
        ),
        max_leaves=12,
    )


def picture(value):
    """Types and values, by other means than the codec's own comparison."""
    if isinstance(value, Holder | Model):
        return type(value), picture(value.value)
    if isinstance(value, dict):
        return dict, [picture(item) for item in value.items()]
    if isinstance(value, set):
        return set, sorted(map(repr, value))
    if isinstance(value, list | tuple | deque):
        return type(value), [picture(item) for item in value]
    return type(value), repr(value)


@seeded
@given(states(hashables | st.just(Odd(1))))
def test_a_state_is_exact_or_refused(state):
    if "Odd" in str(picture(state)):
        with pytest.raises(SerializationError):
            encode(state, types=TYPES)
    else:
        assert picture(cross(state, types=TYPES)) == picture(state)


def is_read_or_refused(data):
    for read, error in (
        (lambda: schema(types=TYPES).decode(data, 1), Refused),
        (lambda: outline(data), Fault),
    ):
        try:
            read()
        except Exception as raised:
            if not isinstance(raised, error):
                raise
    envelopes, fault = decode_message(data, Envelope.from_wire)
    return bool(envelopes or fault)


@seeded
@given(states(hashables), st.integers(0, 10_000), st.integers(0, 3), st.binary(max_size=9))
def test_damaged_bytes_raise_only_our_errors(state, at, removed, inserted):
    data = encode(state, types=TYPES)
    at %= len(data)
    assert is_read_or_refused(data[:at] + inserted + data[at + removed :])


names = st.sampled_from([*BY_NAME, "object", "enum", "custom", "map", "set", "lazy", "str"])
arguments = st.recursive(
    st.one_of(
        st.none(),
        st.integers(),
        st.floats(),
        st.binary(),
        st.text(),
        st.sampled_from(["Holder", "Model", "<i8", "C"]),
    ),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["value", "x"]), inner)
    ),
    max_leaves=4,
)


@seeded
@given(names, st.lists(arguments, max_size=5))
def test_malformed_tagged_values_raise_only_our_errors(name, values):
    assert is_read_or_refused(cbor2.dumps(cbor2.CBORTag(27, [name, *values])))


def tagged(*content):
    return cbor2.dumps(cbor2.CBORTag(27, list(content)))


HOSTILE = {
    "a huge array": b"\x9b" + b"\x7f" * 8,
    "a huge string": b"\x5b\x00\x00\x00\xff" + b"\xff" * 4,
    "deep arrays": b"\x81" * 100_000 + b"\0",
    "fairly deep arrays": b"\x81" * 300 + b"\0",
    "deep tags": b"\xd8\x1b\x82\x65deque" * 150 + b"\x80",
    "a shared reference": b"\xd8\x1c\x81\xd8\x1d\x00",
    "a pattern": cbor2.dumps(cbor2.CBORTag(35, "(a+)+")),
    "a decimal fraction": cbor2.dumps(cbor2.CBORTag(4, [10**17, 1])),
    "an unknown tag": cbor2.dumps(cbor2.CBORTag(9999, 1)),
    "undefined": b"\x81\xf7",
    "a repeated key": b"\xa2\x61a\x01\x61a\x02",
    "trailing bytes": b"\x01\x02",
    "a huge bytearray": tagged("bytearray", 2**40),
    "a huge NumPy array": tagged("ndarray", b"", [2**40], "C", "<f8"),
    "NumPy objects": tagged("ndarray", bytes(8), [1], "C", "|O"),
    "a zone outside the database": tagged("zoneinfo", "../../x"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_bytes_are_undecodable(name):
    with pytest.raises(Refused, match="undecodable"):
        schema().decode(HOSTILE[name], 1)


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(("size", "chunks"), [(50 << 20, 1), (60_000, 15), (60_000, 1_000_000)])
async def test_compression_bombs_are_refused(declared, size, chunks):
    bomb = zstandard.ZstdCompressor(level=1, write_content_size=declared).compress(bytes(size))

    async def load(keys, _size):
        return [bomb if name.startswith("chunk") else bytes(16) * chunks for _, name in keys]

    with pytest.raises(Refused, match=r"impossible size|more than the state|too long"):
        ref = PayloadRef(hashlib.sha256().digest(), 40_000, 1)
        await Fetcher(load, PLAIN).fetch(("id", "sent"), ref)
