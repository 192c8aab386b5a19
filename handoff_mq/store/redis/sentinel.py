"""Asks Redis Sentinel where the primary is, and notices when the answer changes."""

import asyncio
import contextvars
import logging
from collections.abc import Callable

from redis import exceptions
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel

from handoff_mq.concurrency.clock import BEAT
from handoff_mq.concurrency.tasks import cancellable
from handoff_mq.errors import ConfigError, HandoffError, StoreUnavailable
from handoff_mq.store.redis.failures import in_our_terms
from handoff_mq.store.redis.urls import Sentinels

log = logging.getLogger("handoff_mq")

_ANSWER_SECONDS = 2


class Primary:
    """The primary of one service. `on_move` is called when the sentinels name another server."""

    def __init__(self, sentinels: Sentinels, shown: str, on_move: Callable[[], None]) -> None:
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _ANSWER_SECONDS)
        self._sentinel = Sentinel(sentinels.addresses, sentinel_kwargs=sentinels.options | timeouts)
        self._service = sentinels.service
        self._name = f"Sentinel at {shown}"
        self._is_tls: bool = sentinels.options["ssl"]
        self._on_move = on_move
        self._address: tuple[str, int] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def address(self) -> tuple[str, int]:
        try:
            address: tuple[str, int] = await self._sentinel.discover_master(self._service)
        except MasterNotFoundError:
            raise await self._why_not_found() from None
        if self._address not in (None, address):
            self._on_move()
        self._address = address
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(), context=contextvars.Context())
        return address

    async def close(self) -> None:
        watching, self._watching = self._watching, None
        if watching:
            watching.cancel()
            await asyncio.wait([watching])
        for sentinel in self._sentinel.sentinels:
            await sentinel.aclose()

    async def _watch(self) -> None:
        """Keep asking the sentinels, so that we leave a replaced primary promptly.

        After a failover, the old primary takes our writes until a sentinel demotes it, and those
        writes are then lost.
        """
        while True:
            await asyncio.sleep(BEAT)
            try:
                with cancellable():
                    await self.address()
            except (HandoffError, exceptions.RedisError) as error:
                log.debug("the connections that are open stay in use: %s", error)

    async def _why_not_found(self) -> HandoffError:
        """redis-py has one error for every cause, so we ask each sentinel again."""
        tried_tls = None if self._address else self._is_tls
        problems: list[HandoffError] = []
        for sentinel in list(self._sentinel.sentinels):
            try:
                services = await sentinel.sentinel_masters()
            except exceptions.RedisError as error:
                problems.append(in_our_terms(error, self._name, tried_tls))
                continue
            if self._service in services:
                return StoreUnavailable(f"{self._name} knows of no primary that is up")
            problems.append(ConfigError(f"{self._name} has no service named {self._service!r}"))
        refusals = [p for p in problems if not isinstance(p, StoreUnavailable)]
        if self._address and 0 < len(refusals) < len(problems):
            # These settings have worked, perhaps through a sentinel that is down and will return.
            return StoreUnavailable(f"{refusals[0]} (and the other sentinels are unavailable)")
        return (refusals or problems)[0]
