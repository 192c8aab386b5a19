"""Exact, or a loud refusal at the sender."""

import enum
import functools
import math
import os
import socket
import sqlite3
import subprocess
import sys
import threading
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from zoneinfo import ZoneInfo

import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel, SecretStr

from handoff_mq import Lazy, SchemaError, SerializationError, TooLarge
from tests.state.codec import cross, encode, schema

T = TypeVar("T")


class Color(enum.StrEnum):
    RED = "red"


class Shape(enum.Enum):
    LINE = (1, 2)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: float = 0.0


Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str


VALUES = [
    *(None, True, 0, -(2**200), 2**64, -0.0, math.nan, math.inf, 1.0, 1 + 2j),
    *("", "nul\0", "\ud800 lone", {"\udfff": 1}, b"\0\xff", bytearray(b"x"), range(1, 9, 2)),
    *((), (1, [2, (3,)]), {1, "a", (2, 3)}, frozenset({Frozen("a")}), {math.nan}, deque([1], 5)),
    *({"z": 1, "a": 2}, {1: "a", (2, 3): "b", None: "c", 1.5: "d"}, {True: 1}, {Frozen("k"): 1}),
    *(OrderedDict(b=1, a=2), Counter("abb"), defaultdict(list, a=[1])),
    *(Color.RED, Shape.LINE, Access.READ | Access.WRITE, Access(0), Point(1), Pair(1, (2,))),
    *(Decimal("1.10"), Decimal("-0"), Decimal("NaN"), Decimal("-Infinity"), uuid.UUID(int=7)),
    *(Path("a/b"), PureWindowsPath("C:/x"), date(1, 1, 1), timedelta(-1, 2, 3), timedelta.max),
    *(time(1, 2, 3, 4), time(1, tzinfo=UTC), datetime(2026, 1, 2, 3, 4, 5, 6), datetime.max),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    datetime(2026, 1, 1, tzinfo=timezone(timedelta(hours=5, minutes=30), "IST")),
    pydantic.TypeAdapter(datetime).validate_python("2026-01-01T00:00:00+02:00"),
    pydantic.HttpUrl("https://example.com/a?b=c"),
    *(np.float32(1.5), np.int64(3), np.bool_(True), np.str_("x"), np.zeros((0, 3)), np.array(5)),
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.arange(10.0)[::3],
    np.array([(1, "a")], dtype=[("n", "i4"), ("s", "U3")]),
    np.array(["2026-01-01"], dtype="datetime64[D]"),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_values_keep_their_type_and_content(value):
    [back] = cross([value], types=[Color, Shape, Access, Point, Pair, Frozen])
    assert type(back) is type(value)
    assert back == value if type(value) is set and len(value) > 1 else repr(back) == repr(value)


class Message(BaseModel):
    text: str


class ToolCall(Message):
    tool: str
    arguments: dict[str, Any]


class Agent(BaseModel):
    model_config = ConfigDict(extra="allow")
    messages: list[Message] = []
    row: int = Field(0, alias="rowNumber")
    cents: int = 0
    hidden: str = Field("default", exclude=True)
    run: uuid.UUID = Field(default_factory=uuid.uuid4)
    _cursor: int = PrivateAttr(0)

    @pydantic.field_validator("cents")
    @classmethod
    def _from_dollars(cls, dollars):
        return dollars * 100

    @functools.cached_property
    def summary(self):
        return object()


def test_a_model_arrives_with_its_own_state_and_no_validator_rerun():
    call = ToolCall(text="", tool="search", arguments={"range": (1, 2)})
    agent = Agent(messages=[call], rowNumber=32000, cents=5, hidden="kept", extra=Color.RED)
    agent._cursor = 9
    assert agent.summary
    back = cross(agent, Agent, types=[Color])
    assert back.messages == [call] and type(back.messages[0]) is ToolCall
    assert (back.row, back.cents, back.hidden, back.run, back._cursor) == (
        32000,
        500,
        "kept",
        agent.run,
        9,
    )
    assert back.model_extra["extra"] is Color.RED
    assert back.model_fields_set == agent.model_fields_set and "run" not in back.model_fields_set


class Box(BaseModel, Generic[T]):
    item: T


class Plainly(BaseModel):
    model_config = ConfigDict(use_enum_values=True, frozen=True)
    color: Color
    when: pydantic.AwareDatetime
    name: str = None


@pydantic.dataclasses.dataclass
class Validated:
    count: int = Field(ge=0)


@dataclass
class Derived(Generic[T]):
    base: int
    later: int = field(init=False, repr=False)
    children: list["Derived"] = field(default_factory=list)

    def __post_init__(self):
        self.base *= 2
        self.note = "undeclared"


@pytest.mark.parametrize(
    "value",
    [
        Box[Message](item=ToolCall(text="", tool="t", arguments={})),
        RootModel[list[int]]([1, 2]),
        Plainly(color=Color.RED, when=datetime(2026, 1, 1, tzinfo=UTC)),
        Validated(3),
        Derived[int](1, [Derived(2)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_instances_of_every_kind(value):
    back = cross(value, type(value))
    assert type(back) is type(value)
    assert repr({k: v for k, v in vars(value).items() if k != "__orig_class__"}) == repr(vars(back))


class Turn(TypedDict):
    role: Literal["user", "tool"]
    score: NotRequired[Annotated[float, Field(le=1)]]
    replies: NotRequired[list["Turn"]]


class Limited(BaseModel):
    count: int = Field(0, ge=0)
    code: Annotated[str, pydantic.StringConstraints(pattern="^[a-z]*$", max_length=3)] = ""
    optional: int | None = Field(None, gt=0)
    pair: tuple[int, str] = (0, "")


@pytest.mark.parametrize(
    ("state", "hint", "path"),
    [
        (Limited.model_construct(count=-1), Limited, "state.count"),
        (Limited.model_construct(count="1"), Limited, "state.count"),
        (Limited.model_construct(code="A"), Limited, "state.code"),
        (Limited.model_construct(code="abcd"), Limited, "state.code"),
        (Limited.model_construct(optional=0), Limited, "state.optional"),
        ([Limited.model_construct(pair=(1, 2))], list[Limited], "state[0].pair[1]"),
        (Message.model_construct(), Message, "state.text"),
        (Frozen(5), Frozen, "state.name"),
        (Point("1"), Point, "state.x"),
        ({"role": "robot"}, Turn, "state['role']"),
        ({}, Turn, "state['role']"),
        ({"role": "user", "typo": 1}, Turn, "state['typo']"),
        (
            {"role": "user", "replies": [{"role": "tool", "score": 2}]},
            Turn,
            "state['replies'][0]['score']",
        ),
        ({"a": [1, None]}, dict[str, list[int | str]], "state['a'][1]"),
        ({"text": "a dict is not a model"}, Message, "state"),
        ((1,), list[int], "state"),
        (Lazy([1]), Lazy[list[str]], "state[0]"),
    ],
)
def test_types_and_constraints_are_checked_with_a_path(state, hint, path):
    with pytest.raises(SchemaError) as raised:
        encode(state, hint)
    assert raised.value.path == path


class Text(str):
    pass


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: SecretStr("hunter2"), "secret's name"),
        (threading.Lock, "mq.resource"),
        (socket.socket, "mq.resource"),
        (lambda: sqlite3.connect(":memory:"), "mq.resource"),
        (lambda: (n for n in ()), "mq.resource"),
        (lambda: print, "mq.resource"),
        (lambda: Text("hunter2"), "register_type"),
        (object, "register_type"),
        (lambda: Frozen("hunter2"), "types="),
        (lambda: defaultdict(lambda: 1), "built-in factory"),
        (lambda: np.array([object()]), "tolist"),
    ],
)
def test_what_cannot_be_exact_is_refused_with_advice(make, advice):
    value = make()
    with pytest.raises(SerializationError, match=advice) as raised:
        encode({"a": [(0, value)]})
    assert raised.value.path == "state['a'][0][1]" and "hunter2" not in str(raised.value)
    getattr(value, "close", int)()


def nested(depth, wrap):
    state = 0
    for _ in range(depth):
        state = wrap(state)
    return state


@pytest.mark.parametrize(
    "wrap", [lambda s: [s], lambda s: (s,), lambda s: {1: s}, lambda s: Box(item=s), Lazy]
)
def test_depth_is_limited_to_a_hundred(wrap):
    deepest = nested(100, wrap)
    assert encode(cross(deepest, types=[Box]), types=[Box]) == encode(deepest, types=[Box])
    with pytest.raises(SerializationError, match="100 levels"):
        encode(nested(101, wrap), types=[Box])


def test_a_cycle_is_refused_where_it_closes():
    plan = Derived(1, [Derived(2)])
    plan.children[0].children.append(plan)
    with pytest.raises(SerializationError, match="contains itself") as raised:
        encode({"plan": plan}, dict[str, Derived])
    assert raised.value.path == "state['plan'].children[0].children[0]"


def test_sharing_cannot_multiply_a_state_without_limit():
    with pytest.raises(TooLarge):
        schema().encode(nested(60, lambda state: [state, state]), 100_000)


class Money:
    def __init__(self, cents, currency):
        self.cents, self.currency = cents, currency

    def __eq__(self, other):
        return vars(self) == vars(other)


def test_a_registered_pair_is_used_and_held_to_the_read_back():
    whole = {Money: (lambda m: (m.cents, m.currency), lambda pair: Money(*pair))}
    assert cross([Money(1, "EUR")], customs=whole) == [Money(1, "EUR")]
    lossy = {Money: (lambda m: m.cents, lambda cents: Money(cents, "USD"))}
    retyping = {Money: (lambda m: m.cents, lambda cents: Money(float(cents), "EUR"))}
    for customs in (lossy, retyping):
        with pytest.raises(SerializationError, match=r"state\[0\]: .*reads? back"):
            encode([Money(1, "EUR")], customs=customs)


def test_the_same_state_gives_the_same_bytes_in_every_process():
    program = (
        "from tests.state.codec import *; print(encode({*'abcdef', frozenset('xyz'), (1, 'a')}))"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(outputs) == 1


def test_a_lazy_part_is_decoded_once_on_first_use():
    decoded = []
    customs = {Money: (lambda m: m.cents, lambda cents: decoded.append(cents) or Money(cents, ""))}
    state = Box[Lazy[Any]](item=[Money(1, "")])
    back = cross(state, type(state), customs=customs)
    decoded.clear()
    assert encode(back, type(state), customs=customs) == encode(back, type(state), customs=customs)
    assert decoded == []
    assert back.item.get() is back.item.get() and decoded == [1]
    back.item.get().append("changed")
    assert cross(back, type(state), customs=customs).item.get() == [Money(1, ""), "changed"]
