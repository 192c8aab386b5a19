"""Decides, from the journal, what each call of a step gets, and which errors a retry forgets."""

from collections import deque
from collections.abc import Collection, Sequence

from handoff_mq.execution.fingerprint import Fingerprint
from handoff_mq.execution.journal import Entry


class StepRecords:
    """The journal's steps, as one attempt sees them. It does no I/O."""

    def __init__(self, entries: Sequence[Entry], checkpoint_position: int) -> None:
        """`checkpoint_position` is where the journal stood at the checkpoint that we start from."""
        self._latest: dict[str, Entry] = {}
        """For each step, its value, or else the entry that says it started."""
        self._errors: dict[str, list[Entry]] = {}
        self._errors_to_raise: dict[str, deque[Entry]] = {}
        self._unknown: list[Entry] = []
        self._earlier: list[Entry] = []
        self._with_fallback: set[str] = set()
        self._called: set[str] = set()
        self._displaced: dict[bytes, Entry] = {}
        if not entries:
            return
        for entry in entries:
            self.replace(None, entry)
        answered = self._answered()
        for name, errors in self._errors.items():
            # A step that got there in the end goes straight to its value, unless the handler
            # did something else on the way.
            if name in answered or not self._has_value(name):
                self._errors_to_raise[name] = deque(errors)
        for name, entry in self._latest.items():
            if entry.is_open and name not in self._errors:
                self._unknown.append(entry)
            elif not entry.repeat and entry.position > checkpoint_position:
                self._earlier.append(entry)

    def replace(self, started: Entry | None, entry: Entry | None) -> None:
        """Follow a write to the journal, which removed `started`, added `entry`, or both."""
        if started and started.step is not None:
            del self._latest[started.step]
        if entry is None or entry.step is None:
            return
        if entry.error:
            self._errors[entry.step] = [*self._errors.get(entry.step, ()), entry]
        else:
            self._latest[entry.step] = entry

    def take(self, name: str, call: Fingerprint, answers: Collection[str]) -> Entry | None:
        """The record for this call of a step, or None if its function must run.

        `answers` names the steps that it is called as the fallback for.
        """
        self._called.add(name)
        if errors := self._errors_to_raise.get(name):
            return errors.popleft()
        entry = self._latest.get(name)
        if entry and entry.call and entry.call.digest != call.digest:
            self._displaced[entry.call.digest] = entry
        if entry:
            self.mark_answered(answers)
        return entry

    def mark_answered(self, names: Collection[str]) -> None:
        """A fallback for these steps has a record, or is about to."""
        self._with_fallback.update(names)

    def error_count(self, name: str) -> int:
        return len(self._errors.get(name, ()))

    def unknown(self) -> Entry | None:
        """A `repeat=False` step that an earlier attempt started, with no outcome."""
        return self._unknown[0] if self._unknown else None

    def displaced_twin(self, call: Fingerprint) -> Entry | None:
        """The record of this very call, if its name has now been used for another call."""
        return self._displaced.get(call.digest)

    def uncalled_twin(self, call: Fingerprint) -> Entry | None:
        """An earlier attempt's `repeat=False` record of this very call, under an unused name."""
        for entry in self._earlier if call.is_telling else ():
            if entry.call == call and self._called.isdisjoint([entry.step, *entry.inside]):
                return entry
        return None

    def tried_before(self, name: str, call: Fingerprint, *, repeat: bool) -> set[str]:
        """The steps that raised and that this call evidently stands in for.

        That is its own name with other arguments, or, for a step that must not repeat, the same
        function and arguments under another name.
        """
        own = self._errors.get(name, ())
        names = {name} if any(error.call != call for error in own) else set()
        if not repeat and call.is_telling:
            others = self._errors.copy().items()  # another thread may be adding to them
            names |= {n for n, errors in others if n != name and errors[-1].call == call}
        return names

    def errors_to_forget(
        self, unresolved: Collection[str], checkpoint_position: int
    ) -> list[Entry]:
        """After a failed attempt: the errors of the steps that should run again.

        `unresolved` names the steps that the attempt found no way round.
        """
        kept = self._answered() | self._left_behind(checkpoint_position)
        kept.difference_update(unresolved)
        return [e for name, errors in self._errors.items() if name not in kept for e in errors]

    def _answered(self) -> set[str]:
        """The steps for which a fallback was recorded, directly or after others that raised."""
        names = {name for entry in self._latest.copy().values() for name in entry.answers}
        names |= self._with_fallback
        names |= {name for name, errors in self._errors.copy().items() if errors[-1].cut_off_ms}
        waiting = list(names)
        while waiting:
            for error in self._errors.get(waiting.pop(), ()):
                waiting += set(error.answers) - names
                names.update(error.answers)
        return names

    def _left_behind(self, checkpoint_position: int) -> set[str]:
        """The `repeat=False` steps that raised, and that a retry will not come back to.

        Without its error, such a step would look cut off, and hold up every later one.
        """
        return {
            name
            for name, errors in self._errors.items()
            if name in self._latest and self._latest[name].is_open
            if errors[-1].position <= checkpoint_position
            or any(map(self._has_value, errors[-1].inside))
        }

    def _has_value(self, name: str) -> bool:
        return name in self._latest and self._latest[name].value is not None
