"""Starts each server once per test process, and runs every test here on each of the stores."""

import os
import zlib

import aio_pika
import pytest

from integration import servers

BOTH = ("redis", "postgres")


def require(start):
    """A program that is not installed skips its tests, except in CI."""
    try:
        return start()
    except servers.Missing as missing:
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(f"{missing} (CI=true allows no skips)", pytrace=False)
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def redis_server():
    with require(servers.Redis) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    # Each new connection maps the shared memory, and most tests make several.
    with require(lambda: servers.Postgres("shared_buffers=16MB")) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_server(postgres_server):
    with require(lambda: servers.PgBouncer(postgres_server)) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with require(servers.S3) as server:
        yield server


@pytest.fixture(scope="session")
def rabbit():
    # Low limits, so that tests can run into them.
    settings = ("consumer_timeout = 2000", "max_message_size = 1048576")
    with require(lambda: servers.RabbitMQ(*settings)) as server:
        yield server


@pytest.fixture
def store_server(request, store):
    """Running again when the test ends, whatever the test did to it."""
    server = request.getfixturevalue(f"{store}_server")
    yield server
    server.start()


@pytest.fixture
def store_url(request, store, tmp_path):
    if store == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return request.getfixturevalue("store_server").url


@pytest.fixture
def broker_url(request):
    if request.node.get_closest_marker("embedded"):
        yield "embedded"
        return
    rabbit = request.getfixturevalue("rabbit")
    yield rabbit.url
    rabbit.start()


@pytest.fixture
async def amqp(broker_url):
    async with await aio_pika.connect(broker_url) as connection:
        yield await connection.channel()


def pytest_generate_tests(metafunc):
    """`@pytest.mark.stores(...)` chooses other stores than `BOTH`."""
    if "store" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stores")
        usual, further = (
            (marker.args, marker.kwargs.get("exhaustive", ())) if marker else (BOTH, ())
        )
        marked = [pytest.param(store, marks=pytest.mark.exhaustive) for store in further]
        metafunc.parametrize("store", [*usual, *marked])


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """Where the store matters little, each test gets one server, and the other is `exhaustive`."""
    for item in items:
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        if "way" in chosen:
            is_redis = chosen["way"] == "def"
        elif item.get_closest_marker("either_server") and not item.get_closest_marker("stores"):
            is_redis = zlib.crc32(item.originalname.encode()) % 2
        else:
            continue
        if chosen.get("store") == ("postgres" if is_redis else "redis"):
            item.add_marker(pytest.mark.exhaustive)
