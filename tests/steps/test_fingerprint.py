"""The same call has the same digest in every process, and another call has another."""

import functools
import io
import os
import subprocess
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, Flag, StrEnum
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import AsyncMock, MagicMock, Mock, create_autospec
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import numpy as np
import pydantic
import pytest
from sqlalchemy import create_engine, orm

from handoff_mq.state.allowlist import LoadedClasses
from handoff_mq.state.decoder import Decoder
from handoff_mq.state.encoder import Encoder
from handoff_mq.steps.digests import DIGEST_BYTES, Digester, _Walk
from handoff_mq.steps.fingerprint import Call, Fingerprint


def call(fn: Any, *args: Any, **kwargs: Any) -> Call:
    """As an attempt of its own would see it."""
    return Call.of(Digester("salt", "tests", {}), fn, args, kwargs)


def of(fn: Any, *args: Any, **kwargs: Any) -> Fingerprint:
    return call(fn, *args, **kwargs).fingerprint()


def digest(value: Any) -> bytes:
    return Digester("salt", "tests", {}).digest(value)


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
    def __init__(self, owner):
        self.owner, self.lookups = owner, 0

    def charge(self, amount): ...


NOON = datetime(2030, 1, 1, 12)
VALUES = [
    *(0, 1, -1, 10**5000, 1.0, 0.5, float("nan"), True, False, 1j, "", "1", "a", "None", "\udc80"),
    *(b"a", b"b", [1], deque([1]), [[1], 2], [[1, 2]], ["a", "b"], ["ab"], ["a\0b"]),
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
    return [digest(tuple(one)).hex() for one in calls]


def test_a_fresh_process_gives_the_same_digests():
    code = "from tests.steps.test_fingerprint import digests; print(*digests())"
    env, root = os.environ | {"PYTHONHASHSEED": "7"}, Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=root, text=True)
    assert output.split() == digests()


PINNED = [
    (None, "26b72e7a8bf3155e0ae8d504"),
    ("é\udc80", "edaf900e5b154a3880b7c3f7"),
    (10**30, "bdfe9c433b764f782cbc75a5"),
    ({"b": [1, 2.5, True], "a": {"x", "y"}, "c": b"z"}, "21ce94a9143ac738f5d62978"),
    ({1: "a", "b": frozenset([1, "x"])}, "7ebe9da2fbf6a3d04d1a2664"),
    (Order("A", ["x"]), "9ce12d612bcfe5bd55b70ffd"),
    (Message(text="a"), "c745bc29b5f6f16557f84ff4"),
    (Account("ann"), "bf03e094abb8237458ce5e7f"),
    (
        [Color.RED, Size.A, Access.READ | Access.WRITE, Access(0), Point(1, 2)],
        "f07607bac74b389e7fa6357a",
    ),
    (
        [UUID(int=1), Decimal("1.5"), PurePosixPath("a/b"), range(3), deque([1]), 1j],
        "1d4ab0a3f762ff4afdc7d0ab",
    ),
    (
        [NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), NOON.date(), timedelta(1)],
        "b82555f9e3f6b19f2b866fd7",
    ),
    (list(range(20)), "32426fa7ea9a02797ad2b61e"),
    (
        [KeyError("k"), refund, Payments.refund, len, threading.Lock(), io.BytesIO()],
        "bfd00bcd823557219e5e0a2c",
    ),
]


def test_every_python_gives_the_digests_that_are_already_stored():
    assert [digest(value).hex() for value, _ in PINNED] == [pinned for _, pinned in PINNED]
    order, items = "A", ["x"]
    calls = [of(refund, Order("A"), 5), of(Account("ann").charge, 5)]
    calls += [of(lambda: refund(order, items)), of(lambda: [refund(order) for _ in items])]
    assert [one.whole.hex() for one in calls] == [
        "9b7f77df85d5e3487367a135",
        "15918ccecbf1cd1feb2215fd",
        "0d8302259c2e200b0f80daa2",
        "0d8302259c2e200b0f80daa2",
    ]


def test_different_data_gives_different_digests():
    calls = [of(refund, value) for value in VALUES]
    assert len({one.whole for one in calls}) == len(VALUES)
    assert {len(one.whole) for one in calls} == {DIGEST_BYTES}
    for number, value in enumerate(VALUES):
        again = call(refund, value)
        assert [at for at, one in enumerate(calls) if not again.differences(one)] == [number]


def test_a_value_that_was_stored_digests_as_the_original():
    for value in VALUES:
        data = Encoder(LoadedClasses(), 1 << 20).encode(value)
        assert of(refund, Decoder(LoadedClasses()).decode(data)) == of(refund, value)


def test_the_function_the_salt_and_the_place_of_an_argument_count():
    peppered = Call.of(Digester("pepper", "tests", {}), refund, [1], {})
    calls = [of(refund, 1), of(charge, 1), peppered.fingerprint()]
    calls += [of(refund, amount=1), of(refund, 1, 2), of(refund, 2, 1), of(refund, 1, 2, 3)]
    calls += [of(refund, 1, 2, 3, 4), of(refund, 1, 2, 4, 3), of(refund, 1, 2, note=3)]
    assert len({one.whole for one in calls}) == len(calls)


def test_the_spelling_of_a_call_does_not_count():
    @functools.wraps(refund)
    def logged(*args, **kwargs): ...

    assert [
        of(refund, amount=5, order="A"),
        of(functools.partial(refund, "A"), 5),
        of(functools.partial(refund, amount=4), "A", amount=5),
        of(logged, "A", amount=5),
    ] == [of(refund, "A", 5)] * 4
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


def test_a_default_counts_as_if_it_were_given_and_a_new_one_is_harmless():
    def release(parameters):
        exec(f"def pay({parameters}): ...", found := {"__name__": __name__})
        return found["pay"]

    pay = release("order, currency='EUR'")
    recorded = of(pay, "A")
    assert of(pay, "A", "EUR") == recorded
    assert call(release("order, currency='USD'"), "A").differences(recorded) == ["currency"]
    assert not call(release("order, currency='EUR', note='', tip=None"), "A").differences(recorded)


def test_a_field_counts_unless_it_is_at_its_default():
    old = make_dataclass("Case", ["id"], namespace={"__module__": __name__})
    new = make_dataclass("Case", ["id", ("note", str, "")], namespace={"__module__": __name__})
    old.__module__ = new.__module__ = __name__
    assert of(refund, new(7)) == of(refund, old(7)) and digest([new(7)]) == digest([old(7)])
    assert call(refund, new(7, "urgent")).differences(of(refund, old(7))) == ["order.note"]


def test_a_call_about_services_alone_is_not_taken_for_a_renamed_one():
    with httpx.Client(transport=httpx.MockTransport(print)) as client:
        for service in (client, orm.Session(), MagicMock(), AsyncMock()):
            assert of(refund, service, "order-1").whole
            assert not of(refund, service).whole
        assert of(client.post, "/refunds/1").whole
    assert of(refund).whole


def test_a_live_object_counts_by_its_class():
    class Connection:
        def __init__(self, socket):
            self.socket = socket

        def close(self): ...

    pairs = [(Connection(1), Connection(2)), (io.BytesIO(b"a"), io.BytesIO(b"b"))]
    pairs += [(object(), object()), (iter([1]), iter([2])), (orm.Session(), orm.Session())]
    assert all(digest({"to": [one]}) == digest({"to": [other]}) for one, other in pairs)
    assert len({digest(one) for one, _ in pairs}) == len(pairs)


@pytest.mark.parametrize(
    "make",
    [Account, KeyError, lambda who: SimpleNamespace(owner=who)],
    ids=["a plain object", "an error", "a namespace"],
)
def test_an_object_counts_by_its_attributes_wherever_it_is(make):
    for wrap in (lambda thing: thing, lambda thing: {"to": [thing]}):
        recorded = of(charge, wrap(make("ann")), 5)
        assert not call(charge, wrap(make("ann")), 5).differences(recorded)
        assert call(charge, wrap(make("bob")), 5).differences(recorded)


def test_a_methods_object_counts_by_what_it_was_made_from():
    used = Account("ann")
    used.lookups = 9
    assert of(used.charge, 5) == of(Account("ann").charge, 5)
    assert call(Account("bob").charge, 5).differences(of(used.charge, 5)) == ["self.owner"]
    assert call(Order("B").ship).differences(of(Order("A").ship)) == ["self.id"]


def test_a_row_counts_by_its_key_and_is_not_loaded():
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase):
        pass

    class Customer(Base):
        __tablename__ = "customers"
        number: orm.Mapped[int] = orm.mapped_column(primary_key=True, init=False)

    engine = create_engine("sqlite://")
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add_all(rows := [Customer(), Customer()])
        session.commit()
        assert of(charge, rows[0], 5) != of(charge, rows[1], 5) and not session.in_transaction()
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
def test_a_function_that_logs_its_calls_stays_the_same(name):
    fn = logging_functions()[name]
    made = call(fn, "A")
    fn("A")
    before = made.fingerprint()
    assert not call(fn, "A").differences(before) and call(fn, "B").differences(before)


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
    ],
)
def test_what_a_lambda_has_captured_tells_another_call_from_a_renamed_one(close_over):
    assert of(close_over("A")) == of(close_over("A"))
    assert of(close_over("A")).whole != of(close_over("B")).whole


def test_of_a_lambdas_captured_variables_only_the_immutable_ones_must_stay_the_same():
    def close_over(order, log):
        return lambda: log.append(order)

    recorded = of(close_over("A", []))
    assert call(close_over("B", [])).differences(recorded) == ["order"]
    assert not call(close_over("A", ["earlier"])).differences(recorded)
    assert call(lambda order="B": refund(order)).differences(of(lambda order="A": refund(order)))


def test_a_lambda_is_told_from_others_by_what_it_calls_and_not_by_its_line():
    a, b = "A", "B"
    first = of(lambda: refund(a, amount=5))
    assert first == of(lambda: refund(a, amount=5))
    calls = [first, of(lambda: charge(a, amount=5)), of(lambda: refund(a, b))]
    assert len({one.whole for one in calls}) == len(calls)


def test_a_function_with_no_arguments_may_keep_count_of_its_calls():
    log, calls, totals = [], 0, Counter()

    def counts():
        nonlocal calls
        calls += 1
        log.append(calls)

    def changes():
        totals["calls"] += 1

    for fn in (counts, lambda: log.append(1), changes):
        made = call(fn)
        fn()
        assert not call(fn).differences(made.fingerprint())


def test_beside_an_argument_that_never_ends_the_others_still_count():
    deep, cycle = [], history(None)
    for _ in range(5000):
        deep = [deep]
    cycle.append(cycle)
    for endless in (deep, cycle):
        assert of(refund, endless, 5) == of(refund, endless, 5) != of(refund, endless, 6)
        assert of(refund, 5, endless) != of(refund, 6, endless)


def test_a_long_history_counts_to_its_last_character():
    history = [{"role": "user", "content": "x" * 500} for _ in range(2000)]
    before = of(refund, history)
    history[1000]["content"] = "x" * 499 + "y"
    assert call(refund, history).differences(before) == ["order"]


def test_an_odd_argument_or_closure_does_not_make_it_raise():
    class Broken(list):
        def __iter__(self):
            raise RuntimeError

    def early():
        return later

    def recursive():
        return recursive()

    assert not of(refund, Broken(), 5).whole
    assert call(refund, Broken(), 6).differences(of(refund, Broken(), 5)) == ["amount"]
    assert [of(fn).function for fn in (early, recursive)] == ["early", "recursive"]
    later = 1


def history(last):
    turns = [{"role": "user", "content": f"turn {n}"} for n in range(20)]
    return [*turns, last, *turns]


def test_long_histories_that_differ_in_any_way_have_different_digests():
    endings = [
        *(None, 0, False, 0.0, 1, True, 1.0, 2**70, "1", "", "[", "{", "\ud800", "\ud801", b"["),
        *([], {}, [[]], [[], []], [[[]]], [1, 2], [2, 1], [[1], 2], [1, [2]], [[1, 2]]),
        *([[1], [2, 3]], [[1, 2], [3]], [[1], {"a": 2}], [[2], {"a": 1}], [{"a": 2}, [1]]),
        *({"a": 1}, {"b": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}, {1: 1}, {"1": 1}, Size.A, "a"),
    ]
    assert len({of(refund, history(last)).whole for last in endings}) == len(endings)


def test_a_long_history_is_the_same_call_in_any_order_of_its_keys():
    one = of(refund, history({"role": "tool", "content": [{"a": 1, "b": None}]}))
    assert one == of(refund, history({"content": [{"b": None, "a": 1}], "role": "tool"}))


def test_a_history_that_changes_in_place_is_not_taken_for_the_one_before():
    messages, digester, seen = history({"n": 1}) * 5, Digester("salt", "tests", {}), []
    for value in (1, True, 1.0, [1], np.int64(0), np.float64(0), 1):
        messages[20]["n"] = value
        seen.append(digester.digest(messages))
        assert seen[-1] == digest(messages)
    assert len(set(seen)) == 6


def test_a_long_history_is_the_same_call_in_any_kind_of_dict():
    assert of(refund, history({"a": 1})) == of(refund, history(OrderedDict(a=1)))


@dataclass
class Said:
    text: Any
    at: datetime = datetime(2027, 1, 1, tzinfo=UTC)


@dataclass(slots=True)
class SaidInSlots:
    text: Any


class SaidModel(pydantic.BaseModel, extra="allow", validate_assignment=True):
    text: Any


@pytest.mark.parametrize("make", [dict, Said, SaidInSlots, SaidModel])
def test_a_growing_history_is_not_read_again_from_its_start(make, monkeypatch):
    messages, digester = [make(text=[f"{n}"]) for n in range(1000)], Digester("salt", "tests", {})
    digester.digest(messages)
    monkeypatch.setattr("handoff_mq.steps.digests._Walk", blocks := Mock(wraps=_Walk))
    for number in range(20):
        messages.append(make(text=number))
        last = digester.digest(messages.copy())
    assert blocks.call_count == 20
    assert last == digest(messages)


CHANGES_IN_PLACE = [
    "h[0]['b'] = h[0].pop('a')",
    "h[0]['a'] = Size.A",
    "h[1][1].insert(0, h[1][0].pop())",
    "h[2].text = True",
    "h[2].at = h[2].at.replace(year=2028)",
    "h[2].__class__ = make_dataclass('Other', ['text'])",
    "h[3].text = -0.0",
    "h[4].text['seen'].add(2)",
    "h[4].text = 1",
    "h[4].more = 1",
    "h[5][0].append(1)",
    "h[6], h[7] = h[7], h[6]",
    "del h[6]",
    "del h[12:]",
    "h[8].append(1)",
    "h[9].text = 2",
    "h[10][0] = 1",
]


@pytest.mark.parametrize("change", CHANGES_IN_PLACE)
@pytest.mark.parametrize("is_opaque", [False, True])
def test_any_change_to_a_history_that_was_read_before_is_seen(change, is_opaque):
    h = [{"a": "a"}, [[1, 2], [3]], Said(1), SaidInSlots(0.0), SaidModel(text={"seen": {1}}), ([],)]
    h += [6, 7]
    h += [deque(), SimpleNamespace(text=1), bytearray(1)] if is_opaque else [[], Said(1), [0]]
    h += range(20)
    digester = Digester("salt", "tests", {})
    before = digester.digest(h)
    exec(change, globals(), {"h": h})
    assert before != digester.digest(h) == digest(h)


def test_a_change_to_a_row_of_an_array_in_a_history_is_seen():
    rows, digester = list(np.zeros(9, dtype=[("x", "i4")])), Digester("salt", "tests", {})
    before = digester.digest(rows)
    rows[1]["x"] = 5
    assert digester.digest(rows) != before


def test_a_live_object_in_a_history_is_found_each_time():
    messages, digester = history(lock := threading.Lock()), Digester("salt", "tests", {})
    for _ in range(2):
        digester.digest(messages, live := [])
        assert live == [lock]
