"""The migration on Redis. Each step is one run of `redis.lua`, which describes the old keys."""

from typing import Any

from handoff_mq.records.rows import Row
from handoff_mq.store.migration import format_1
from handoff_mq.store.port import OlderFormat
from handoff_mq.store.redis.client import Client
from handoff_mq.store.redis.scripts import Argument, as_rows, change_arguments, key_prefix, script


class RedisMigration:
    """It needs no command that the store does not."""

    def __init__(self, url: str, namespace: str) -> None:
        self._prefix = key_prefix(namespace)
        self._client = Client(url)
        self._script = self._client.redis.register_script(script("redis", folder="migration"))

    async def _run(self, *arguments: Argument) -> Any:
        return await self._client.call(self._script(keys=[self._prefix], args=arguments))

    async def heartbeats(self) -> list[Row]:
        return as_rows(await self._run("heartbeats", format_1.HEARTBEATS))

    async def fence(self, older: OlderFormat) -> int:
        return int(await self._run("fence"))

    async def move(self) -> int:
        rows = as_rows(await self._run("first", format_1.BATCH))
        arguments: list[Argument] = []
        for row in rows:
            arguments += f"{row.id}:{row.kind}", *change_arguments([format_1.convert(row)])
        await self._run("move", *arguments)
        return len(rows)

    async def finish(self) -> None:
        await self._run("finish")

    async def close(self) -> None:
        await self._client.redis.aclose()
