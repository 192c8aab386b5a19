"""The same call has the same digest in every process, and another call has another."""

import functools
import io
import os
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from email.message import EmailMessage
from enum import Enum, Flag, StrEnum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import AsyncMock, MagicMock, Mock, create_autospec
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pydantic
import pytest
from handoff_mq.execution.walked import WalkedBlocks
from sqlalchemy import create_engine, orm

from handoff_mq.execution.fingerprint import Fingerprint, fingerprint
from handoff_mq.state.decoder import Decoder
from handoff_mq.state.encoder import Encoder
from handoff_mq.state.loaded import LoadedClasses


def of(fn: Any, *args: Any, **kwargs: Any) -> Fingerprint:
    return fingerprint(fn, args, kwargs, "salt", WalkedBlocks())


def refund(order, amount=None, *more, **options): ...


def charge(order, amount=None): ...


class Color(Enum):
    RED = 1
    BLUE = 2


class Size(StrEnum):
    A = "a"


class Access(Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Order:
    id: str
    items: list[str] = field(default_factory=list)
    seen: list[str] = field(default_factory=list, compare=False)
    _cache: Any = None

    def ship(self): ...


@dataclass(frozen=True, slots=True)
class Coin:
    cents: int


class Message(pydantic.BaseModel, extra="allow"):
    text: str
    _tokens: int = 0


class Payments:
    def __init__(self):
        self.paid = []

    def refund(self, order):
        self.paid.append(order)

    __call__ = refund


@dataclass
class Bank:
    name: str
    paid: list[str] = field(default_factory=list)
    calls: int = 0

    def refund(self, order):
        self.calls += 1
        self.paid.append(order)


class Account:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def charge(self, amount): ...


NOON = datetime(2030, 1, 1, 12)
VALUES = [
    *(0, 1, -1, 10**5000, 1.0, 0.5, float("nan"), True, False, 1j, "", "1", "a", "None", "\udc80"),
    *(b"a", b"b", [1], (1,), {1}, deque([1]), [[1], 2], [[1, 2]], ["a", "b"], ["ab"], ["a\0b"]),
    *(["b", "a"], {"a": 1}, {"a": 2}, {"b": 1}, {1: "a"}, {"a": {"b": 1}}, {"a": {}, "b": 1}),
    *({"x", "y", "z", 1}, {("x", 1): 1, frozenset("xyz"): 2}, range(3), range(4)),
    *(Color.RED, Color.BLUE, Size.A, Access.READ | Access.WRITE, Access(0), Point(1, 2), (1, 2)),
    *(Order("A"), Order("B"), Order("A", ["x"]), Coin(1), Coin(2)),
    *(Message(text="a"), Message(text="b"), Message(text="a", role="user")),
    *(UUID(int=1), UUID(int=2), Decimal("1.5"), Decimal("1.6"), Path("a"), Path("b")),
    *(NOON, NOON.replace(tzinfo=UTC), NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), NOON.time()),
    *(date(2030, 1, 1), timedelta(1), timedelta(2), pydantic.AnyUrl("https://a.invalid")),
    *(np.arange(6), np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3).T, np.float32(1)),
    *(np.zeros(5000), np.eye(1, 5000, 2500)[0], defaultdict(list, c=[1]), Counter("aab")),
]


def digests() -> list[str]:
    ids, client = frozenset("abcdef"), httpx.Client(transport=httpx.MockTransport(print))
    calls = [of(refund, value) for value in VALUES]
    calls += [of(refund, client, object(), threading.Lock(), Mock(), lambda: 1, iter([]))]
    calls += [of(lambda: refund(ids, client, "a" in {"a", "b", "c"})), of(Payments().refund, 1)]
    calls += [of(refund, {str(number) for number in range(70_000)}, set(map(str, range(70_000))))]
    return [call.digest.hex() for call in calls]


def test_a_fresh_process_gives_the_same_digests():
    code = "from tests.test_fingerprint import digests; print(*digests())"
    env, root = os.environ | {"PYTHONHASHSEED": "7"}, Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=root, text=True)
    assert output.split() == digests()


def test_different_data_gives_different_telling_digests():
    calls = [of(refund, value) for value in VALUES]
    assert len({call.digest for call in calls}) == len(VALUES)
    assert all(call.is_telling and len(call.digest) == 16 for call in calls)


def test_a_value_that_was_stored_digests_as_the_original():
    for value in VALUES:
        data = Encoder(LoadedClasses(), 1 << 20).encode(value)
        assert of(refund, Decoder(LoadedClasses()).decode(data)) == of(refund, value)


def test_the_function_the_salt_and_the_place_of_an_argument_count():
    calls = [of(refund, 1), of(charge, 1), fingerprint(refund, [1], {}, "pepper", WalkedBlocks())]
    calls += [of(refund, amount=1), of(refund, 1, 2), of(refund, 2, 1), of(refund, 1, 2, 3)]
    calls += [of(refund, 1, 2, 3, 4), of(refund, 1, 2, 4, 3), of(refund, 1, 2, note=3)]
    assert len({call.digest for call in calls}) == len(calls)


def test_the_spelling_of_a_call_does_not_count():
    @functools.wraps(refund)
    def logged(*args, **kwargs): ...

    assert {
        of(refund, amount=5, order="A"),
        of(functools.partial(refund, "A"), 5),
        of(functools.partial(refund, amount=4), "A", amount=5),
        of(logged, "A", amount=5),
    } == {of(refund, "A", 5)}
    assert of(Payments().refund, order="A") == of(Payments().refund, "A")
    assert of(refund, {"a": 1, "b": 2}) == of(refund, OrderedDict(b=2, a=1))
    assert of(refund, {1: 1, "b": 2}) == of(refund, {"b": 2, 1: 1})


def test_a_function_may_move_to_another_module():
    elsewhere = {"__name__": "elsewhere"}
    exec("\n\ndef charge(order, amount=None): return 1", elsewhere)
    assert of(elsewhere["charge"], "A") == of(charge, "A")


def test_functions_have_short_names():
    def nested(): ...

    named = [refund, Payments().refund, lambda: 1, nested, Payments(), Order, len, [].append]
    assert [of(fn).function for fn in named] == [
        *("refund", "Payments.refund", "<lambda>", "nested", "Payments", "Order", "len"),
        "list.append",
    ]


def test_private_and_uncompared_fields_do_not_count():
    used = Message(text="a")
    used._tokens = 9
    assert of(refund, used) == of(refund, Message(text="a"))
    assert of(refund, Order("A", seen=["x"], _cache={1: 2})) == of(refund, Order("A"))


def test_services_do_not_keep_a_call_from_being_telling():
    with httpx.Client(transport=httpx.MockTransport(print)) as client:
        for service in (client, orm.Session(), MagicMock(), AsyncMock()):
            assert of(refund, service, "order-1").is_telling
            assert not of(refund, service).is_telling
        assert of(client.post, "/refunds/1").is_telling
    assert of(refund).is_telling


@pytest.mark.parametrize(
    "thing",
    [EmailMessage(), Account(owner="ann"), object(), io.BytesIO(), iter([1]), KeyError("k")],
    ids=lambda thing: type(thing).__name__,
)
def test_an_object_that_may_be_the_subject_of_the_call_is_not_telling(thing):
    assert not of(charge, thing, 5).is_telling
    assert not of(charge, {"to": [thing]}, 5).is_telling
    assert not of(lambda: charge(thing, 5)).is_telling


def test_an_object_counts_by_its_id():
    assert of(charge, Account(id=1, seen=1)) == of(charge, Account(id=1, seen=2))
    assert of(charge, Account(id=1)) != of(charge, Account(id=2))
    assert of(Account(id="a").charge, 5) != of(Account(id="b").charge, 5)
    assert of(Order("A").ship) != of(Order("B").ship)
    assert of(charge, Account(id=1)).is_telling
    assert not of(Account(owner="ann").charge).is_telling


def test_a_row_is_not_loaded_for_its_fields():
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
        pass

    class Customer(Base):
        __tablename__ = "customers"
        number: orm.Mapped[int] = orm.mapped_column(primary_key=True, init=False)

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(row := Customer())
        session.commit()
        assert not of(charge, row, 5).is_telling and not session.in_transaction()
    engine.dispose()


def test_no_property_runs_and_no_iterator_is_consumed():
    touched = []

    class Proxy:
        id = __class__ = property(touched.append)

        def __getattr__(self, name):
            touched.append(name)

        def __call__(self): ...

    numbers = (number for number in range(3))
    of(refund, Proxy(), numbers)
    of(Proxy())
    of(lambda: next(numbers))
    assert (touched, list(numbers)) == ([], [0, 1, 2])


def logging_functions() -> dict[str, Any]:
    paid, counts, totals, stats, calls = [], Counter(), {"n": 0}, SimpleNamespace(n=0), 0

    bank, deps = Bank("b"), SimpleNamespace(bank=Bank("c"))

    def appends(order):
        paid.append(order)
        return len(paid), order in paid

    def counts_by_order(order):
        counts[order] += 1
        return counts[order]

    def counts_in_an_item(order):
        totals["n"] += 1
        return totals["n"]

    def counts_in_an_attribute(order):
        stats.n += 1

    def counts_in_a_variable(order):
        nonlocal calls
        calls += 1

    found = {name: fn for name, fn in locals().items() if callable(fn)}
    return found | {
        "calls another": lambda order: appends(order),
        "list.append": paid.append,
        "method": Payments().refund,
        "dataclass method": Bank("b").refund,
        "captured dataclass": lambda order: bank.refund(order),
        "dataclass in a dataclass": lambda order: deps.bank.refund(order),
        "callable": Payments(),
        "mock": Mock(),
        "autospec": create_autospec(charge),
    }


@pytest.mark.parametrize("name", logging_functions())
def test_a_function_that_logs_its_calls_stays_the_same_and_telling(name):
    fn = logging_functions()[name]
    before = of(fn, "A")
    fn("A")
    assert of(fn, "A") == before != of(fn, "B")
    assert before.is_telling


@pytest.mark.parametrize(
    "close_over",
    [
        lambda id: lambda: refund(id),
        lambda id: lambda order=id: refund(order),
        lambda id: lambda *, order=id: refund(order),
        lambda id: (lambda order: lambda: refund(order.id))(Order(id)),
        lambda id: (lambda order: lambda: refund(order))(Message(text=id)),
        lambda id: (lambda order: lambda: refund(order["id"]))({"id": id}),
        lambda id: (lambda order: lambda: refund(order.get("id")))({"id": id}),
        lambda id: (lambda call: lambda: refund(call["args"][0]))({"args": [id]}),
        lambda id: (lambda order: lambda: [refund(order["id"]) for _ in "x"])({"id": id}),
        lambda id: (lambda inner: lambda: inner())(lambda: refund(id)),
    ],
)
def test_a_lambda_counts_by_what_it_captured(close_over):
    assert of(close_over("A")) == of(close_over("A")) != of(close_over("B"))
    assert of(close_over("A")).is_telling


def test_a_lambda_counts_by_its_code_and_not_by_its_line():
    a, b = "A", "B"
    first = of(lambda: refund(a, amount=5))
    assert first == of(lambda: refund(a, amount=5))
    calls = [first, of(lambda: charge(a, amount=5)), of(lambda: refund(a, b))]
    calls += [of(lambda: refund("A", "B")), of(lambda: refund("B", "A"))]
    assert len({call.digest for call in calls}) == len(calls)


def test_a_function_with_no_arguments_may_keep_count_of_its_calls():
    log, calls, totals = [], 0, Counter()

    def counts():
        nonlocal calls
        calls += 1
        log.append(calls)

    def changes():
        totals["calls"] += 1

    for fn, is_telling in ((counts, True), (lambda: log.append(1), True), (changes, False)):
        before = of(fn)
        fn()
        assert of(fn) == before and before.is_telling == is_telling


def test_what_is_past_the_budget_is_not_telling_and_the_other_arguments_still_count():
    deep, shared = [], ["x"]
    for _ in range(5000):
        deep = [deep]
    for _ in range(80):
        shared = [shared, shared]
    cycle = []
    cycle.append(cycle)
    for huge in (deep, cycle, shared, ["x" * 9_000_000] * 9, np.broadcast_to(0, (10**6, 10**6))):
        assert not of(refund, huge, 5).is_telling
        assert of(refund, huge, 5) == of(refund, huge, 5) != of(refund, huge, 6)
        assert of(refund, 5, huge) != of(refund, 6, huge)


def test_a_long_history_counts_to_its_last_character():
    history = [{"role": "user", "content": "x" * 500} for _ in range(2000)]
    before = of(refund, history)
    history[1000]["content"] = "x" * 499 + "y"
    assert before.is_telling and of(refund, history) != before


def test_an_odd_argument_or_closure_does_not_make_it_raise():
    class Broken(list):
        def __iter__(self):
            raise RuntimeError

    def early():
        return later

    def recursive():
        return recursive()

    assert not any(call.is_telling for call in (of(refund, Broken(), 5), of(early), of(recursive)))
    later = 1


def history(last):
    turns = [{"role": "user", "content": f"turn {n}"} for n in range(20)]
    return [*turns, last, *turns]


def test_long_histories_that_differ_in_any_way_have_different_digests():
    endings = [
        *(None, 0, False, 0.0, 1, True, 1.0, 2**70, "1", "", "[", "{", "\ud800", "\ud801", b"["),
        *([], {}, (), [[]], [[], []], [[[]]], [1, 2], [2, 1], [[1], 2], [1, [2]], [[1, 2]]),
        *([[1], [2, 3]], [[1, 2], [3]], [[1], {"a": 2}], [[2], {"a": 1}], [{"a": 2}, [1]]),
        *({"a": 1}, {"b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, {1: 1}, {"1": 1}, Size.A, "a"),
    ]
    assert len({of(refund, history(last)).digest for last in endings}) == len(endings)


def test_a_long_history_is_the_same_call_in_any_order_of_its_keys():
    one = of(refund, history({"role": "tool", "content": [{"a": 1, "b": None}]}))
    assert one == of(refund, history({"content": [{"b": None, "a": 1}], "role": "tool"}))
    assert one.is_telling


def test_a_long_list_that_never_ends_is_left_out():
    cycle, doubling = history(None), history(None)
    cycle.append(cycle)
    for _ in range(60):
        doubling = [doubling] * 16
    for endless in (cycle, doubling, ["x" * 10**7] * 10**4, [{"x" * 10**7: 1}] * 10**4):
        assert not of(refund, endless).is_telling


def test_a_history_that_changes_in_place_is_not_taken_for_the_one_before():
    messages, blocks, seen = history({"n": 1}) * 5, WalkedBlocks(), []
    for value in (1, True, 1.0, [1], (1,), np.int64(0), np.float64(0), 1):
        messages[20]["n"] = value
        seen.append(fingerprint(refund, [messages], {}, "salt", blocks))
        assert seen[-1] == of(refund, messages)
    assert len(set(seen)) == 7


def test_a_long_history_is_the_same_call_in_any_kind_of_dict():
    assert of(refund, history({"a": 1})) == of(refund, history(OrderedDict(a=1)))
