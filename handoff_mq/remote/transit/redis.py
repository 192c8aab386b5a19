"""Transit on Redis: one hash for each sending service."""

from collections.abc import Mapping, Sequence
from typing import Any

from redis.exceptions import NoPermissionError

from handoff_mq.records.stored import RESULT_PART
from handoff_mq.remote.transit.port import Location
from handoff_mq.store.redis.client import Client
from handoff_mq.store.redis.failures import Full
from handoff_mq.store.redis.scripts import key_prefix

_PUT_WHEN_FULL = "#!lua flags=allow-oom\nreturn redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])"


class RedisTransit:
    """Holds copies of states in a Redis that both services reach."""

    def __init__(self, url: str, namespace: str) -> None:
        self._prefix = f"{key_prefix(namespace)}transit:"
        self._client = Client(url, "the transit Redis")
        self._redis = self._client.redis
        self._put_when_full = self._redis.register_script(_PUT_WHEN_FULL)

    async def _run(self, commands: Sequence[Sequence[Any]]) -> list[Any]:
        """Run commands in one pipeline. Each is a name, a service and further arguments.

        A demoted primary would answer that a new copy is missing. So the pipeline ends with a
        probe: an HDEL that deletes nothing, and that only a primary accepts. The probe may be
        denied without harm, since a user may be allowed only to read another service's copies.

        We raise a reply's error ourselves, because redis-py would add the command to the message,
        and the command may hold a state.
        """
        if not commands:
            return []
        _, first_service, *_ = commands[0]
        with self._client.translated():
            async with self._redis.pipeline(transaction=False) as pipeline:
                for command, service, *arguments in commands:
                    pipeline.execute_command(command, self._prefix + service, *arguments)
                pipeline.hdel(self._prefix + first_service, "")
                *replies, probe = await pipeline.execute(raise_on_error=False)
            if isinstance(probe, Exception) and not isinstance(probe, NoPermissionError):
                raise probe
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
        return list(replies)

    async def put(self, copies: Mapping[Location, bytes]) -> None:
        """Write copies. Even a full Redis is given results, which let a sender finish handoffs."""
        try:
            await self._run([("HSET", *location, data) for location, data in copies.items()])
        except Full:
            if not all(f".{RESULT_PART}." in location.name for location in copies):
                raise
            with self._client.translated():
                for (service, name), data in copies.items():
                    await self._put_when_full([self._prefix + service], [name, data])

    async def get(self, wanted: Sequence[tuple[Location, int]]) -> list[bytes | None]:
        sizes = await self._run([("HSTRLEN", *location) for location, _ in wanted])
        fitting = [p for (p, most), size in zip(wanted, sizes, strict=True) if 0 < size <= most]
        found = dict(zip(fitting, await self._run([("HGET", *p) for p in fitting]), strict=True))
        return [found.get(location) for location, _ in wanted]

    async def names(self, service: str) -> list[str]:
        [names] = await self._run([("HKEYS", service)])
        return [name.decode(errors="replace") for name in names]

    async def delete(self, service: str, names: Sequence[str]) -> None:
        await self._run([("HDEL", service, *names)])

    async def close(self) -> None:
        await self._redis.aclose()
