"""An execution's journal: its steps, waits and saved sends, as numbered entries.

An entry is two parts: an array, and a map of details. `docs/formats.md` describes both.
"""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cbor2

from handoff_mq.concurrency.retries import BRIEF, RetryBudget
from handoff_mq.outbox.access import Direct
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.payloads.chunks import NO_LISTING, Listing
from handoff_mq.payloads.fetching import Fetcher, ReadAhead
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.payloads.pools import Load
from handoff_mq.payloads.rules.encryption import Cipher
from handoff_mq.records import cbor, stored, subjects
from handoff_mq.records.envelope import REFERENCE, PayloadRef
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import derive_id
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.archive import Archive
from handoff_mq.steps.changes import Mutation
from handoff_mq.steps.fingerprint import Fingerprint
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.awaited import WAIT, Awaited

UNDO_PREFIX = "undo: "
"""Begins the name of the step that undoes another."""
_ENTRIES_PER_READ = 1000
_MISSING = "a recorded step is not in the store"
_ELSEWHERE = b"\xff"
"""Stands for a large value, which is a payload of its own."""


class Entry(NamedTuple):
    """One record: a step's start, value, error or cut-off; a wait's beginning; a timeout that has
    fired; a patch; or the sends that were saved with a checkpoint."""

    position: int
    step: str | None
    """None for a wait's beginning, and for saved sends."""
    at: int
    repeat: bool = True
    value: bytes | None = None
    version: int = 0
    """The channel's version, if the value is of its class and so follows its migrations."""
    sends: Sequence[Outgoing] = ()
    error: bytes | None = None
    call: Fingerprint | None = None
    inside: Sequence[str] = ()
    """The steps whose functions called this one, the outermost first."""
    wait: Awaited | None = None
    """The wait as it began. Its end is recorded as the value or error of a step of its name."""
    took_ms: int = 0
    """How long before `at` the step began."""
    changes: Sequence[Mutation] = ()
    aliases: Sequence[Sequence[Any]] = ()
    """Where its value held the very objects that it had been given. See `changes.py`."""
    code_version: int = 0
    """The channel's version when it was written; 0 in format 1."""
    stands: str = ""
    """For a setback, what the code that received it went on to. It is empty until then."""
    is_cut_off: bool = False
    """The step's caller was cancelled."""
    timeout: int = 0
    """Which of the timeouts around the step has fired, counted from 1."""
    deadlines: Sequence[int] = ()
    """For a wait's beginning: when each of the timeouts around it runs out."""
    lead_ms: int = 0
    """How long its caller had been busy outside any step."""
    is_from_a_thread: bool = False
    """Its caller was in a thread that we cannot watch."""
    is_loose: bool = False
    """It keeps no order: a replay may come to it at any time, or never."""
    is_late: bool = False
    """It was written after a cancel, or while the handoff was being undone."""
    is_decision: bool = False
    """Nothing new may start while a replay has not reached it."""
    is_patch: bool = False
    is_joined: bool = False
    """It was written in the application's transaction, and so is not in the execution's count."""
    undo: Sequence[str] = ()
    """For a step that has one: the names of its undo and of its function, or empty texts."""
    max_attempts: int = 0
    """How many tries that undo has, if it has more than one."""
    uuids: Sequence[str] = ()
    """The values of `ctx.uuid` that a step with an undo has used. The undo's record keeps them."""
    stored_as: PayloadRef | None = None
    """A large value is a payload of its own, whose chunks it shares."""
    listing: Listing = NO_LISTING

    @property
    def name(self) -> str | None:
        return self.wait.name if self.wait else self.step

    @property
    def is_setback(self) -> bool:
        """Whether it is an error, a cut-off or a timeout. See `setbacks.py`."""
        return bool(self.error or self.is_cut_off or self.timeout)

    @property
    def is_open(self) -> bool:
        """Whether it only says that a `repeat=False` step has started."""
        return self.step is not None and self.value is None and not self.is_setback

    @property
    def payload(self) -> bytes | None:
        """The value and the changes, which share chunks if they are large."""
        return cbor2.dumps([self.value, self.changes]) if self.changes else self.value

    def parts(self, execution: Execution, payloads: Payloads) -> dict[PartKey, bytes]:
        main_key, details_key = keys_of(execution, [self])
        sends = [send.to_list() for send in self.sends]
        payload = _ELSEWHERE if self.stored_as else self.payload
        step = None if self.is_setback else self.step  # so that lost details are noticed
        main = [self.position, step, self.at, self.repeat, payload, self.version, sends]
        parts = {main_key: payloads.seal(main_key, main)}
        if self.code_version:
            parts[details_key] = payloads.seal(details_key, self._details())
        if self.sends:
            parts |= subjects.holdings(execution.envelope, (send.envelope for send in self.sends))
        return parts

    def _details(self) -> dict[str, Any]:
        details = {key: getattr(self, name) for key, name in stored.DETAILS.items()} | {
            stored.MADE_BY_KEY: self.call,
            stored.ERROR_KEY: self.is_setback and [self.step, self.error],
            stored.CHANGES_KEY: bool(self.changes),
            stored.VALUE_KEY: self.stored_as and REFERENCE.write(self.stored_as),
            stored.WAIT_KEY: self.wait and WAIT.write(self.wait),
        }
        return {key: value for key, value in details.items() if value}


class Journal(list[Entry]):
    """The entries that an attempt has read, in order, and the index of those that it has not."""

    archive = Archive()


def unknown_steps(entries: Iterable[Entry]) -> list[Entry]:
    """Returns the starts of the `repeat=False` steps that may or may not have taken effect."""
    entries = list(entries)
    ended = {entry.step for entry in entries if entry.value is not None}
    return [entry for entry in entries if entry.is_open and entry.step not in ended]


def _keys(execution: Execution, position: int) -> tuple[PartKey, PartKey]:
    handoff_id, kind = execution.envelope.id, execution.kind
    main, details = stored.JOURNAL_PART, stored.DETAILS_PART
    return (handoff_id, f"{kind}{main}{position}"), (handoff_id, f"{kind}{details}{position}")


def value_key(execution: Execution, position: int) -> PartKey:
    """Names the part for a large value. It outlives its entry, as a send may share its chunks."""
    return execution.envelope.id, f"{execution.kind}{stored.VALUE_PART}{position}"


def keys_of(execution: Execution, entries: Iterable[Entry]) -> list[PartKey]:
    return [
        key
        for entry in entries
        for key in (
            _joined_keys(execution, derive_id("", entry.step or ""))
            if entry.is_joined
            else _keys(execution, entry.position)
        )
    ]


def counted(entries: Iterable[Entry]) -> int:
    """Returns how many of these entries the execution's `entries` counts."""
    return sum(not entry.is_joined for entry in entries)


def joined_mark(execution: Execution) -> PartKey:
    """Names an empty part, which says that there are entries outside the count."""
    return execution.envelope.id, execution.kind + stored.JOINED_MARK


def _joined_keys(execution: Execution, step_hash: str) -> tuple[PartKey, PartKey]:
    handoff_id, kind = execution.envelope.id, execution.kind
    main, details = stored.JOINED_PART, stored.JOINED_DETAILS_PART
    return (handoff_id, kind + main + step_hash), (handoff_id, kind + details + step_hash)


async def _all_joined_keys(
    repository: Repository, execution: Execution, budget: RetryBudget
) -> list[PartKey]:
    """Only an execution that has had an attempt before can have any."""
    if not execution.history or await repository.load([joined_mark(execution)], 0, budget) == [
        None
    ]:
        return []
    prefix = execution.kind + stored.JOINED_PART
    names = await repository.part_names(execution.envelope.id, prefix, budget)
    return [key for name in names for key in _joined_keys(execution, name.removeprefix(prefix))]


def possible_keys(execution: Execution) -> list[PartKey]:
    """Returns every key that the journal may have a part under."""
    return _keys_at(execution, range(1, execution.position + 1))


def _keys_at(execution: Execution, positions: Iterable[int]) -> list[PartKey]:
    return [key for position in positions for key in _keys(execution, position)]


def _decode(main: list[Any], details: dict[str, Any], cipher: Cipher) -> Entry:
    position, step, at, repeat, value, version, sends, *_added_later = main
    step, error, *_added_later = details.get(stored.ERROR_KEY) or (step, None)
    wait = details.get(stored.WAIT_KEY)
    if step is None and not (sends or wait):  # a setback or a wait, whose details are lost
        raise Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    call, stored_as = details.get(stored.MADE_BY_KEY), details.get(stored.VALUE_KEY)
    if value == _ELSEWHERE and not stored_as:
        raise Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    return Entry(
        *(position, step, at, repeat, value, version),
        sends=[Outgoing.from_list(send, cipher) for send in sends],
        error=error,
        call=Fingerprint(*call[: len(Fingerprint._fields)]) if call else None,
        wait=WAIT.read(wait) if wait else None,
        stored_as=REFERENCE.read(stored_as) if stored_as else None,
        **{name: details[key] for key, name in stored.DETAILS.items() if key in details},
    )


def _with_changes(entry: Entry) -> Entry:
    value, changes = cbor.loads(entry.value or b"")
    return entry._replace(value=value, changes=[Mutation(*change) for change in changes])


def _from_format_1(entries: list[Entry], details: list[dict[str, Any]]) -> list[Entry]:
    """Fills in what entries of format 1 lack.

    In that format an error stood if a later step named it, and a cut-off had the form of an error.
    """
    answered = {
        name: e.name for e, d in zip(entries, details, strict=True) for name in d.get("answers", ())
    }
    last_wait = max((entry for entry in entries if entry.wait), default=None)
    found = []
    for entry, its in zip(entries, details, strict=True):
        if not entry.code_version and (call := its.get("call")):
            entry = entry._replace(call=Fingerprint(call[0]))
            if last_wait and entry.error and entry.position < last_wait.position:
                entry = entry._replace(stands=f"the wait {last_wait.name!r}")
            elif entry.error and entry.step in answered:
                entry = entry._replace(stands=f"the step {answered[entry.step]!r}")
            if cut_off_ms := its.get("cut_off"):
                stands = entry.stands or "a wait"
                entry = entry._replace(
                    error=None, is_cut_off=True, took_ms=cut_off_ms, stands=stands
                )
        found.append(entry)
    return found


async def read_journal(
    repository: Repository, execution: Execution, payloads: Payloads, budget: RetryBudget
) -> Journal:
    """Reads the entries that are not archived, or all of them for a clean-up or for undos.

    Raises `Refused` rather than let a lost or damaged step run again.
    """
    archive, load = Archive(), Direct(repository, budget).load
    if not execution.is_winding_up:
        archive = await Archive.read(load, execution, payloads)
    entries, damage = await salvage_journal(repository, execution, payloads, budget, archive)
    # Whether an error of format 1 stands depends on later entries.
    if archive.end and (damage or any(e.is_setback and not e.code_version for e in entries)):
        archive = Archive()
        entries, damage = await salvage_journal(repository, execution, payloads, budget)
    if damage:
        raise damage
    journal = Journal(entries)
    journal.archive = archive
    return journal


async def read_archived(
    load: Load, execution: Execution, payloads: Payloads, positions: Sequence[int]
) -> list[Entry]:
    """Raises `Refused` if one of them is lost or damaged."""
    entries, _, damage = await _read(load, execution, payloads, _keys_at(execution, positions))
    if len(entries) < len(positions):
        raise damage or Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    return entries


async def salvage_journal(
    repository: Repository,
    execution: Execution,
    payloads: Payloads,
    budget: RetryBudget = BRIEF,
    left_out: Archive = Journal.archive,
    *,
    trusting: bool = False,
) -> tuple[list[Entry], Refused | None]:
    """Returns the entries that can be read, and what is wrong if that is not all of them."""
    read = partial(_read, Direct(repository, budget).load, execution, payloads, trusting=trusting)
    keys = _keys_at(execution, left_out.kept(execution.position) if execution.entries else ())
    (entries, details, damage), joined_keys = await asyncio.gather(
        read(keys), _all_joined_keys(repository, execution, budget)
    )
    joined, their_details, their_damage = await read(joined_keys)
    entries, details, damage = entries + joined, details + their_details, damage or their_damage
    if damage is None and counted(entries) + len(left_out) != execution.entries:
        damage = Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    if not all(entry.code_version for entry in entries):
        entries = _from_format_1(entries, details)
    return sorted(entries, key=lambda entry: entry.position), damage


async def _read(
    load: Load,
    execution: Execution,
    payloads: Payloads,
    keys: Sequence[PartKey],
    *,
    trusting: bool = False,
) -> tuple[list[Entry], list[dict[str, Any]], Refused | None]:
    """Returns the sound entries under these pairs of keys, their details, and any damage."""
    decoded, damage, key_id = [], None, execution.envelope.key_id
    unseal = partial(payloads.unseal, trusting=trusting, is_encrypted=key_id)
    for at in range(0, len(keys), 2 * _ENTRIES_PER_READ):
        some = keys[at : at + 2 * _ENTRIES_PER_READ]
        found = list(zip(some, await load(some, min(len(some) << 12, 1 << 20)), strict=True))
        for (key, main), (details_key, details) in zip(found[::2], found[1::2], strict=True):
            try:
                if main is not None:
                    added = {} if details is None else unseal(details_key, details)
                    decoded.append((_decode(unseal(key, main), added, payloads.cipher), added))
            except Refused as refusal:
                damage = refusal
    large = {value_key(execution, e.position): e.stored_as for e, _ in decoded if e.stored_as}
    await (ahead := ReadAhead()).add_payloads(load, large)
    fetcher = Fetcher(ahead.before(load), payloads.cipher, bool(key_id), expanded={})
    entries, all_details = [], []
    for entry, added in decoded:
        try:
            if entry.stored_as:
                loaded = await fetcher.fetch(value_key(execution, entry.position), entry.stored_as)
                entry = entry._replace(value=loaded.data, listing=loaded.listing)
            entries.append(_with_changes(entry) if stored.CHANGES_KEY in added else entry)
            all_details.append(added)
        except Refused as refusal:
            damage = refusal
    return entries, all_details, damage
