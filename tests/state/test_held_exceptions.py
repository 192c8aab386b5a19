"""An exception inside a state is carried whole, or refused by name."""

import json
import socket
import sys
import threading
from types import ModuleType

import httpx
import pytest
import requests
import tenacity

from handoff_mq import SerializationError, TooLarge
from handoff_mq.records.status import Reason, Refused
from handoff_mq.state.exceptions import restore_exception, store_exception
from handoff_mq.state.outline import outline
from tests.state import raisers
from tests.state.codec import cross, encode, schema
from tests.state.raisers import CASES, SECRET, Card, Declined, Live, Order, Why, caught, facts

TYPES = [Why, Card, Order]


@pytest.mark.parametrize("case", CASES)
def test_an_exception_arrives_as_it_was(case):
    sent = CASES[case][0]()
    data = encode([sent], list[BaseException], types=TYPES)
    (got,) = schema(types=TYPES).decode(data, 1)
    assert facts(case, got) == facts(case, sent)
    assert got.__traceback__ is None and SECRET.encode() not in data
    assert getattr(got, "__notes__", None) == getattr(sent, "__notes__", None)
    assert type(sent).__name__ in json.dumps(outline(data))


@pytest.mark.parametrize("case", CASES)
def test_an_error_that_a_step_raised_again_has_the_bytes_of_the_first(case):
    first = CASES[case][0]()
    again = restore_exception(store_exception(first))
    assert encode(again, types=TYPES) == encode(first, types=TYPES)


@pytest.mark.parametrize("ask", [raisers.ask_httpx, raisers.ask_requests, raisers.wrap_httpx])
def test_an_http_error_keeps_its_response_and_no_secret(ask):
    sent = caught(ask)
    got = cross(sent)
    assert type(got) is type(sent) and SECRET.encode() not in encode(sent)
    assert raisers.http_facts(got.__cause__ or got) == raisers.http_facts(sent.__cause__ or sent)


@pytest.mark.parametrize("client", [lambda: httpx.Client(trust_env=False), requests.Session])
def test_a_refused_connection_is_carried_without_its_live_parts(client):
    with socket.socket() as closed, client() as session:
        closed.bind(("127.0.0.1", 0))
        vars(session)["trust_env"] = False  # No proxy may take the request off this machine.
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/orders?key={SECRET}"
        sent = caught(session.get, url, timeout=5)
    got = cross(sent)
    assert type(got) is type(sent) and SECRET.encode() not in encode(sent)
    assert str(got) == str(sent).replace(f"?key={SECRET}", "")


def test_a_clients_error_loses_only_what_is_live():
    sent = caught(raisers.ask_httpx, b"x" * 300_000)
    sent.lock, sent.args = threading.Lock(), (threading.Lock(), "timed out")
    got = cross(sent)
    assert got.response.content == b"x" * 300_000 and str(got) == str(sent)
    assert not hasattr(got, "lock") and cross(raisers.url_error()).code == 404


def test_a_retry_error_keeps_its_last_attempt_whole_or_is_refused():
    @tenacity.retry(stop=tenacity.stop_after_attempt(2))
    def fail(error):
        raise error

    sent = caught(fail, KeyError("k"))
    got = cross(sent)
    assert isinstance(got, tenacity.RetryError) and str(got) == str(sent)
    attempt = got.last_attempt
    assert (attempt.attempt_number, attempt.exception().args) == (2, ("k",))
    with pytest.raises(SerializationError, match=r"Live\.lock, which cannot be stored"):
        encode(caught(fail, Live()))


def test_the_applications_error_may_hold_a_response():
    sent = Declined(why=Why.FUNDS, card=Card("1"), more=caught(raisers.ask_httpx).response)
    assert cross(sent, types=TYPES).more.json() == raisers.BODY
    assert SECRET.encode() not in encode(sent, types=TYPES)


def test_nothing_is_cut():
    sent = ValueError("x" * 200_000, *range(500))
    sent.rows, sent.__notes__ = list(range(50_000)), [str(n) for n in range(50)]
    got = cross(ExceptionGroup("all", [sent, *map(KeyError, range(1000))]))
    first = got.exceptions[0]
    assert (first.args, vars(first)) == (sent.args, vars(sent)) and len(got.exceptions) == 1001
    with pytest.raises(TooLarge):
        schema().encode(sent, 100_000)


def test_shared_arguments_are_too_large_before_they_are_made_into_a_message():
    shared = [0]
    for _ in range(60):
        shared = [shared, shared]
    with pytest.raises(TooLarge):
        schema().encode(ValueError(shared), 100_000)


def test_a_group_with_its_own_arguments_keeps_them():
    got = cross(raisers.Batch([KeyError(1)], 7))
    assert (type(got), got.batch, got.args[1], got.message) == (raisers.Batch, 7, 7, "batch failed")


def test_an_attribute_that_cannot_be_stored_is_refused_by_name():
    with pytest.raises(SerializationError, match=r"state\[0\]\['lock'\]: .*live object"):
        encode([Live()])
    with pytest.raises(SerializationError, match=r"state\['card'\]: .*types="):
        encode(Declined(why=Why.FUNDS, card=Card("1")))


def test_registered_encoders_apply_to_an_error_and_to_what_it_holds():
    lock = {type(threading.Lock()): (lambda _: None, lambda _: threading.Lock())}
    assert str(cross(Live(), customs=lock)) == "locked: False"
    data = encode(Live(), customs={Live: (lambda error: error.code, lambda _: Live())})
    assert outline(data) == {"$custom": ["Live", 5]}


def test_a_message_that_needs_what_is_not_stored_is_refused():
    class Wrapped(Exception):
        def __str__(self):
            return f"after {self.__context__}"

    sent = Wrapped()
    sent.__context__ = KeyError(1)
    with pytest.raises(SerializationError, match=r"Wrapped .*store str\(error\)"):
        encode(sent)


def test_an_error_that_causes_itself_is_refused():
    sent = ValueError()
    sent.__cause__ = sent
    with pytest.raises(SerializationError, match="contains itself"):
        encode(sent)


def test_a_class_that_the_receiver_lacks_is_a_mismatch(monkeypatch):
    monkeypatch.delitem(sys.modules, "wave", raising=False)  # An agent framework imports it.
    module = ModuleType("till")
    module.Jammed = type("Jammed", (ValueError,), {"__module__": "till"})
    monkeypatch.setitem(sys.modules, "till", module)
    data = encode(module.Jammed("x")).replace(b"till:", b"wave:")
    with pytest.raises(Refused, match=r"wave\.Jammed is not loaded") as refused:
        schema().decode(data, 1)
    assert refused.value.reason is Reason.SCHEMA_MISMATCH and "wave" not in sys.modules


def test_outlines_are_readable():
    assert outline(encode(raisers.noted())) == {
        "$exception": "ValueError",
        "args": ["outer"],
        "__notes__": ["while booking"],
        "cause": {"$exception": "KeyError", "args": ["inner"]},
    }
    shown = outline(encode(caught(raisers.ask_requests)))
    assert shown["$exception"].startswith("HTTPError: 429 Client Error")
