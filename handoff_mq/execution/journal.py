"""An execution's journal: its steps and saved sends, as numbered entries.

An entry is one part, in the array that format 1 released and cannot extend. What has been added
since is a map in a second part, which a format 1 process never reads.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from handoff_mq.execution.fingerprint import Fingerprint
from handoff_mq.model import stored
from handoff_mq.model.encryption import Cipher
from handoff_mq.model.envelope import REFERENCE, PayloadRef
from handoff_mq.model.execution import Execution
from handoff_mq.model.rows import PartKey
from handoff_mq.model.status import Reason, Refused
from handoff_mq.model.waits import WAIT, Awaited
from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.storage.fetching import Fetcher
from handoff_mq.storage.listings import NO_LISTING, Listing
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.pools import Load

_ENTRIES_PER_READ = 200
_MISSING = "a recorded step is not in the store"
_ELSEWHERE = b"\xff"
"""Stands for a large value. It is no CBOR, so the first release refuses it."""


class Entry(NamedTuple):
    """A step's start, value or error; a wait's beginning; or the sends saved with a checkpoint."""

    position: int
    step: str | None
    """None for the last two."""
    at: int
    repeat: bool = True
    value: bytes | None = None
    version: int = 0
    """The channel's, if the value is of the channel's own class and so follows its migrations."""
    sends: Sequence[Outgoing] = ()
    error: bytes | None = None
    call: Fingerprint | None = None
    """None if a format 1 process wrote the entry."""
    answers: Sequence[str] = ()
    """The steps that had raised, and that this one is the fallback for."""
    inside: Sequence[str] = ()
    """The steps whose functions called this one."""
    wait: Awaited | None = None
    """The wait as it began. Its end is recorded as the value or error of a step of its name."""
    cut_off_ms: int = 0
    """With an error: the handler cancelled the step after so long, and went on to a wait."""
    took_ms: int = 0
    """How long before `at` the step began."""
    stored_as: PayloadRef | None = None
    """A large value is a payload of its own, whose chunks it shares."""
    listing: Listing = NO_LISTING

    @property
    def name(self) -> str | None:
        return self.wait.name if self.wait else self.step

    @property
    def is_open(self) -> bool:
        """The step has started, and nobody knows whether it took effect."""
        return self.step is not None and self.value is None and self.error is None

    def parts(self, execution: Execution, payloads: Payloads) -> dict[PartKey, bytes]:
        main_key, details_key = _keys(execution, self.position)
        # To format 1, an error must look like an empty list of sends, and not like an open step.
        step = None if self.error else self.step
        sends = [send.to_list() for send in self.sends]
        value = _ELSEWHERE if self.stored_as else self.value
        main = [self.position, step, self.at, self.repeat, value, self.version, sends]
        parts = {main_key: payloads.seal(main_key, main)}
        if self.call:
            parts[details_key] = payloads.seal(details_key, self._details(self.call))
        return parts

    def _details(self, call: Fingerprint) -> dict[str, Any]:
        details = {
            stored.CALL_KEY: [call.function, call.digest, call.is_telling],
            stored.ERROR_KEY: self.error and [self.step, self.error],
            stored.ANSWERS_KEY: list(self.answers),
            stored.INSIDE_KEY: list(self.inside),
            stored.CUT_OFF_KEY: self.cut_off_ms,
            stored.TOOK_KEY: self.took_ms,
            stored.VALUE_KEY: self.stored_as and REFERENCE.write(self.stored_as),
            stored.WAIT_KEY: self.wait and WAIT.write(self.wait),
        }
        return {name: value for name, value in details.items() if value}


def _keys(execution: Execution, position: int) -> tuple[PartKey, PartKey]:
    handoff_id, kind = execution.envelope.id, execution.kind
    main, details = stored.JOURNAL_PART, stored.DETAILS_PART
    return (handoff_id, f"{kind}{main}{position}"), (handoff_id, f"{kind}{details}{position}")


def value_key(execution: Execution, position: int) -> PartKey:
    """It outlives its entry, since a saved send may build on its chunks."""
    return execution.envelope.id, f"{execution.kind}{stored.VALUE_PART}{position}"


def keys_of(execution: Execution, entries: Iterable[Entry]) -> list[PartKey]:
    return [key for entry in entries for key in _keys(execution, entry.position)]


def possible_keys(execution: Execution) -> list[PartKey]:
    """Every key that the journal may have a part under."""
    return [key for n in range(execution.position) for key in _keys(execution, n + 1)]


def _decode(main: list[Any], details: dict[str, Any], cipher: Cipher) -> Entry:
    position, step, at, repeat, value, version, sends, *_added_later = main
    step, error, *_added_later = details.get(stored.ERROR_KEY) or (step, None)
    wait = details.get(stored.WAIT_KEY)
    if step is None and not (sends or wait):  # an error or a wait, whose details are lost
        raise Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    call, stored_as = details.get(stored.CALL_KEY), details.get(stored.VALUE_KEY)
    if value == _ELSEWHERE and not stored_as:
        raise Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    return Entry(
        position,
        step,
        at,
        repeat,
        value,
        version,
        sends=[Outgoing.from_list(send, cipher) for send in sends],
        error=error,
        call=Fingerprint(*call[: len(Fingerprint._fields)]) if call else None,
        answers=details.get(stored.ANSWERS_KEY, ()),
        inside=details.get(stored.INSIDE_KEY, ()),
        cut_off_ms=details.get(stored.CUT_OFF_KEY, 0),
        took_ms=details.get(stored.TOOK_KEY, 0),
        wait=WAIT.read(wait) if wait else None,
        stored_as=REFERENCE.read(stored_as) if stored_as else None,
    )


async def read_journal(load: Load, execution: Execution, payloads: Payloads) -> list[Entry]:
    """Raises `Refused` rather than let a lost or damaged step run again unnoticed."""
    entries, damage = await salvage_journal(load, execution, payloads)
    if damage:
        raise damage
    return entries


async def salvage_journal(
    load: Load, execution: Execution, payloads: Payloads, *, trusting: bool = False
) -> tuple[list[Entry], Refused | None]:
    """The entries that can be read, and what is wrong if that is not all of them."""
    keys = possible_keys(execution) if execution.entries else []
    entries, damage, key_id = [], None, execution.envelope.key_id
    unseal = partial(payloads.unseal, trusting=trusting, is_encrypted=key_id)
    fetcher = Fetcher(load, payloads.cipher, bool(key_id), expanded={})
    for at in range(0, len(keys), 2 * _ENTRIES_PER_READ):
        some = keys[at : at + 2 * _ENTRIES_PER_READ]
        found = list(zip(some, await load(some, 1 << 20), strict=True))
        for (key, main), (details_key, details) in zip(found[::2], found[1::2], strict=True):
            if main is None:
                continue
            try:
                added = {} if details is None else unseal(details_key, details)
                entry = _decode(unseal(key, main), added, payloads.cipher)
                if entry.stored_as:
                    loaded = await fetcher.fetch(
                        value_key(execution, entry.position), entry.stored_as
                    )
                    entry = entry._replace(value=loaded.data, listing=loaded.listing)
                entries.append(entry)
            except Refused as refusal:
                damage = refusal
    if damage is None and len(entries) != execution.entries:
        damage = Refused(Reason.CHECKPOINT_MISSING, _MISSING)
    return entries, damage
