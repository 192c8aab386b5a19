"""Runs each suite of `tests/shared/` again on Redis and PostgreSQL, some through RabbitMQ."""

import importlib
import pkgutil

import pytest

import tests.shared

_BROKER_MATTERS = ("commands", "long_handlers", "readiness", "shim", "timing")
_STORE_MATTERS_LITTLE = (
    *("replayed_objects", "replayed_calls", "replayed_branches", "replay_helpers", "undo"),
    *("step_errors", "step_retries", "step_mismatches", "parallel_steps", "clean_ups", "handlers"),
    *("memory", "lending", "isolation", "stuck_workers", "idle_handlers", "work_beside_waits"),
    *("migrated_values", "changes_in_flight", "bad_results", "console_truth", "answers", "repairs"),
    *("erasing_holders", "order_cycles", "long_waits", "long_handlers", "commands", "sinks"),
    *("on_dead", "schedules", "ordered_senders", "store_keys", "baggage", "exits"),
    "awkward_values",
)
"""These test rules that are decided above the store."""


def _as_class(module, *marks):
    found = {
        name: staticmethod(fn) for name, fn in vars(module).items() if name.startswith("test_")
    }
    return type("Suite", (), {**found, "pytestmark": list(marks)})


for _info in pkgutil.walk_packages(tests.shared.__path__, "tests.shared."):
    if _info.ispkg:
        continue
    _name = _info.name.rpartition(".")[2]
    _marks = [] if _name.endswith(_BROKER_MATTERS) else [pytest.mark.embedded]
    if _name.removeprefix("test_") in _STORE_MATTERS_LITTLE:
        _marks.append(pytest.mark.either_server)
    _suite = _as_class(importlib.import_module(_info.name), *_marks)
    globals()[_name.title().replace("_", "")] = _suite

_store_contract = importlib.import_module("tests.shared.store.test_store_contract")
TestStoreContractBehindPgBouncer = _as_class(_store_contract, pytest.mark.stores("pgbouncer"))
