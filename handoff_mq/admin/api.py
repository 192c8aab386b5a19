"""`mq.admin`."""

from collections.abc import Collection
from typing import Any, Literal

from handoff_mq.admin import family, letters, listing, repairs
from handoff_mq.admin import letters as stamps
from handoff_mq.admin.doctor import Check, examine
from handoff_mq.admin.erasing import Erasure, erase
from handoff_mq.admin.letters import Age, DeadLetter, Filters, Seen
from handoff_mq.admin.overview import Overview, overview
from handoff_mq.admin.repairs import Plan, Repair
from handoff_mq.admin.report import Report, report
from handoff_mq.admin.rewind import ReplayOptions
from handoff_mq.admin.steering import Operator
from handoff_mq.admin.summaries import Explainer, Summary
from handoff_mq.concurrency.retries import BRIEF
from handoff_mq.engine import Engine
from handoff_mq.errors import ConfigError
from handoff_mq.limits import pauses
from handoff_mq.outbox.route import Addressee, route_of
from handoff_mq.payloads import keyring
from handoff_mq.records import names
from handoff_mq.records.durations import Duration, age_to_ms, to_ms
from handoff_mq.records.names import Key, check_id
from handoff_mq.relay.pruning import prune
from handoff_mq.settings import whole_number
from handoff_mq.store.patience import Patience
from handoff_mq.store.port import SCHEMA_VERSION
from handoff_mq.store.sources import source


class Admin:
    """`mq.admin`: what the `handoff-mq` command does. It needs none of your classes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = engine.registry

    async def migrate(self) -> int:
        """Create the store, or bring one of an older format up to date. Returns its version."""
        await self._engine.repository().reach()
        return SCHEMA_VERSION

    def schema_sql(self) -> str:
        """The statements that create a new store, for a migration tool of your own."""
        settings = self._engine.settings
        if settings.store_kind == "redis":
            raise ConfigError("a Redis store has no SQL schema, and needs nothing created")
        return source(settings.store_kind, "schema.sql", settings.namespace)

    async def status(self) -> Overview:
        """Every channel, the alerts that are firing in any process, and the last half hour."""
        repository = self._engine.repository()
        async with Patience(repository, reads=True):  # The counts that follow may be slow.
            await repository.reach()
        await self._engine.counters.write(repository)
        return await overview(repository)

    async def doctor(self) -> list[Check]:
        """Check the store, the broker and the transit."""
        return await examine(self._engine.settings, self._engine.repository, self._registry.routes)

    async def find(self, key: Key) -> list[Summary]:
        """The handoffs that have this key, on any channel, or this id."""
        repository, text = self._engine.repository(), names.check_key(key)
        channels = sorted({queue.channel for queue in (await repository.survey()).heads})
        ids = [names.derive_id(channel, text) for channel in channels if channel]
        if names.HANDOFF_ID.fullmatch(pasted := text.strip().lower()):
            ids.append(pasted)
        found = [records.decisive for records in await repository.read_all(ids)]
        explainer = await Explainer.read(repository, filter(None, found))
        return [Summary.of(record, why=explainer.why(record)) for record in found if record]

    async def handoffs(
        self,
        *,
        channel: str | None = None,
        status: str | None = None,
        older_than: Age | None = None,
        after: Summary | str | None = None,
        limit: int = 100,
    ) -> list[Summary]:
        """A page of handoffs, oldest first. `status` may also be `unfinished`.

        For the next page, pass the last one or its `cursor` as `after`.
        """
        repository, most = self._engine.repository(), whole_number(limit, "limit", least=1)
        query = listing.Query(channel, listing.parse_status(status), older_than)
        cursor = (after.cursor or after.id) if isinstance(after, Summary) else after
        found = await listing.page(
            repository, query, await listing.parse_cursor(repository, cursor), most
        )
        explainer = await Explainer.read(repository, [record for _, record in found])
        return [
            Summary.of(record, why=explainer.why(record), cursor=listing.cursor_of(place))
            for place, record in found
        ]

    async def chain(self, id: str) -> list[Summary]:
        """A handoff's ancestors, itself and its descendants, each with its depth."""
        return await family.chain(self._engine.repository(), check_id(id))

    async def unknown_deliveries(
        self, *, channel: str | None = None, limit: int | None = None
    ) -> list[DeadLetter]:
        """The sinks' deliveries whose outcome is open."""
        return (await letters.unknown(self._engine.repository(), channel, limit))[:limit]

    async def dead_letters(
        self,
        *,
        channel: str | None = None,
        reason: str | None = None,
        older_than: Age | None = None,
        newer_than: Age | None = None,
        limit: int | None = None,
    ) -> list[DeadLetter]:
        """Oldest first. An age is a duration or a moment."""
        filters = Filters(channel, reason, older_than, newer_than)
        found = [letter async for letter in letters.find(self._engine.repository(), filters, limit)]
        return sorted(found, key=lambda letter: letter.died_at)[:limit]

    async def show(self, id: str, *, state: bool = False) -> Report | None:
        """A handoff's records, history, steps and checkpoints; None if there is no such handoff."""
        repository = self._engine.repository()
        records = await repository.read(check_id(id))
        return await report(repository, self._engine.payloads, records, state=state)

    async def replay(
        self,
        id: str,
        *,
        extend: Duration | None = None,
        rerun_steps: Collection[str] = (),
        from_checkpoint: int | Literal["start"] | None = None,
        accept_changes: bool = False,
        dry_run: bool = False,
        seen: Seen | None = None,
    ) -> Repair:
        """Run a dead letter again, with its recorded steps, if its checkpoint is sound.

        With `accept_changes`, the records that it has now are matched by name alone.
        `seen` is the letter from a listing, or the `stamp` from `show`. With it, a handoff that
        has changed since then is skipped, even if it has died again for the same reason.
        """
        if names.is_huge_int(from_checkpoint):
            raise ConfigError(f"from_checkpoint cannot be {names.shown(from_checkpoint)}")
        steps = [rerun_steps] if isinstance(rerun_steps, str) else rerun_steps
        options = ReplayOptions(_extend_ms(extend), steps, from_checkpoint, accept_changes)
        repository = self._engine.repository()
        plan = repairs.replay(repository, self._engine.payloads, self._registry, options)
        return await self._repair(id, plan, seen, dry_run=dry_run)

    async def discard(self, id: str, *, dry_run: bool = False, seen: Seen | None = None) -> Repair:
        """Give up on a dead letter or an unknown delivery. `seen` is as for `replay`."""
        return await self._repair(id, repairs.discard, seen, dry_run=dry_run)

    async def resolve(
        self, id: str, *, delivered: bool, extend: Duration | None = None, seen: Seen | None = None
    ) -> Repair:
        """Settle an unknown delivery: it did arrive, or else it is to be sent again.

        Sending it again after its deadline needs `extend`. `seen` is as for `replay`.
        """
        if not delivered:
            plan = repairs.resend(self._engine.payloads.signer, self._registry, _extend_ms(extend))
            return await self._repair(id, plan, seen)
        if extend is not None:
            raise ConfigError("extend is for sending again, so it cannot go with delivered=True")
        return await self._repair(id, repairs.mark_delivered, seen)

    async def signal(
        self,
        id: str,
        name: str,
        json: str = "null",
        *,
        reason: str = "",
        early: bool = False,
        seen: str | None = None,
    ) -> Repair:
        """Give a wait its value, as JSON text, which is checked against the type that it expects.

        An approval also takes `yes` and `no`, and a `reason` with its refusal.
        Unless `early`, it is refused if the handoff is unknown, or waits for other signals only.
        With `seen`, the `stamp` of a wait from `show`, it answers that wait and no other.
        """
        stamp = "" if seen is None else stamps.parse(seen, "seen")
        operator = self._operator()
        async with Patience(self._engine.repository(), reads=True):
            return await operator.signal(check_id(id), name, json, reason, stamp, early=early)

    async def cancel(
        self, id: str, reason: str = "", *, chain: bool = False, seen: Seen | None = None
    ) -> Repair:
        """As `Handoff.cancel`. An id that the store does not have is refused."""
        stamp = None if seen is None else stamps.parse(seen, "seen")
        async with Patience(self._engine.repository(), reads=True):
            return await self._operator().cancel(check_id(id), reason, stamp, chain=chain)

    async def pause(self, channel: str | Addressee[Any]) -> bool:
        """Let nothing of a channel or sink start, in any worker. False if it was paused already.

        Sends succeed, deadlines run, and running handlers go on.
        """
        return await pauses.set_paused(self._engine.repository(), _name_of(channel), True)

    async def resume(self, channel: str | Addressee[Any]) -> bool:
        """End a pause. False if there was none."""
        return await pauses.set_paused(self._engine.repository(), _name_of(channel), False)

    async def erase(self, subject: Key, *, dry_run: bool = False) -> Erasure:
        """Cancel a subject's live work, and delete the content of all its handoffs.

        It is safe to repeat and to interrupt. It cannot reach backups or other services' stores.
        """
        engine = self._engine
        repository, payloads = engine.repository(), engine.payloads
        return await erase(repository, engine.settings, payloads, subject, dry_run=dry_run)

    async def stop_encrypting(self) -> bool:
        """Let processes write without the store's keys, until one that has keys opens the store.

        It needs no key, and decrypts nothing. False if the store was not encrypted.
        """
        return await self._engine.repository().ask(keyring.switch_off)

    async def stop_signing(self) -> bool:
        """Let processes write without the store's signing keys, until one that has keys opens it.

        It needs no key. False if the store was not signed.
        """
        return await self._engine.repository().ask(keyring.stop_signing)

    def _operator(self) -> Operator:
        return Operator(self._engine.repository(), self._engine.payloads, self._engine.settings)

    async def _repair(
        self, id: str, plan: Plan, seen: Seen | None, *, dry_run: bool = False
    ) -> Repair:
        handoff_id = check_id(id)
        if isinstance(seen, DeadLetter) and seen.id != handoff_id:
            raise ConfigError(f"seen is the letter of {seen.id}, not of {handoff_id}")
        stamp = None if seen is None else stamps.parse(seen, "seen")
        repository = self._engine.repository()
        return await repairs.repair(repository, handoff_id, plan, stamp=stamp, dry_run=dry_run)

    async def prune(self, *, older_than: Duration | None = None) -> int:
        """Remove what finished more than `retention` ago, or `older_than`. Returns how many."""
        retention_ms = self._engine.settings.retention_ms
        if older_than is not None:
            retention_ms = age_to_ms(older_than, "older_than")
        overrule = older_than is not None
        batches = prune(self._engine.repository(), retention_ms, BRIEF, overrule=overrule)
        return sum([count async for count in batches])


def _name_of(channel: str | Addressee[Any]) -> str:
    if isinstance(channel, Addressee):
        return route_of(channel).name
    return names.check_name(channel.strip() if isinstance(channel, str) else channel, "channel")


def _extend_ms(extend: Duration | None) -> int | None:
    return None if extend is None else to_ms(extend, "extend", positive=True)
