"""The receiver's classes are not the sender's."""

import enum
import sys
import uuid
from dataclasses import field, make_dataclass

import cbor2
import pytest
from pydantic import BaseModel, Field, create_model

from handoff_mq import Lazy, SchemaError
from handoff_mq.records.status import Refused
from tests.state.codec import encode, schema


def model(**fields):
    return create_model(
        "State", **{n: f if isinstance(f, tuple) else (f, ...) for n, f in fields.items()}
    )


def dataclass(**fields):
    return make_dataclass(
        "State", [(n, *f) if isinstance(f, tuple) else (n, f) for n, f in fields.items()]
    )


def receive(state, hint):
    return schema(hint).decode(encode(state, type(state)), 1)


def mismatch(state, hint):
    with pytest.raises(Refused) as raised:
        receive(state, hint)
    assert raised.value.reason == "schema_mismatch"
    return raised.value.detail


@pytest.mark.parametrize(("make", "factory"), [(model, Field), (dataclass, field)])
def test_fields_are_filled_and_dropped_only_where_that_changes_nothing(make, factory):
    old = make(a=int)(a=1)
    assert vars(receive(old, make(a=int, b=(int, 7), c=(list, factory(default_factory=list))))) == {
        "a": 1,
        "b": 7,
        "c": [],
    }
    assert mismatch(old, make(a=int, b=int)).startswith("state.b")
    assert mismatch(
        old, make(a=int, b=(uuid.UUID, factory(default_factory=uuid.uuid4)))
    ).startswith("state.b")
    assert mismatch(old, make(a=str)).startswith("state.a")

    wider = make(a=int, b=(int, 0))
    assert vars(receive(wider(a=1), make(a=int))) == {"a": 1}
    assert mismatch(wider(a=1, b=32000), make(a=int)).startswith("state.b")


def test_the_receiver_checks_its_own_constraints():
    assert "state.a" in mismatch(model(a=int)(a=-1), model(a=(int, Field(ge=0))))


def test_an_enum_member_must_mean_the_same():
    sent = enum.Enum("Level", {"LOW": 1, "HIGH": 2}).HIGH
    assert receive(sent, enum.Enum("Level", {"HIGH": 2})).name == "HIGH"
    assert "HIGH" in mismatch(sent, enum.Enum("Level", {"LOW": 1, "MID": 2, "HIGH": 3}))


def test_two_classes_of_one_name_are_kept_apart():
    first, second = model(a=int), model(a=int)
    second.__module__ = "elsewhere"
    hint = list[first | second]
    assert list(map(type, schema(hint).decode(encode([first(a=1), second(a=1)], hint), 1))) == [
        first,
        second,
    ]


def test_a_subclass_that_is_loaded_later_is_allowed():
    base = model(a=int)
    known = schema(base)
    known.encode(base(a=1), 1000)
    child = create_model("Child", __base__=base)
    assert type(known.decode(encode(child(a=1), child), 1)) is child


@pytest.mark.parametrize("name", ["Popen", "subprocess::Popen", "wave::Wave_read", "Message"])
def test_nothing_that_a_payload_names_is_imported_or_built(name, monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)  # An agent framework imports it.
    for form in (["object", name, {}, 0, 0], ["enum", name, "A", 1], ["custom", name, 1]):
        with pytest.raises(Refused, match="schema_mismatch"):
            schema(object).decode(cbor2.dumps(cbor2.CBORTag(27, form)), 1)
    assert "wave" not in sys.modules


@pytest.mark.parametrize(
    ("form", "lacking"),
    [
        (["windowspath", "C:/x"], "WindowsPath"),
        (["ndarray", b"\0", [1], "C", "|u1"], "numpy"),
        (["zoneinfo", "Mars/Olympus_Mons"], "Mars/Olympus_Mons"),
    ],
)
def test_what_only_this_machine_cannot_build_is_a_mismatch(form, lacking, monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    with pytest.raises(Refused) as raised:
        schema(object).decode(cbor2.dumps(cbor2.CBORTag(27, form)), 1)
    assert raised.value.reason == "schema_mismatch" and lacking in raised.value.detail


def test_a_lazy_part_is_checked_when_it_is_opened():
    back = schema(Lazy[str]).decode(encode(Lazy(5)), 1)
    with pytest.raises(SchemaError, match="expected str"):
        back.get()


class Message(BaseModel):
    text: str


class Call(Message):
    tool: str


class Mood(enum.Enum):
    CALM = "calm"


class Chat(BaseModel):
    history: list[Message]
    mood: Mood
    pinned: Message | None = None
    notes: Lazy[list[Message]]


def test_a_migration_sees_plain_data_and_keeps_subclasses():
    gone = create_model("Note", text=(str, ...))
    old = create_model("OldChat", messages=(list[Message], ...), notes=(Lazy[list[gone]], ...))
    data = encode(
        old(messages=[Message(text="a"), Call(text="b", tool="t")], notes=[gone(text="n")]), old
    )
    current = schema(Chat, version=2)

    def migrate(chat):
        assert chat["messages"] == [{"text": "a"}, {"text": "b", "tool": "t"}]
        return {
            "history": chat["messages"],
            "mood": "calm",
            "pinned": {"text": "p"},
            "notes": chat["notes"],
        }

    current.migrations[1] = migrate
    history = [Message(text="a"), Call(text="b", tool="t")]
    assert current.decode(data, 1) == Chat(
        history=history, mood=Mood.CALM, pinned=Message(text="p"), notes=[Message(text="n")]
    )


@pytest.mark.parametrize(
    ("migration", "detail"),
    [
        (lambda old: old["missing"], "KeyError"),
        (lambda old: None, "returned nothing"),
        (lambda old: old | {"stray": 1}, "state.stray"),
        (lambda old: Message.model_construct(text=1), "state.text"),
    ],
)
def test_a_faulty_migration_is_a_mismatch(migration, detail):
    current = schema(Message, version=2)
    current.migrations[1] = migration
    with pytest.raises(Refused, match=f"schema_mismatch.*{detail}"):
        current.decode(encode(Message(text="a"), Message), 1)
