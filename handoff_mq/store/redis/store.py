"""The store port on Redis 7 and later. `common.lua` describes the keys."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

from handoff_mq.errors import ConfigError, RowLocked
from handoff_mq.records.names import new_id
from handoff_mq.records.rows import ABSENT, Change, Row
from handoff_mq.store.port import (
    SCHEMA_VERSION,
    Durability,
    Finding,
    Heads,
    Held,
    Label,
    RowKey,
    Take,
    check_versions,
)
from handoff_mq.store.redis import health
from handoff_mq.store.redis.client import Client, Vet
from handoff_mq.store.redis.failures import Denied, Full
from handoff_mq.store.redis.scripts import Argument, as_rows, change_arguments, key_prefix, script

log = logging.getLogger("handoff_mq")

_SCRIPTS = (
    *("now", "denied", "write", "claim", "renew"),
    *("tokens", "read", "scan", "newest", "overdue", "heads", "load"),
)


def _is_new_work(change: Change) -> bool:
    """Whether a change stores a new state without advancing any existing record, as a send does."""
    return bool(change.parts) and all(put.expect == ABSENT for put in change.puts)


class RedisStore:
    """Keeps records in one Redis primary. Each change is one script, so it is applied whole."""

    idle_poll, busy_poll = 1.0, 0.1

    def __init__(self, url: str, namespace: str, judge: Durability | None = None) -> None:
        vet = Vet(judge, lambda alone: health.durability(self._client, alone)) if judge else None
        self._namespace = namespace
        self._prefix = key_prefix(namespace)
        self._client: Client = Client(url, vet=vet)
        self._redis = self._client.redis
        self._may_announce = True
        self._scripts = {name: self._redis.register_script(script(name)) for name in _SCRIPTS}
        self._scripts["add"] = self._redis.register_script(script("write", when_full=False))
        # Announcements reach every database of a server, so the channel has to name ours.
        database = self._redis.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"{self._prefix}wake:{database}"

    async def open(self) -> None:
        key = f"{self._prefix}schema"
        if not await self.exists():
            await self._client.call(self._redis.set(key, SCHEMA_VERSION, nx=True))
        # A migration sets the second key as it raises the first, so read them in this order.
        found = [await self._client.call(self._redis.get(one)) for one in (key, f"{key}_before")]
        versions = [int(version) for version in found if version]
        check_versions(versions, f"the Redis namespace {self._namespace!r}")

    async def exists(self) -> bool:
        """Whether the namespace has a store. It creates nothing.

        Raises `ConfigError` if the user lacks a command that we need. It also does so on a cluster,
        unless the store is already there: that one works for as long as its slot does not move.
        """
        if denied := await self._run("denied", []):
            raise ConfigError(
                f"{self._client.name} refused commands that we need: the user has no permission "
                f"to run {b', '.join(denied).decode()} on the keys {self._prefix}*"
            )
        with self._client.translated():
            if await self._redis.get(f"{self._prefix}schema") is not None:
                return True
            # A cluster refuses this script.
            await self._redis.register_script("#!lua flags=no-cluster,allow-oom\nreturn 1")()
        return False

    async def identity(self) -> tuple[str, str]:
        """A key and its value, which only a connection to this very database can read."""
        key, fresh = f"{self._prefix}identity", new_id()
        known = await self._client.call(self._redis.set(key, fresh, nx=True, get=True))
        return key, known.decode() if known else fresh

    async def _run(self, name: str, arguments: Sequence[Argument]) -> Any:
        return await self._client.call(self._scripts[name](keys=[self._prefix], args=arguments))

    async def now(self) -> int:
        return int(await self._run("now", []))

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Apply a batch of changes, in one script.

        A full Redis takes no new work, but the work that it has accepted must still be able to
        finish. So if it refuses a batch that holds both kinds, and has therefore written nothing,
        this raises `RowLocked`. The batcher then splits the batch, and only the new work must wait.
        """
        name = "add" if any(map(_is_new_work, changes)) else "write"
        try:
            return [bool(applied) for applied in await self._run(name, change_arguments(changes))]
        except Full as error:
            if all(map(_is_new_work, changes)):
                raise
            raise RowLocked(str(error)) from None

    async def claim(
        self, takes: Sequence[Take], token: int, lease_ms: int, durable: bool = True
    ) -> list[Row]:
        flat: list[Any] = [v for take in takes for v in (take.source, take.target, take.limit)]
        return as_rows(await self._run("claim", [token, lease_ms, *flat]))

    async def renew(self, held: Sequence[Held], lease_ms: int) -> list[bool]:
        flat = [text for one in held for text in (f"{one.id}:{one.kind}", str(one.token))]
        return [bool(holds) for holds in await self._run("renew", [lease_ms, *flat])]

    async def tokens(self, rows: Sequence[RowKey]) -> list[int]:
        return list(map(int, await self._run("tokens", [f"{id_}:{kind}" for id_, kind in rows])))

    async def read(self, ids: Sequence[str]) -> list[Row]:
        return as_rows(await self._run("read", list(set(ids))))

    async def scan(
        self, queue: str, limit: int, *, due_by: int, after: tuple[int, str] = (-1, "")
    ) -> list[Row]:
        return as_rows(await self._run("scan", [queue, *after, due_by, limit]))

    async def newest(self, queue: str, limit: int) -> list[Row]:
        return as_rows(await self._run("newest", [queue, limit]))

    async def overdue(self, limit: int) -> list[Row]:
        return as_rows(await self._run("overdue", [limit]))

    async def heads(self, prefix: str) -> Heads:
        now, expiry, *flat = await self._run("heads", [prefix])
        due = {name.decode(): int(at) for name, at in zip(flat[::2], flat[1::2], strict=True)}
        return Heads(now, due, int(expiry) if expiry else None)

    async def count(self, queues: Sequence[str], *, due_by: int, most: int) -> list[int]:
        with self._client.translated():
            async with self._redis.pipeline(transaction=False) as pipeline:
                for queue in queues:
                    pipeline.zcount(f"{self._prefix}due:{queue}", "-inf", due_by)
                return list(await pipeline.execute())

    async def part_names(self, handoff_id: str, prefix: str) -> list[str]:
        names = await self._client.call(self._redis.hkeys(f"{self._prefix}parts:{handoff_id}"))
        return [name.decode() for name in names if name.startswith(prefix.encode())]

    async def labelled(self, prefix: str, before: Label, limit: int) -> list[Label]:
        bounds = f"({' '.join(before)}", f"[{prefix}", "BYLEX", "REV", "LIMIT", 0, limit
        query = cast(Any, self._redis).execute_command("ZRANGE", f"{self._prefix}labels", *bounds)
        return [Label._make(one.decode().split(" ")) for one in await self._client.call(query)]

    async def load(self, parts: Sequence[tuple[str, str]]) -> list[bytes | None]:
        return list(await self._run("load", [text for key in parts for text in key]))

    async def announce(self, message: str) -> None:
        if not self._may_announce:
            return
        try:
            await self._client.call(self._redis.publish(self._channel, message))
        except Denied:
            self._may_announce = False
            raise

    async def listen(self, hear: Callable[[str], None]) -> None:
        async def listen_on(connection: Any) -> None:
            subscription = self._redis.pubsub(ignore_subscribe_messages=True)
            subscription.connection = connection
            await self._client.call(subscription.subscribe(self._channel))
            while True:
                if message := await self._client.call(subscription.get_message(timeout=20)):
                    hear(message["data"].decode(errors="replace"))

        try:
            await self._client.pool.connections.use_spare(listen_on)
        except Denied as error:
            log.info("work is found by polling alone, since wake-ups are denied: %s", error)
            await asyncio.Event().wait()

    async def inspect(self) -> list[Finding]:
        return await health.durability(self._client, self._redis)

    async def examine(self) -> list[Finding]:
        return await health.memory(self._client)

    async def purge(self) -> None:
        """The server does this when it next rewrites its files."""

    async def destroy(self) -> None:
        with self._client.translated():
            keys = [key async for key in self._redis.scan_iter(f"{self._prefix}*", count=1000)]
            for at in range(0, len(keys), 1000):
                await self._redis.unlink(*keys[at : at + 1000])

    async def close(self) -> None:
        await self._redis.aclose()
