"""Everything that must hold before a handler is called. A failed check raises `Refused`."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from handoff_mq.concurrency.clock import ticks
from handoff_mq.concurrency.retries import ENDLESS
from handoff_mq.context.attempt import Attempt
from handoff_mq.errors import MissingKey
from handoff_mq.events.event_log import summarize
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.route import Route
from handoff_mq.payloads import keyring
from handoff_mq.payloads.chunks import Listing
from handoff_mq.payloads.fetching import Loaded
from handoff_mq.payloads.packed import Role, role_of
from handoff_mq.payloads.payloads import Payloads, decode
from handoff_mq.records.endings import How, Outcome
from handoff_mq.records.envelope import Envelope
from handoff_mq.records.execution import Execution
from handoff_mq.records.freshness import staleness, why_no_refresh
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.causes import causes
from handoff_mq.steps.journal import Entry, read_journal
from handoff_mq.steps.recorder import Recorder
from handoff_mq.steps.staging import Staging
from handoff_mq.steps.step_records import StepRecords
from handoff_mq.store.leases import Lease
from handoff_mq.store.repository import Repository
from handoff_mq.telemetry.metrics import Count
from handoff_mq.worker import functions

log = logging.getLogger("handoff_mq")

MISSING_KEY_PAUSE_MS = 10_000
_DAMAGE = (Reason.CHECKSUM_MISMATCH, Reason.CHECKPOINT_MISSING)


class Verified(NamedTuple):
    """What a handler may be called with: its state, its journal, and its state's chunks."""

    state: Any
    entries: list[Entry]
    listing: Listing


class Shim:
    """Checks and loads the handoffs of one channel or sink."""

    def __init__(
        self,
        route: Route,
        repository: Repository,
        payloads: Payloads,
        max_message_bytes: int,
        refresh: Callable[..., Any] | None = None,
        falls_back: bool = False,
    ) -> None:
        self._route = route
        self._repository = repository
        self._access = Direct(repository, ENDLESS)
        self._load = self._access.load
        self.missing_key: tuple[MissingKey, float] | None = None
        """The last missing key for which work was handed back, and when, in `ticks`."""
        self._clock = repository.clock
        self._metrics = repository.metrics
        self._payloads = payloads
        self._max_message_bytes = max_message_bytes
        self._refresh = refresh
        self._falls_back = falls_back

    async def sent_state(self, envelope: Envelope, preloaded: bytes | None) -> Any:
        """Checks and loads a sink's state. A sink has no checkpoints, steps or refresh."""
        self._check_envelope(envelope)
        await self._require_keys(envelope)
        ref, schema = envelope.checkpoint, self._route.state
        return await self._payloads.read(self._load, envelope, Role.SENT, ref, schema, preloaded)

    def _require_keys(self, envelope: Envelope) -> Awaitable[None]:
        """Raises unless this worker has the keys that the store requires.

        One that has signing keys has just verified the envelope, so those need no check.
        """
        signs = not self._payloads.signer.has_keys
        return keyring.require(self._access.rows, self._payloads, envelope.key_id, signs=signs)

    async def verify(self, lease: Lease[Execution], preloaded: bytes | None) -> Verified:
        execution = lease.record
        self._check_envelope(execution.envelope)
        self._staleness_to_mend(execution)
        await self._require_keys(execution.envelope)
        entries: list[Entry] = []
        if execution.entries or execution.history:
            entries = await read_journal(self._repository, execution, self._payloads, ENDLESS)
        if execution.history and not execution.stream:
            await self._recover_stream(lease)
        loaded, entries = await self._latest_sound(lease, entries, preloaded)
        state = await decode(self._route.state, loaded.data, lease.record.latest.version)
        return Verified(state, entries, loaded.listing)

    def lacking_key(self, envelope: Envelope, error: BaseException) -> Outcome | None:
        """If the error is a missing key, returns an outcome that waits for a worker with it."""
        lack = next((cause for cause in causes(error) if isinstance(cause, MissingKey)), None)
        if lack is None:
            return None
        log.error("%s: %s must wait: %s", envelope.channel, envelope.id, lack)
        self.missing_key = lack.with_traceback(None), ticks()
        return Outcome(How.OUTAGE, str(lack), delay_ms=MISSING_KEY_PAUSE_MS)

    async def _recover_stream(self, lease: Lease[Execution]) -> None:
        """Rebuilds the summary of the events from their parts.

        A rollback drops that summary, and version 0.1.0 may have stored the record without it.
        """
        if any(event.what in ("lease_lost", "replayed") for event in lease.record.history):
            stream = await summarize(self._load, self._payloads, lease.record.envelope.id)
            lease.record = lease.record.changed(stream=stream)

    async def freshen(self, attempt: Attempt, state: Any) -> Any:
        """The state to run with: the verified one, or what the refresh function makes of it."""
        lease = attempt.lease
        while (why := self._staleness_to_mend(lease.record)) and self._refresh:
            fresh = await functions.call(self._refresh, state)
            encoded = await self._payloads.encode(self._route.name, self._route.state, fresh)
            ttl_ms = lease.record.envelope.ttl or self._route.ttl_ms or 0
            await attempt.progress.recorder.refresh(encoded, ttl_ms, why)
            state = await decode(self._route.state, encoded.data, encoded.checkpoint.version)
        return state

    def staleness(self, execution: Execution) -> str | None:
        if execution.envelope.deadline is None or execution.is_winding_up:
            return None
        envelope, now = execution.envelope, self._clock.now()
        why = staleness(envelope, now, self._route.margin_ms)
        if why and not staleness(envelope, now):
            self._metrics.count(Count.WITHIN_MARGIN, envelope.channel)
        return why

    def _check_envelope(self, envelope: Envelope) -> None:
        self._payloads.signer.verify(envelope)
        size, limit = len(envelope.encode()) + 1, self._max_message_bytes
        if size > limit:
            detail = f"the envelope has {size:,} bytes; max_message_bytes here is {limit:,}"
            raise Refused(Reason.OVERSIZE, detail)
        self._metrics.check_headroom(envelope.channel, "envelope", size, limit)

    def _staleness_to_mend(self, execution: Execution) -> str | None:
        """Why the state needs a refresh. Refuses a stale one that cannot have one."""
        if execution.envelope.deadline is None and not execution.needs_refresh:
            return None
        if execution.is_winding_up:
            return None
        obstacle = why_no_refresh(execution, has_refresh=self._refresh is not None)
        if obstacle is None:
            why = staleness(execution.envelope, self._clock.now(), self._route.margin_ms)
            return why or ("the handler found it stale" if execution.needs_refresh else None)
        if why := self.staleness(execution):
            raise Refused(Reason.EXPIRED, why + obstacle)
        return None

    async def _latest_sound(
        self, lease: Lease[Execution], entries: list[Entry], preloaded: bytes | None
    ) -> tuple[Loaded, list[Entry]]:
        """The latest state or, with `on_corrupt="last_good"`, the latest that is not damaged."""
        stored = tried = lease.record
        first_damage = None
        while True:
            try:
                loaded = await self._payloads.fetch_to_use(
                    self._load, stored.envelope, role_of(tried), tried.latest, preloaded
                )
                break
            except Refused as refusal:
                if refusal.reason not in _DAMAGE or not stored.checkpoints:
                    raise
                first_damage = first_damage or refusal
                # The sent state is a fallback only for checkpoint 1, as others have been dropped.
                numbers = [saved.number for saved in tried.checkpoints]
                has_older = len(numbers) > 1 or numbers == [1]
                if not (self._falls_back and has_older):
                    self._metrics.count(Count.NO_READABLE_CHECKPOINT, self._route.name)
                    raise first_damage from None
                tried, preloaded = tried.changed(checkpoints=tried.checkpoints[:-1]), None
        if first_damage is None:
            return loaded, entries

        # Steps keep their records, as after a crash. Sends that were only staged are staged again.
        position = tried.checkpoints[-1].position if tried.checkpoints else 0
        dropped = [e for e in entries if e.step is None and e.sends and e.position > position]
        why = f"checkpoint {stored.checkpoints[-1].number} is unreadable: {first_damage.detail}"
        recorder = Recorder(
            lease, self._payloads, StepRecords(entries), Staging(()), self._route.state.version
        )
        await recorder.fall_back(tried.checkpoints, dropped, why)
        log.warning(
            "%s: %s resumes from an older checkpoint; %s", self._route.name, stored.envelope.id, why
        )
        self._metrics.count(Count.FALLBACK, self._route.name)
        return loaded, await read_journal(self._repository, lease.record, self._payloads, ENDLESS)
