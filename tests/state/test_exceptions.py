"""A stored exception makes a handler in another process take the branch that the first took."""

import json
import pickle
import subprocess
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import cbor2
import pydantic
import pytest
import requests
import tenacity
from hypothesis import given, settings
from hypothesis import strategies as st

from handoff_mq import SerializationError
from handoff_mq.state.exception_writer import MAX_BYTES
from handoff_mq.state.exceptions import name_of_stored, restore_exception, store_exception
from tests.state import raisers
from tests.state.raisers import CASES, SECRET, caught, facts

ROOT = Path(__file__).parents[2]
RESTORE_ALL = """
import json, sys
from handoff_mq.state.exceptions import restore_exception
from tests.state.raisers import facts
stored = json.load(sys.stdin)
print(json.dumps({c: facts(c, restore_exception(bytes.fromhex(d))) for c, d in stored.items()}))
"""


def again(error: BaseException) -> Any:
    data = store_exception(error)
    assert len(data) <= MAX_BYTES
    return restore_exception(data)


def notes(error: BaseException) -> str:
    return "\n".join(error.__notes__)


def python(*arguments: Any, stdin: str = "") -> str:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("case", CASES)
def test_an_error_comes_back_as_it_was_even_when_stored_twice(case):
    error = CASES[case][0]()
    restored = again(again(error))
    assert type(restored) is type(error)
    assert facts(case, restored) == facts(case, error)
    assert notes(restored).count("raised again from a step's record") == 1
    assert "raised again" in "".join(traceback.format_exception(restored))
    assert SECRET.encode() not in store_exception(error)


def test_a_fresh_process_sees_the_same_errors():
    errors = {case: make() for case, (make, _) in CASES.items()}
    stored = json.dumps({case: store_exception(error).hex() for case, error in errors.items()})
    seen = json.loads(python("-c", RESTORE_ALL, stdin=stored))
    assert seen == {case: facts(case, error) for case, error in errors.items()}


@pytest.mark.parametrize("ask", [raisers.ask_httpx, raisers.ask_requests])
def test_an_http_error_keeps_its_response_and_none_of_the_secrets(ask):
    error = caught(ask)
    restored = again(error)
    assert type(restored) is type(error)
    assert raisers.http_facts(restored) == raisers.http_facts(error)
    assert str(restored.request.url) == "https://shop.invalid/orders"
    assert "429" in str(restored) and "https://shop.invalid/orders" in str(restored)
    assert SECRET.encode() not in store_exception(error)


def test_an_error_that_quotes_an_http_error_keeps_none_of_its_secrets():
    error = caught(raisers.wrap_httpx)
    assert SECRET in str(error)
    assert SECRET.encode() not in store_exception(error)
    assert again(error).__cause__.response.status_code == 429


def test_a_huge_response_keeps_its_status_and_headers():
    response = again(caught(raisers.ask_httpx, b"<html>" + b"x" * 1_000_000)).response
    assert (response.status_code, response.headers["retry-after"]) == (429, "7")
    assert response.text.startswith("<html>") and "[cut]" in response.text


def test_input_that_a_model_hides_is_not_stored():
    class Login(pydantic.BaseModel, hide_input_in_errors=True):
        pin: int

    error = caught(Login, pin=SECRET)
    assert SECRET.encode() not in store_exception(error)
    assert (str(again(error)), again(error).errors()[0]["loc"]) == (str(error), ("pin",))


@pytest.mark.parametrize("value", [threading.Lock(), "x" * 200_000], ids=["live", "huge"])
def test_a_validation_error_keeps_its_details_when_its_input_cannot_be_stored(value):
    error = caught(raisers.Order, count=value)
    restored = again(error)
    assert isinstance(restored, pydantic.ValidationError)
    assert restored.errors(include_input=False) == error.errors(include_input=False)
    assert str(restored) == str(error)


def test_what_cannot_be_stored_is_left_out_and_named_and_the_message_stays():
    for restored in (again(raisers.Live()), again(again(raisers.Live()))):
        assert isinstance(restored, raisers.Live)
        assert (str(restored), restored.code) == ("locked: False", 5)
        assert not hasattr(restored, "lock")
        assert "Not restored in full: lock." in notes(restored)


def test_an_error_of_urllib_keeps_its_code():
    with raisers.url_error() as error:
        restored = again(error)
    assert (type(restored), str(restored), restored.code) == (type(error), str(error), 404)


@pytest.mark.parametrize("cls", [ValueError, KeyError])
@pytest.mark.parametrize("before", [(), ("code", 7)])
def test_an_argument_that_cannot_be_stored_keeps_its_place_and_its_text(cls, before):
    error = cls(*before, threading.Lock())
    restored = again(again(error))
    assert (type(restored), str(restored), restored.args[:-1]) == (cls, str(error), before)


def test_except_star_splits_a_group_of_a_class_with_its_own_arguments():
    seen = []
    try:
        raise again(raisers.Batch([raisers.Quota(1), KeyError("k")], 7))
    except* raisers.Quota as group:
        seen.append((type(group), group.batch, group.exceptions[0].used))
    except* KeyError as group:
        seen.append(group.exceptions[0].args)
    assert seen == [(raisers.Batch, 7, 1), ("k",)]


def test_a_group_too_large_to_store_keeps_an_error_of_each_class():
    many = [ValueError("x" * 1000) for _ in range(5000)]
    error = ExceptionGroup("all", [*many, ExceptionGroup("last", [*many, raisers.Quota(9)])])
    restored = again(error)
    assert restored.subgroup(raisers.Quota).exceptions[0].used == 9
    assert str(restored) == str(error)
    assert "Not restored in full: members" in notes(restored)


def test_a_deep_group_keeps_its_innermost_error():
    for depth in (5, 11, 12, 13, 50, 3000):
        error: Exception = raisers.Quota(9)
        for _ in range(depth):
            error = ExceptionGroup("g", [error])
        assert again(error).subgroup(raisers.Quota)


def test_twenty_gathered_api_errors_all_keep_their_responses():
    make, read = CASES["openai status"]
    error = ExceptionGroup("g", [make() for _ in range(20)])
    assert [read(e) for e in again(error).exceptions] == [read(e) for e in error.exceptions]


def test_long_and_circular_chains_of_causes_end():
    first = error = ValueError(0)
    for number in range(1, 2000):
        error.__cause__ = error = ValueError(number)
    assert again(first).__cause__.__cause__.args == (2,)
    first.__cause__.__cause__ = first.me = first
    restored = again(first)
    assert (restored.__cause__.args, restored.__cause__.__cause__) == ((1,), None)


def test_errors_that_all_hold_each_other_are_stored():
    errors = [ValueError(number) for number in range(30)]
    for error in errors:
        vars(error).update({f"e{at}": other for at, other in enumerate(errors)}, code=7)
    assert again(errors[0]).code == 7


def test_large_values_do_not_crowd_out_small_ones():
    error = subprocess.CalledProcessError(2, "make", b"o" * 10**6, "é" * 10**6 + "no space")
    error.rows, error.code = list(range(10**6)), "late"
    restored = again(error)
    assert (restored.returncode, restored.code, str(restored)) == (2, "late", str(error))
    assert restored.stderr.endswith("no space") and restored.stdout.startswith(b"ooo")
    assert "Not restored in full: argument, output, stderr, rows." in notes(restored)


def test_a_huge_message_keeps_both_ends():
    restored = again(ValueError("start" + "😀" * 10**6 + "end"))
    assert type(restored) is ValueError
    assert str(restored).startswith("start") and str(restored).endswith("end")


def test_a_decode_error_in_a_huge_text_keeps_its_message():
    error = caught((b"a" * 10**6 + b"\xff").decode)
    restored = again(error)
    assert isinstance(restored, UnicodeDecodeError)
    assert (str(restored), restored.start) == (str(error), 10**6)


def test_an_error_that_resists_inspection_is_still_stored():
    class Odd(Exception):
        def __str__(self):
            raise RuntimeError

        @property
        def args(self):
            raise RuntimeError

    error = Odd()
    error.code = 7
    assert (type(again(error)), again(error).code) == (Odd, 7)


def test_an_error_that_cannot_be_taken_apart_keeps_its_class_and_message():
    error = requests.ConnectionError("down", request=requests.Request("GET", "https://[broken"))
    restored = again(error)
    assert (type(restored), str(restored)) == (requests.ConnectionError, "down")
    assert "Not restored in full: attributes." in notes(restored)


def test_of_the_classes_that_a_function_defined_the_newest_is_taken():
    def define():
        class Base(Exception):
            pass

        class Local(Base):
            class Kind(raisers.Enum):
                A = 1

        return Local

    old = define()
    data = store_exception(old(old.Kind.A))
    new = define()
    restored = restore_exception(data)
    assert (type(restored), restored.args) == (new, (new.Kind.A,))


SCRIPT = """
import sys
sys.path.insert(0, "")
from handoff_mq.state.exceptions import restore_exception, store_exception
print("imported", file=sys.stderr)
class Declined(LookupError):
    def __str__(self):
        return f"declined {self.args[0]}"
if __name__ == "__main__":
    if sys.argv[1:]:
        print(type(restore_exception(bytes.fromhex(sys.argv[1]))) is Declined)
    else:
        error = Declined(5)
        error.code = 402
        print(store_exception(error).hex())
"""


def test_a_class_of_the_main_script_is_found_there_or_in_its_module(tmp_path):
    script = tmp_path / "till.py"
    script.write_text(SCRIPT)
    data = python(script)
    assert python(script, data) == "True"
    check = f"import sys; sys.path.append({str(tmp_path)!r}); from till import *; "
    check += f"print(type(restore_exception(bytes.fromhex({data!r}))) is Declined)"
    assert python("-c", check) == "True"


def test_a_class_that_is_not_loaded_is_not_imported_and_its_base_serves(tmp_path, monkeypatch):
    (tmp_path / "till.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    restored = restore_exception(bytes.fromhex(python(tmp_path / "till.py")))
    assert (type(restored), str(restored), restored.code) == (LookupError, "declined 5", 402)
    assert "Its class was till.Declined" in notes(restored)
    assert "till" not in sys.modules


def test_a_record_that_names_something_else_than_an_exception_calls_nothing(capsys):
    values = [["argument", 0, cbor2.dumps("called")]]
    classes = ["builtins:print", "builtins:dict", "tests.state.raisers:Card"]
    restored = restore_exception(
        cbor2.dumps({"classes": classes, "message": b"m", "values": values})
    )
    assert (type(restored), str(restored), capsys.readouterr().out) == (Exception, "m", "")


def test_a_record_may_gain_keys_and_kinds():
    record = cbor2.loads(store_exception(KeyError("k")))
    record["values"].append(["later", 0, cbor2.dumps(1)])
    assert restore_exception(cbor2.dumps(record | {"later": 1})).args == ("k",)


@pytest.mark.parametrize("read", [restore_exception, name_of_stored])
@pytest.mark.parametrize(
    "data",
    [b"", pickle.dumps(KeyError()), cbor2.dumps([]), cbor2.dumps({"classes": [], "message": b""})],
)
def test_other_bytes_are_refused(read, data):
    with pytest.raises(SerializationError, match="not a stored exception"):
        read(data)


def test_the_name_is_one_short_line():
    def name(error):
        return name_of_stored(store_exception(error))

    assert name(raisers.Shop.Closed("on\nSunday\0")) == "Closed: on Sunday\\x00"
    assert name(TimeoutError()) == "TimeoutError"
    assert name(CASES["openai status"][0]()).startswith("RateLimitError: Error code: 429")
    assert name(ExceptionGroup("g", [KeyError(), OSError()])).endswith(": KeyError, OSError")
    assert len(name(ValueError("x" * 10**6))) < 400


SIZED = st.builds(
    lambda unit, count: unit * count,
    st.sampled_from(["a", "😀", "\udc80", b"b", [1], [KeyError("k")]]),
    st.sampled_from([0, 1, 150, 3000, 20_000, 70_000]),
)


def build(args, attributes, cause, members):
    error = ExceptionGroup("g", members) if members else ValueError(*args)
    vars(error).update({f"a{at}": value for at, value in enumerate(attributes)}, code=7)
    error.__cause__ = cause
    return error


def errors_around(inner):
    values = st.lists(SIZED, max_size=4)
    return st.builds(build, values, values, st.none() | inner, st.lists(inner, max_size=4))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(errors_around(st.recursive(st.builds(KeyError), errors_around, max_leaves=6)))
def test_any_error_fits_the_limit_and_keeps_its_class_and_small_attributes(error):
    restored = again(error)
    assert isinstance(restored, type(error)) and restored.code == 7


def test_tenacitys_error_keeps_its_last_attempt():
    @tenacity.retry(stop=tenacity.stop_after_attempt(2))
    def call():
        raise KeyError("price")

    with pytest.raises(tenacity.RetryError) as raised:
        call()
    last = restore_exception(store_exception(raised.value)).last_attempt
    assert (last.failed, last.attempt_number) == (True, 2)
    assert repr(last.exception()) == "KeyError('price')"


def test_a_large_group_gives_up_its_causes_before_its_members():
    restored = again(ExceptionGroup("g", [CASES["openai timeout"][0]()] * 100))
    assert [error.request.method for error in restored.exceptions] == ["POST"] * 100


def test_an_error_whose_record_fits_loses_nothing():
    error = ValueError(*range(150))
    error.rows = ["x" * 100] * 500
    restored = again(error)
    assert (restored.args, restored.rows) == (error.args, error.rows)
    assert "Not restored" not in notes(restored)
