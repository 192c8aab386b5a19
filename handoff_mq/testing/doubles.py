"""What a `Sandbox` puts in place of the store, the broker and a newly started worker.

The stores and the transport are the real ones, with a clock that can be moved and messages that can
be repeated.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from sqlite3 import Cursor
from typing import Any, cast

from handoff_mq.brokers.embedded import EmbeddedTransport
from handoff_mq.brokers.port import Message, Published, Receive
from handoff_mq.errors import RowLocked
from handoff_mq.records.durations import LAST_MOMENT
from handoff_mq.records.queues import Phase
from handoff_mq.records.rows import Change, Put, Row
from handoff_mq.settings import Settings
from handoff_mq.state.allowlist import made_at_run_time
from handoff_mq.state.class_names import generic_origin, is_importable, subclasses
from handoff_mq.state.faults import Mismatch
from handoff_mq.state.packages import Packages
from handoff_mq.store import make_store
from handoff_mq.store.port import Heads, Held, Store, Take
from handoff_mq.store.sqlite.store import SqliteStore

_ALL = 1_000_000

_imported_in_a_sandbox: set[str] = set()
"""Kept across sandboxes, so that the second test to meet a late import fails as the first did."""


@dataclass
class Controls:
    """What a test has asked of the store and the broker."""

    shift_ms: int = 0
    duplicates: bool = False
    echoes: list[Message] = field(default_factory=list)
    """To be delivered once more, after their handoffs have run."""


class ShiftedStore(SqliteStore):
    """A SQLite store whose clock a test can move."""

    def __init__(self, controls: Controls, settings: Settings) -> None:
        super().__init__(settings.sqlite_path, settings.namespace)
        self._controls = controls

    def _now(self, db: Cursor) -> int:
        return super()._now(db) + self._controls.shift_ms


class ShiftedServer:
    """A PostgreSQL or Redis store whose clock a test can move, though the server's stays put.

    Rows hold the moved time, as a caller's transaction writes it. So whatever the server would
    decide by its clock is decided here, with scans and guarded writes.
    """

    def __init__(self, controls: Controls, settings: Settings) -> None:
        self._real = make_store(settings)
        self._controls = controls

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    async def now(self) -> int:
        return await self._real.now() + self._controls.shift_ms

    async def heads(self, prefix: str) -> Heads:
        heads = await self._real.heads(prefix)
        return heads._replace(now=heads.now + self._controls.shift_ms)

    async def renew(self, held: Sequence[Held], lease_ms: int) -> list[bool]:
        return await self._real.renew(held, lease_ms + self._controls.shift_ms)

    async def claim(
        self, takes: Sequence[Take], token: int, lease_ms: int, durable: bool = True
    ) -> list[Row]:
        if not self._controls.shift_ms:
            return await self._real.claim(takes, token, lease_ms, durable)
        now, claimed = await self.now(), []
        for source, target, limit in takes:
            for row in await self._real.scan(source, limit, due_by=now):
                taken = Row(row.id, row.kind, target, now + lease_ms, None, token, row.body)
                with suppress(RowLocked):
                    [applied] = await self._real.write([Change([Put(taken, row.token)])])
                    claimed += [taken] * applied
        return claimed

    async def overdue(self, limit: int) -> list[Row]:
        now, queues, _ = await self.heads(Phase.LIVE)
        rows = [r for q in queues for r in await self._real.scan(q, _ALL, due_by=LAST_MOMENT)]
        return [row for row in rows if row.expires_at is not None and row.expires_at <= now][:limit]


def shifted_store(controls: Controls, settings: Settings) -> Store:
    if settings.store_kind == "sqlite":
        return ShiftedStore(controls, settings)
    return cast(Store, ShiftedServer(controls, settings))


class EchoingTransport(EmbeddedTransport):
    """An embedded broker that can deliver each message more than once."""

    def __init__(self, controls: Controls, _settings: Settings, receive: Receive) -> None:
        super().__init__(receive)
        self._controls = controls

    async def publish(self, messages: Sequence[Message]) -> list[Published]:
        if self._controls.duplicates:
            self._controls.echoes += messages
            await super().publish(messages)
        return await super().publish(messages)


class FreshProcess:
    """Refuses the classes that a test's process has, and a newly started worker would not.

    It assumes that such a worker has whatever was loaded when the sandbox opened.
    """

    def __init__(self, packages: Packages) -> None:
        self._packages = packages
        self._modules = sys.modules.keys() - _imported_in_a_sandbox
        self._classes = {id(cls): cls for cls in subclasses(object)}

    def close(self) -> None:
        _imported_in_a_sandbox.update(sys.modules.keys() - self._modules)

    def audit(self, cls: type) -> None:
        """Check a class that is in a state, and that no annotation names."""
        cls = generic_origin(cls)
        if not is_importable(cls):
            if id(cls) in self._classes:
                return
            raise Mismatch(made_at_run_time(cls))
        package = self._packages.package_of(cls.__module__)
        if (needed := package or cls.__module__) in self._modules:
            return
        if not self._packages.is_explicit(package):
            raise Mismatch(
                f"{needed} was first imported inside a sandbox, so a fresh worker would not have "
                f"{cls.__name__}; import it at the top of the application, or list it in types="
            )
