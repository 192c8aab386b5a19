"""Brings a store from format 1 to format 2. No other code knows how format 1 stored its rows.

1. It waits until no worker of the older release has a heartbeat.
2. The **fence** is one atomic write. It sets the old rows aside, and makes every statement of an
   older process fail. From then on the store has both versions, and no process of this release
   uses it either.
3. The rows are moved in batches. Each batch is one atomic write, which removes the old rows and
   inserts the new. Parts stay as they are, so no key is needed.
4. The last write removes the old version.

So it may be killed at any point and run again, and any number of processes may run it at once.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

from handoff_mq.concurrency.clock import BEAT, POLL
from handoff_mq.errors import ConfigError
from handoff_mq.records.rows import Row
from handoff_mq.settings import Settings
from handoff_mq.store.migration import format_1
from handoff_mq.store.port import OlderFormat

log = logging.getLogger("handoff_mq")


class Migration(Protocol):
    """One kind of store's side of it. Each method does nothing if its work has been done."""

    async def heartbeats(self) -> list[Row]:
        """The unexpired rows of `format_1.HEARTBEATS`; none once the store is fenced."""

    async def fence(self, older: OlderFormat) -> int:
        """Returns how many rows are left to move. A refusal starts with the problem of `older`."""

    async def move(self) -> int:
        """Converts up to `format_1.BATCH` rows. Returns how many, or 0 when none is left."""

    async def finish(self) -> None: ...

    async def close(self) -> None: ...


async def migrate(settings: Settings, older: OlderFormat, on_progress: Callable[[], None]) -> None:
    migration = _make(settings)
    try:
        await _until_unused(migration, older, on_progress)
        total, moved, shown_at = await migration.fence(older), 0, time.monotonic()
        log.warning("%s, and is being migrated: %s rows", older.problem, f"{total:,}")
        while count := await migration.move():
            moved += count
            on_progress()
            if time.monotonic() > shown_at + BEAT:
                shown_at = time.monotonic()
                log.warning("migrated %s of %s rows", f"{moved:,}", f"{total:,}")
        await migration.finish()
    except OlderFormat:
        raise
    except ConfigError as refusal:
        problem = f"{older.problem}, and this user may not migrate it ({refusal})"
        raise OlderFormat(problem, "run handoff-mq migrate as the store's owner") from None
    finally:
        await migration.close()


async def _until_unused(
    migration: Migration, older: OlderFormat, on_progress: Callable[[], None]
) -> None:
    """A killed worker's heartbeat lapses. One that is renewed meanwhile shows a live worker."""
    first = found = await migration.heartbeats()
    give_up = time.monotonic() + format_1.HEARTBEAT_SECONDS
    while found and time.monotonic() < give_up:
        await asyncio.sleep(POLL)
        on_progress()
        found = await migration.heartbeats()
        if renewed := set(found).difference(first):
            raise format_1.in_use(older, renewed.pop())


def _make(settings: Settings) -> Migration:
    if settings.store_kind == "sqlite":
        from handoff_mq.store.migration.sqlite import SqliteMigration

        return SqliteMigration(settings.sqlite_path, settings.namespace)
    if settings.store_kind == "redis":
        from handoff_mq.store.migration.redis import RedisMigration

        return RedisMigration(settings.store, settings.namespace)
    from handoff_mq.store.migration.postgres import PostgresMigration

    return PostgresMigration(settings.store, settings.namespace)
