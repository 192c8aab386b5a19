"""Checks what the settings point to, and says how to fix what is wrong."""

import os
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from handoff_mq.admin.overview import overview
from handoff_mq.brokers import make_transport
from handoff_mq.brokers.port import DEAD, Address
from handoff_mq.concurrency.retries import NONE
from handoff_mq.errors import ConfigError, HandoffError
from handoff_mq.records.durations import describe
from handoff_mq.remote.transit import make_transit
from handoff_mq.settings import EMBEDDED, Settings, redact
from handoff_mq.store import make_store
from handoff_mq.store.port import SCHEMA_VERSION, Finding, OtherFormat, ReadOnly, Store, is_refused
from handoff_mq.store.repository import CurrentRepository

_CLOCK_TOLERANCE_MS = 2000
_CLOCK_FIX = "run NTP on both; a deadline= from this machine, or another service's, is that far off"


@dataclass(frozen=True, slots=True)
class Check:
    """One line of what `doctor` reports."""

    subject: str
    ok: bool
    finding: str
    fix: str = ""


async def examine(
    settings: Settings, repository: CurrentRepository, channels: Iterable[str]
) -> list[Check]:
    doctor = _Doctor(settings, repository, set(channels))
    checks = await _guarded("store", doctor.store)
    if settings.broker != EMBEDDED:
        checks += await _guarded("broker", doctor.broker)
    return checks + await _guarded("transit", doctor.transit)


async def _guarded(subject: str, check: Callable[[], Awaitable[list[Check]]]) -> list[Check]:
    try:
        return await check()
    except OtherFormat as error:
        return [Check("schema", False, error.problem, error.fix)]
    except ConfigError as error:
        fix = f"correct the {subject}'s URL or credentials, or its user's permissions"
        return [Check(subject, False, str(error), fix)]
    except HandoffError as error:
        fix = f"start the {subject}, or correct its address"
        if isinstance(error, ReadOnly):
            fix = "use the primary, and ALTER ROLE ... SET default_transaction_read_only = off"
        return [Check(subject, False, str(error), fix)]


async def _open(store: Store) -> list[Check]:
    """The store itself refuses an older format, and migrates nothing."""
    await store.open()
    return []


def _verdict(subject: str, findings: list[Finding], otherwise: str) -> list[Check]:
    checks = [Check(f.subject, not f.is_fault, f.problem, f.fix) for f in findings]
    is_mentioned = any(check.subject == subject for check in checks)
    return checks if is_mentioned else [Check(subject, True, otherwise), *checks]


@dataclass(eq=False)
class _Doctor:
    """One method for each server. It remembers the channels that the store has shown it."""

    _settings: Settings
    _repository: CurrentRepository
    _channels: set[str]

    async def store(self) -> list[Check]:
        settings = self._settings
        if settings.store_kind == "sqlite" and not settings.sqlite_path.exists():
            can = "could" if os.access(settings.sqlite_path.parent, os.W_OK) else "could not"
            problem = f"there is no file {settings.sqlite_path} yet, and this user {can} create it"
            return [Check("store", False, problem, "correct --store, or run handoff-mq migrate")]
        # Not by the repository, whose first call creates or migrates the store.
        store = make_store(replace(settings, allow_data_loss=True))
        try:
            is_there = await store.exists()
            other_format = await _guarded("store", partial(_open, store)) if is_there else []
            risks = await store.inspect()
            findings = risks + await store.examine()
            difference = await store.now() - time.time() * 1000
        finally:
            await store.close()
        if not is_there:
            schema = [self._no_store(findings)]
        elif other_format or is_refused(risks, allow_data_loss=settings.allow_data_loss):
            schema = other_format  # a risk has a line of its own
        else:
            schema = await _guarded("store", self._schema)
        clock = f"the store's clock is {describe(abs(difference))} from this machine's"
        is_far = abs(difference) > _CLOCK_TOLERANCE_MS
        return [
            Check("store", True, f"reached {redact(settings.store)}"),
            *schema,
            *_verdict("durability", findings, "every commit is synced, and nothing is evicted"),
            Check("clock", not is_far, clock, _CLOCK_FIX if is_far else ""),
        ]

    async def _schema(self) -> list[Check]:
        repository = self._repository()
        await repository.reach(NONE)
        self._channels |= {c.name for c in (await overview(repository)).channels if c.name}
        return [Check("schema", True, f"version {SCHEMA_VERSION}")]

    def _no_store(self, findings: list[Finding]) -> Check:
        settings = self._settings
        absence = f"there is no store yet in the namespace {settings.namespace!r}"
        fixes = [f.fix for f in findings if f.is_fault and f.subject in ("permissions", "schema")]
        if settings.store_kind == "sqlite" and not os.access(settings.sqlite_path, os.W_OK):
            fixes.append("let this user write to the file")
        if fixes:
            return Check("schema", False, f"{absence}, and this user cannot create it", fixes[0])
        return Check(
            "schema", False, absence, "correct --store or --namespace, or run handoff-mq migrate"
        )

    async def broker(self) -> list[Check]:
        addresses = [DEAD, *map(Address.channel, sorted(self._channels))]
        if self._settings.service:
            addresses.append(Address.service(self._settings.service))
        transport = make_transport(self._settings, _receive_nothing)
        try:
            await transport.ready()
            faults = await transport.inspect(addresses)
        finally:
            await transport.close()
        fix = "delete the queue; it is declared again, and the relay refills it"
        findings = [Finding(fault, fix, "queues") for fault in faults]
        reached = Check("broker", True, f"reached {redact(self._settings.broker)}")
        return [reached, *_verdict("queues", findings, "all have our arguments")]

    async def transit(self) -> list[Check]:
        if (transit := make_transit(self._settings)) is None:
            return []
        try:
            copies = await transit.names(self._settings.service)
        finally:
            await transit.close()
        finding = f"{redact(self._settings.transit)} has {len(copies)} copies"
        return [Check("transit", True, finding)]


async def _receive_nothing(address: Address, body: bytes) -> NoReturn:
    raise RuntimeError("the doctor consumes no queue")
