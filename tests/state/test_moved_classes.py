"""Stored data still opens when it names a class of ours by a module that the class has left.

Release a617197 wrote the bytes in `moved_classes.json`.
"""

import dataclasses
import json
from datetime import datetime
from pathlib import Path

from handoff_mq import (
    Alert,
    Event,
    HandoffFailed,
    OpenWait,
    Readiness,
    RetryAfter,
    SinkDelivery,
    Status,
)
from handoff_mq.records.status import Reason
from handoff_mq.state.catalog import Catalog
from handoff_mq.state.exceptions import restore_exception
from handoff_mq.state.signal_types import find_type
from tests.state.codec import schema

_HEX = json.loads(Path(__file__).with_name("moved_classes.json").read_text())
OLD = {what: bytes.fromhex(data) for what, data in _HEX.items()}
Namesake = dataclasses.make_dataclass("Readiness", [])
"""A class of the application's, which must not be taken for ours."""


def test_a_steps_value_has_our_classes_again():
    ready, *others = Catalog(()).step_schema(lambda: None).decode(OLD["step's value"], 1)
    assert type(ready) is Readiness
    assert ready
    assert others == [
        OpenWait("ok", "signal", None, datetime(2026, 1, 1), None),
        Event("data", 1, "x"),
        Status(None, "delivered", "dead", "handler_failed", 1),
        Alert("a", "high", "c", 1.0, 0.5, "x"),
        SinkDelivery("i", "k", 1, None, {}),
    ]


def test_a_state_has_our_class_again_beside_one_of_the_same_name():
    assert type(schema(Readiness | Namesake).decode(OLD["state"], 1)) is Readiness


def test_an_error_of_ours_is_caught_by_the_same_except():
    held = schema().decode(OLD["error in a state"], 1)
    for error in (held, restore_exception(OLD["RetryAfter"])):
        assert (type(error), error.seconds) == (RetryAfter, 3)


def test_an_error_has_our_classes_inside_it_again():
    failed = restore_exception(OLD["HandoffFailed"])
    assert type(failed) is HandoffFailed
    assert failed.reason is Reason.HANDLER_FAILED
    assert type(restore_exception(OLD["error with a value"]).args[0]) is Readiness


def test_only_a_class_of_ours_is_looked_for_in_our_modules():
    assert find_type("handoff_mq.elsewhere:Event") is Event
    assert find_type("handoff_mq.elsewhere:Reason") is Reason
    assert find_type("handoff_mq_plugin:Event") is None
    assert find_type("handoff_mq.elsewhere:Path") is None
