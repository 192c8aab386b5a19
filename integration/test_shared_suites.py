"""Runs each suite of `tests/shared/` again, on Redis and on PostgreSQL, through RabbitMQ."""

import importlib
import pkgutil

import pytest

import tests.shared


def _as_class(module, *marks):
    found = {
        name: staticmethod(fn) for name, fn in vars(module).items() if name.startswith("test_")
    }
    return type("Suite", (), {**found, "pytestmark": list(marks)})


for _info in pkgutil.iter_modules(tests.shared.__path__):
    _module = importlib.import_module(f"tests.shared.{_info.name}")
    globals()[_info.name.title().replace("_", "")] = _as_class(_module)

_store_contract = importlib.import_module("tests.shared.test_store_contract")
TestStoreContractBehindPgBouncer = _as_class(_store_contract, pytest.mark.stores("pgbouncer"))
