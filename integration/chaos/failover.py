"""A store's server, and a failover that loses no commit and leaves the old connections open."""

import time
from contextlib import ExitStack

from integration import servers
from tests.support.servers import redis, sql

_KEEPS_ITS_LOG = "wal_keep_size=1GB"


def _until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError("the failover is stuck")
        time.sleep(0.05)


class Primary(ExitStack):
    """Whichever server is the primary now. A demoted one goes on answering until the next is."""

    def __init__(self, kind):
        super().__init__()
        self._is_redis, self._demoted = kind == "redis", None
        self.server = self.enter_context(
            servers.Redis() if self._is_redis else servers.Postgres(_KEEPS_ITS_LOG)
        )

    def kill(self):
        self.server.kill()

    def start(self):
        self.server.start()

    def fail_over(self):
        if self._demoted:
            self._demoted.stop()
        successor = self._promote_replica() if self._is_redis else self._promote_standby()
        self._demoted, self.server = self.server, successor

    def _promote_standby(self):
        old, new = self.server.url, self.enter_context(servers.Standby(self.server, _KEEPS_ITS_LOG))
        sql(old, "ALTER SYSTEM SET default_transaction_read_only = on")
        sql(old, "SELECT pg_reload_conf()")
        time.sleep(0.3)
        # A transaction that began before the reload could still commit.
        [(now,)] = sql(old, "SELECT now()::text")
        older = (
            f"FROM pg_stat_activity WHERE backend_type = 'client backend' AND xact_start < '{now}'"
        )
        _until(lambda: not sql(old, f"SELECT pg_terminate_backend(pid) {older}"))
        [(end,)] = sql(old, "SELECT pg_current_wal_flush_lsn()::text")
        _until(lambda: sql(new.url, f"SELECT pg_last_wal_replay_lsn() >= '{end}'")[0][0])
        sql(new.url, "SELECT pg_promote()")
        return new

    def _promote_replica(self):
        old, new = self.server, self.enter_context(servers.Redis())
        redis(old.url, "CONFIG SET", "repl-diskless-sync-delay", 0)
        redis(new.url, "REPLICAOF", "127.0.0.1", old.port)

        def is_ready():
            info = redis(new.url, "INFO")
            is_on_disk = not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])
            is_online = redis(old.url, "INFO").get("slave0", {}).get("state") == "online"
            return info["master_link_status"] == "up" and is_on_disk and is_online

        _until(is_ready)
        redis(old.url, "FAILOVER")
        _until(lambda: redis(new.url, "INFO")["role"] == "master")
        return new
