"""The journal as one attempt sees it: which record each call gets. It does no I/O."""

import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import count

from handoff_mq.steps.archive import Archive
from handoff_mq.steps.fingerprint import PATCHED, RUN
from handoff_mq.steps.journal import UNDO_PREFIX, Entry, Journal


class StepRecords:
    """A name's records are its setbacks, each given out once and in order, and then its value."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, Entry] = {}
        self._named: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        self._spent: set[int] = set()
        self._started: dict[int, Entry] = {}
        self._has_nested = False
        self.journal = entries if isinstance(entries, Journal) else Journal(entries)
        self.archive = self.journal.archive
        """The index as it is stored now. The journal's is as it was when the attempt began."""
        self._changed: set[str] = set()
        """The names for the next checkpoint to consider."""
        self._never_archived: set[str] = set()
        self.last_position = 0
        self.apply(self.journal)

    def __contains__(self, position: int) -> bool:
        return position in self._entries

    def get(self, position: int) -> Entry | None:
        return self._entries.get(position)

    def all(self) -> list[Entry]:
        with self._lock:
            return sorted(self._entries.values(), key=lambda entry: entry.position)

    def named(self, name: str) -> list[Entry]:
        with self._lock:
            return list(self._named.get(name, {}).values())

    def apply(self, added: Iterable[Entry], removed: Iterable[Entry] = ()) -> None:
        """Brings this view up to date with a write to the journal."""
        with self._lock:
            for entry in removed:
                if self._entries.pop(entry.position, None):
                    del self._named[entry.name or ""][entry.position]
                    self._started.pop(entry.position, None)
            for entry in added:
                self._has_nested |= bool(entry.inside)
                self.last_position = max(self.last_position, entry.position)
                if entry.is_open:
                    self._started[entry.position] = entry
                self._entries[entry.position] = entry
                self._named[entry.name or ""][entry.position] = entry
                self._changed.add(entry.name or "")

    def to_archive(self, end: int, staged: Collection[Entry]) -> tuple[Archive, set[str]]:
        """Returns the index for a checkpoint at `end`, and the names that it has dealt with."""
        with self._lock:
            changed = {name: list(self._named[name].values()) for name in self._changed if name}
        entries = [entry for own in changed.values() for entry in own]
        needed = [entry for entry in entries if _is_needed(entry)]
        self._never_archived.update(name for entry in needed for name in entry.inside)
        stay = {entry.name or "" for entry in needed} | (changed.keys() & self._never_archived)
        # The last value is where `ctx.now` starts, and the next large one shares the last's chunks.
        values = [e for e in entries if e.value and e.call and e.position <= end]
        last = sorted(values, key=lambda entry: (entry.at, entry.position))[-1:]
        last += sorted((e for e in values if e.stored_as), key=lambda entry: entry.position)[-1:]
        over = {name for name, own in changed.items() if self._is_over(own, end)}
        over -= stay | {entry.name or "" for entry in last}
        names: dict[int, str | None] = {e.position: name for name in over for e in changed[name]}
        unused = set(range(self.archive.end + 1, end + 1)) - {entry.position for entry in staged}
        names |= {position: None for position in unused if position not in self}
        return self.archive.plus(names, end), over | stay

    def _is_over(self, own: list[Entry], end: int) -> bool:
        """Whether a name's entries end in an outcome, and no step around them will run again."""
        if not own or max(entry.position for entry in own) > end:
            return False
        around = (entry for name in own[-1].inside for entry in self.named(name))
        is_shut_in = not own[-1].inside or any(entry.value for entry in around)
        return is_shut_in and any(e.value or e.error or e.is_cut_off for e in own)

    def archived(self, archive: Archive, names: set[str]) -> None:
        """Notes that what `to_archive` returned has been written."""
        with self._lock:
            self.archive = archive
            self._changed -= names

    def next_for(self, name: str) -> Entry | None:
        """Returns what the next call of this name gets: the step's start, if it has no outcome."""
        own = [e for e in self.named(name) if e.step and not e.timeout]
        unspent = [entry for entry in own if entry.position not in self._spent]
        return min(unspent, key=lambda e: (e.is_open, not e.is_setback, e.position), default=None)

    def beginning_of(self, name: str) -> Entry | None:
        return next((entry for entry in self.named(name) if entry.wait), None)

    def spend(self, setback: Entry) -> None:
        """Notes that a setback has been given out, so that the next call gets the next record."""
        self._spent.add(setback.position)

    def enter(self, name: str, *, is_retry: bool) -> list[Entry]:
        """Returns the records of the steps inside a step whose function is about to run.

        After the step's own setback it starts afresh, as a handler does after a failed attempt.
        """
        own = [entry.position for entry in self.named(name) if entry.error or entry.is_cut_off]
        found = []
        for entry in self.all() if self._has_nested else ():
            if entry.inside and entry.inside[-1] == name:
                is_earlier = is_retry or entry.position < max(own, default=0)
                if entry.is_setback and not entry.stands and is_earlier:
                    self._spent.add(entry.position)
                else:
                    self._spent.discard(entry.position)
                    found.append(entry)
        return found

    def times_undone(self, name: str) -> int:
        return next(n for n in count() if not any(e.value for e in self.named(_undo_name(name, n))))

    def next_undo(self, name: str) -> str:
        """Returns the name of the step that would undo this one now."""
        return _undo_name(name, self.times_undone(name))

    def unknown(self) -> list[Entry]:
        """Returns the starts of the `repeat=False` steps that have neither a value nor an error."""
        return [
            started
            for started in list(self._started.values())
            if not any(e.value is not None or e.error for e in self.named(started.step or ""))
        ]


def _is_needed(entry: Entry) -> bool:
    """Whether an attempt may need the entry even if it makes no call of its name."""
    if entry.is_open or (entry.is_setback and not entry.stands):
        return True
    if entry.sends or entry.undo or entry.uuids or entry.is_joined or not entry.code_version:
        return True
    is_undo = (entry.step or "").startswith(UNDO_PREFIX)
    return is_undo or (entry.call is not None and entry.call.function in (RUN, PATCHED))


def _undo_name(step: str, times: int) -> str:
    return UNDO_PREFIX + step + f" #{times + 1}" * bool(times)


def forgotten(entries: Collection[Entry], standing: Collection[int] = ()) -> list[Entry]:
    """Returns the setbacks that a failed attempt forgets.

    They are those that do not stand, and are not inside a step that has a value or whose setback
    stands.
    """
    kept = [e for e in entries if e.value is not None or e.stands or e.position in standing]
    positions, names = {entry.position for entry in kept}, {entry.step for entry in kept}
    return [
        entry
        for entry in entries
        if entry.is_setback and entry.position not in positions and names.isdisjoint(entry.inside)
    ]


def reruns(
    known: Iterable[str], dropped: Iterable[Entry], kept: Iterable[Entry]
) -> tuple[str, ...]:
    """Adds to `known` the names of the dropped records that lie before a kept decision.

    Those steps will run anew before the decision is reached, and that must not count as a mismatch.
    """
    last = max((entry.position for entry in kept if entry.is_decision), default=0)
    names = (entry.name for entry in dropped if entry.name and entry.position < last)
    return tuple(dict.fromkeys([*known, *names]))
