"""Fixtures for `tests/` and `integration/`. The latter swaps in real servers for the two URLs."""

import gc
import os
import subprocess
import uuid
from collections import Counter
from contextlib import ExitStack

import pytest

# Pydantic would otherwise import Logfire, and OpenTelemetry with it, in every process of the tests.
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "logfire-plugin"

from handoff_mq import HandoffMQ

pytest.register_assert_rewrite("tests.support", "tests.shared")

from tests.support import forks  # noqa: E402
from tests.support.apps import App  # noqa: E402
from tests.support.metrics import Metrics  # noqa: E402


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HANDOFF_MQ_", "OTEL_")):
            monkeypatch.delenv(name)


@pytest.fixture
def store_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def broker_url():
    return "embedded"


@pytest.fixture
def namespace():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
async def make_mq(store_url, broker_url, namespace):
    """Each call stands for another process on the same store and broker."""
    made = []

    def make(**settings):
        defaults = {"store": store_url, "broker": broker_url, "namespace": namespace}
        made.append(HandoffMQ(**defaults | settings))
        return made[-1]

    yield make
    for mq in made:
        await mq.close()


@pytest.fixture
def mq(make_mq):
    return make_mq()


@pytest.fixture(scope="session")
def fork():
    with forks.launcher() as launch:
        yield launch


@pytest.fixture
def launch(request):
    if request.node.get_closest_marker("new_interpreters"):
        return subprocess.Popen
    return request.getfixturevalue("fork")


@pytest.fixture
def app(tmp_path, launch, store_url, broker_url, namespace):
    settings = {"store": store_url, "broker": broker_url, "namespace": namespace}
    with App(tmp_path, launch, **settings) as application:
        yield application


@pytest.fixture
def old(tmp_path, store_url, namespace):
    """Makes an `App` that runs a release's own code, by default on the test's store."""

    def start(release, store=store_url):
        (folder := tmp_path / "old").mkdir()
        older = apps.enter_context(App(folder, store=store, broker="embedded", namespace=namespace))
        older.environment["PYTHONPATH"] = release.unpack(folder)
        return older

    with ExitStack() as apps:
        yield start


@pytest.fixture
def metrics():
    return Metrics()


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the tests import


def pytest_terminal_summary(terminalreporter):
    """One line for each missing program, not one for each test that needed it."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.write_line(f"Skipped {count} tests: {reason.removeprefix('Skipped: ')}")
