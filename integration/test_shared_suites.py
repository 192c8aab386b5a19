"""Runs each suite of `tests/shared/` again on Redis and PostgreSQL, some through RabbitMQ."""

import importlib
import pkgutil

import pytest

import tests.shared

_BROKER_MATTERS = ("commands", "long_handlers", "readiness", "shim", "timing")


def _as_class(module, *marks):
    found = {
        name: staticmethod(fn) for name, fn in vars(module).items() if name.startswith("test_")
    }
    return type("Suite", (), {**found, "pytestmark": list(marks)})


for _info in pkgutil.iter_modules(tests.shared.__path__):
    _module = importlib.import_module(f"tests.shared.{_info.name}")
    _marks = [] if _info.name.endswith(_BROKER_MATTERS) else [pytest.mark.embedded]
    globals()[_info.name.title().replace("_", "")] = _as_class(_module, *_marks)

_store_contract = importlib.import_module("tests.shared.test_store_contract")
TestStoreContractBehindPgBouncer = _as_class(_store_contract, pytest.mark.stores("pgbouncer"))
