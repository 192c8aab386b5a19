"""A store with no room gives the sender a clear error, damages nothing, and recovers."""

import os
import random
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from handoff_mq import HandoffMQ, StoreUnavailable
from integration import servers
from integration.conftest import require
from tests.support.servers import redis, sql
from tests.support.waiting import result


def mount(folder, *options):
    command = ["mount", "-t", "tmpfs", "-o", ",".join(options), "tmpfs", folder]
    if os.geteuid() or subprocess.run(command, check=False).returncode:
        raise servers.Missing("a small disk cannot be mounted; to run these tests, be root")


@contextmanager
def small_disk():
    with tempfile.TemporaryDirectory() as folder:
        require(lambda: mount(folder, "size=16m", "mode=700"))
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextmanager
def on_sqlite():
    with small_disk() as disk:
        yield f"sqlite:///{disk}/store.db", lambda: mount(disk, "remount", "size=200m")


@contextmanager
def on_postgres():
    with small_disk() as disk, require(servers.Postgres) as server:
        shutil.chown(disk, server.user)
        sql(server.url, f"CREATE TABLESPACE small LOCATION '{disk}'")
        sql(server.url, "ALTER DATABASE postgres SET default_tablespace = small")
        yield server.url, lambda: mount(disk, "remount", "size=200m")


@contextmanager
def on_redis():
    with require(lambda: servers.Redis("--maxmemory", "16mb")) as server:
        yield server.url, lambda: redis(server.url, "CONFIG", "SET", "maxmemory", "0")


@pytest.mark.parametrize(
    ("full_store", "cause"),
    [(on_sqlite, "disk is full"), (on_postgres, "No space left"), (on_redis, "maxmemory")],
)
async def test_a_full_store(full_store, cause):
    states = [random.Random(number).randbytes(1 << 20) for number in range(20)]
    with full_store() as (url, make_room):
        mq, accepted = HandoffMQ(url), []
        (channel := mq.channel("c")).consumer(states.index)
        with pytest.raises(StoreUnavailable, match=cause):
            for number, state in enumerate(states):
                accepted.append(await channel.send(state, key=number))
        assert accepted and (await channel.handoff(number).status()).delivery is None
        async with mq.running():
            make_room()
            accepted.append(await channel.send(state, key=number))
            assert [await result(handoff) for handoff in accepted] == list(range(number + 1))
        await mq.close()
