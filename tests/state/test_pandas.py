"""pandas values arrive exactly, or the refusal names the part and its advice works."""

import json
import sys
import threading
import tracemalloc
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace

import cbor2
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz

from handoff_mq import SchemaError, SerializationError, TooLarge
from handoff_mq.records.status import Reason, Refused
from handoff_mq.state.outline import outline
from tests.state.codec import cross, encode, schema
from tests.state.tables import PARIS, TABLES, assert_same, every_dtype, sales


@dataclass
class Report:
    rows: pd.DataFrame
    at: datetime | None = None


@dataclass
class Note:
    text: str


@pytest.mark.parametrize("name", TABLES)
def test_a_table_arrives_exactly_and_can_be_shown(name):
    sent = TABLES[name]()
    assert_same(cross(sent, type(sent)), sent)
    shown = json.dumps(outline(encode(sent)), allow_nan=False)
    assert '"dtype"' in shown and "$bytes" not in shown


@pytest.mark.parametrize(
    "sent",
    [
        pd.Timestamp("2024-01-01 00:00:00.000000001"),
        pd.Timestamp("3000-01-01").as_unit("s"),
        pd.Timestamp("2024-10-27 01:30:00.000000007", tz="UTC").tz_convert(PARIS),
        pd.Timestamp("2024-10-27 00:30", tz="UTC").tz_convert(PARIS),
        pd.Timestamp("2024-01-01", tz="America/New_York"),
        pd.Timestamp("2024-01-01", tz=tz.gettz("Asia/Tokyo")),
        pd.Timestamp("2024-01-01 10:00+05:30"),
        pd.Timestamp(datetime(2024, 1, 1, fold=1)),
        pd.Timedelta(-1, "ns"),
        pd.Timedelta(days=3).as_unit("s"),
        pd.Period("2024-03", "M"),
        pd.Period("2024-03-04", "2W-TUE"),
        pd.Period("2024", "Y-JUN"),
        pd.Interval(0, 1.5, "both"),
        pd.NaT,
        pd.NA,
    ],
    ids=repr,
)
def test_a_scalar_arrives_exactly(sent):
    got = cross(sent)
    assert type(got) is type(sent) and repr(got) == repr(sent)
    assert got is sent or got == sent
    for part in ("unit", "fold", "tzinfo", "freq"):
        assert getattr(got, part, None) == getattr(sent, part, None) or got is pd.NaT
    assert list(outline(encode(sent)).values()) == [str(sent)]


def test_a_frame_that_arrived_can_be_changed():
    frame, series = cross([every_dtype(), sales()["sum"]])
    for at in range(frame.shape[1]):
        frame.iloc[[0], at] = frame.iloc[[2], at]
    series.iloc[0] = 9
    assert frame["int8"].tolist() == [3, -2, 3] and series[0] == 9


def test_cells_hold_the_applications_classes_and_arrays():
    frame = pd.DataFrame({"note": [Note("a"), Note("b")], "vector": [np.ones(2), np.zeros(2)]})
    got = cross(frame, types=[Note])
    assert got["note"].tolist() == [Note("a"), Note("b")] and got["vector"][0].tolist() == [1, 1]


def test_annotations_are_checked():
    assert_same(cross(Report(sales(), pd.Timestamp("2024-01-01")), Report).rows, sales())
    with pytest.raises(SchemaError, match="expected DataFrame, found Series"):
        encode(Report(sales()["sum"]), Report)


def test_equal_frames_have_the_same_bytes_however_they_were_made():
    def frame(hidden):
        made = pd.DataFrame({"n": pd.array([1, hidden, 3], "Int64"), "s": ["a", "b", str(hidden)]})
        made.loc[1, "n"] = None
        return made.iloc[:2]

    pieces = pd.concat([frame(7).iloc[:1], frame(8).iloc[1:]])
    assert encode(frame(111)) == encode(frame(222)) == encode(pieces)
    assert b"111" not in encode(frame(111)) and pa.__version__.encode() not in encode(pieces)


def test_a_huge_frame_is_too_large_before_it_is_copied():
    numbers = pd.DataFrame(np.zeros((1_000_000, 2)))
    texts = pd.Series(["x" * 1_000_000] * 20, dtype="string[python]")
    encode(sales())
    for huge in (numbers, texts, pd.DataFrame(index=pd.Index(numbers[0]))):
        tracemalloc.start()
        try:
            with pytest.raises(TooLarge):
                schema().encode({"rows": huge}, 1_000_000)
            assert tracemalloc.get_traced_memory()[1] < 1_000_000
        finally:
            tracemalloc.stop()


def test_a_migration_leaves_the_classes_in_cells_as_they_were():
    newer = schema(types=[Note], version=2)
    newer.migrations[1] = lambda old: old
    frame = sales().assign(note=[Note("a"), None, None])
    sent = [frame, SimpleNamespace(note=Note("b")), ValueError(Note("c"))]
    got, namespace, error = newer.decode(encode(sent, types=[Note]), 1)
    assert_same(got, frame)
    assert (namespace.note, error.args) == (Note("b"), (Note("c"),))


def with_attribute():
    frame = sales()
    frame.source = "crm"
    return frame


def without_freq(frame):
    frame.index.freq = None
    return frame


def as_objects(frame):
    return frame.astype(object)


def indexed(freq):
    return sales().set_index(pd.date_range("2024-01-01", periods=3, freq=freq))


TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2)))


@pytest.mark.parametrize(
    ("make", "message", "follow"),
    [
        (
            lambda: sales().assign(few=pd.arrays.SparseArray([0, 0, 1])),
            r"state\['few'\]: .*Sparse.*astype\(object\)",
            as_objects,
        ),
        (
            lambda: sales().assign(id=pd.arrays.ArrowExtensionArray(TENSORS)),
            r"state\['id'\]: .*astype\(object\)",
            as_objects,
        ),
        (
            lambda: pd.DataFrame({("a", 1): pd.array(["\udc80"], "string[python]")}),
            r"state\['0: a, 1'\]: .*astype\(object\)",
            as_objects,
        ),
        (
            lambda: sales().assign(guard=[1, threading.Lock(), 3]),
            r"state\['guard'\]\[1\]: .*live object",
            lambda frame: frame.drop(columns="guard"),
        ),
        (
            lambda: indexed(pd.offsets.CustomBusinessDay(holidays=["2030-01-01"])),
            r"state\['index'\]: .*freq to None",
            without_freq,
        ),
        (lambda: indexed(pd.DateOffset(months=1)), "freq to None", without_freq),
        (with_attribute, r"state\.source: .*attrs", pd.DataFrame.copy),
    ],
)
def test_a_refusal_names_the_part_and_its_advice_works(make, message, follow):
    with pytest.raises(SerializationError, match=message):
        encode(make())
    assert_same(cross(follow(make())), follow(make()))


@pytest.mark.parametrize("missing", ["pyarrow", "pandas"])
def test_a_missing_library_names_the_extra(monkeypatch, missing):
    frame = sales()
    data = encode(frame)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SerializationError, match=r"handoff-mq\[pandas\]"):
        encode(frame)
    with pytest.raises(Refused, match=r"handoff-mq\[pandas\]") as refused:
        schema().decode(data, 1)
    assert refused.value.reason is Reason.SCHEMA_MISMATCH
    assert list(outline(data)["$pandas.frame"][0]) == ["shop", "year", "sum"]


def test_a_registered_encoder_is_still_used():
    pair = (lambda moment: moment.isoformat(), pd.Timestamp)
    data = encode(pd.Timestamp("2024-01-01"), customs={pd.Timestamp: pair})
    assert outline(data) == {"$custom": ["Timestamp", "2024-01-01T00:00:00"]}


def stream_of(column):
    sink, batch = pa.BufferOutputStream(), pa.record_batch([column], names=["0"])
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "stream", [b"", b"junk", stream_of(TENSORS), stream_of(pa.array([1, 2, 3]))[:-30]], ids=len
)
def test_a_stream_that_no_sender_writes_is_undecodable(stream):
    described = {"values": cbor2.CBORTag(27, ["tuple", "arrow"])}
    data = cbor2.dumps(cbor2.CBORTag(27, ["pandas.index", described, stream, {"name": None}]))
    with pytest.raises(Refused) as refused:
        schema().decode(data, 1)
    assert refused.value.reason is Reason.UNDECODABLE


def test_an_outline_shows_columns_with_their_values():
    assert outline(encode(sales()[["year"]])) == {
        "$pandas.frame": {
            "index": {"name": None, "dtype": "int64", "values": "range(0, 3)"},
            "columns": [{"name": "year", "dtype": "int64", "values": [1, 1, 2]}],
            "attrs": {},
        }
    }
