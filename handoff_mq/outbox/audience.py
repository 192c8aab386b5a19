"""What a sender knows of the store's live workers. It looks at most once a second."""

import asyncio
import logging
import math

from handoff_mq.concurrency.clock import BEAT, ticks
from handoff_mq.concurrency.retries import NONE
from handoff_mq.errors import HandoffError
from handoff_mq.settings import Settings
from handoff_mq.store import presence
from handoff_mq.store.repository import CurrentRepository

log = logging.getLogger("handoff_mq")

SECOND_CONNECTION_SECONDS, _SECOND_CONNECTION_PAUSE_MS = 1, 30_000
"""Callers' open transactions may hold all of a pooler's connections, and leave us none."""


class Audience:
    """Tells a send whether its channel has a worker. A look that fails does not fail the send."""

    def __init__(self, settings: Settings, repository: CurrentRepository) -> None:
        self.consumed: set[str] | None = None
        """The channels that had a worker when we last looked; None if we could not tell."""
        self.next_look = -math.inf
        self._settings = settings
        self._repository = repository

    async def look(self, *, in_transaction: bool) -> None:
        self.next_look = ticks() + BEAT * 1000
        may_starve = in_transaction and self._settings.store_kind == "postgres"
        try:
            async with asyncio.timeout(SECOND_CONNECTION_SECONDS if may_starve else None):
                workers = await presence.live_workers(self._repository(), NONE)
            self.consumed = {channel for worker in workers for channel in worker.offers}
        except TimeoutError:
            log.debug("cannot tell whether anyone is listening: no connection is free")
            self.consumed, self.next_look = None, ticks() + _SECOND_CONNECTION_PAUSE_MS
        except HandoffError as error:
            log.debug("cannot tell whether anyone is listening: %s", error)
            self.consumed = None
