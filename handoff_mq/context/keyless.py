"""The keys of sends that were given none. Each is known by its place, and not by its content.

The place of a staged send is its line of code, the record or step that it comes after, and its
number among those. Its key also has the *round*: the number of the checkpoint before it.
"""

import threading
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import derive_id
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.open_steps import OpenStep
from handoff_mq.steps.steps import Steps
from handoff_mq.steps.undoing import times_undone

_AFTER_A_CHECKPOINT = "+"
"""Ends the key of a send that was staged after its own attempt had made a checkpoint."""


def origin_of(execution: Execution) -> str:
    """Tells it from an earlier use of its key that has been pruned."""
    return f"{execution.envelope.id}/{execution.kind}/{execution.created_at}"


def _round(execution: Execution) -> int:
    return execution.checkpoints[-1].number if execution.checkpoints else 0


class Keyless:
    """Those of one attempt."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._lease = steps.progress.lease
        self._first_round, self._first_state = _round(steps.began_as), steps.began_as.latest.sha256
        self._counts: Counter[object] = Counter()
        self._opening: dict[str, str] = {}
        """The lines that have staged before this attempt's first checkpoint, by their places."""
        self._lock = threading.Lock()

    def sent(self, step: OpenStep, channel: str) -> str:
        """The same in each try of a step. A step that was undone, or that is given other
        arguments after an error, sends anew."""
        name, records = step.call.name, self._steps.progress.records
        own = step.call.made.fingerprint().members
        others = [e for e in records.named(name) if e.error and e.stands and e.call]
        variant = sum(e.call is not None and e.call.members not in (None, own) for e in others)
        numbers = times_undone(records, name), variant, self._count(step.keyless, channel)
        return derive_id("", origin_of(self._lease.record), name, channel, *map(str, numbers))

    def sent_by_format_1(self, step: OpenStep, channel: str, sha256: bytes) -> str:
        """The key that the send had, if that format's release made it before it was cut off."""
        execution, count = self._lease.record, self._count(step.keyless, (channel, sha256))
        digest = self._steps.progress.payloads.cipher.keyed(sha256, execution.envelope.key_id)
        return derive_id("", origin_of(execution), step.call.name, digest.hex(), str(count))

    def staged(self, channel: str, caller: FrameType) -> str:
        code, step, round_ = caller.f_code, self._steps.current(), _round(self._lease.record)
        line = f"{code.co_qualname}:{caller.f_lineno - code.co_firstlineno}"
        after = f"in {step.call.name}" if step else self._steps.trunk.here().heard.name
        number = self._count(step.keyless if step else self._counts, (channel, line, after, round_))
        place = derive_id("", origin_of(self._lease.record), channel, line, after, str(number))
        if round_ != self._first_round:
            return f"{place}.{round_}{_AFTER_A_CHECKPOINT}"
        self._opening[place] = f"line {caller.f_lineno} of {code.co_qualname}"
        return f"{place}.{round_}"

    def _count(self, counts: Counter[object], what: object) -> int:
        with self._lock:
            counts[what] += 1
            return counts[what]

    def repeated(self, sends: Iterable[Outgoing]) -> list[Outgoing]:
        """The sends of earlier attempts that this one has staged again, and which it replaces.

        A handler that resumes from a checkpoint comes again to the code above its loop, and for
        the first time to its next round. A line in the loop is known by staging in other rounds.
        """
        if not (self._first_round and self._opening):
            return []
        by_place: dict[str, list[Outgoing]] = {place: [] for place in self._opening}
        for send in sends:
            by_place.get(send.envelope.key.partition(".")[0], []).append(send)
        return [old for place, own in by_place.items() for old in self._repeats(place, own)]

    def _repeats(self, place: str, sends: list[Outgoing]) -> list[Outgoing]:
        record, newest = self._lease.record, f"{place}.{self._first_round}"
        older = [send for send in sends if send.envelope.key != newest]
        is_in_a_loop = any(send.envelope.key.endswith(_AFTER_A_CHECKPOINT) for send in sends)
        if is_in_a_loop or not older or len(older) == len(sends):
            return []
        is_one_state = len({send.envelope.checkpoint.sha256 for send in sends}) == 1
        if is_one_state or _round(record) > len(sends) or record.latest.sha256 == self._first_state:
            return older
        if not record.by_name_until:
            command = f"handoff-mq dlq replay {record.envelope.id} --accept-changes"
            detail = (
                f"{self._opening[place]} staged a send with no key before a checkpoint, and "
                "another after resuming from it, and nothing shows whether that is a repeat. Give "
                f"the send a key. To send both: `{command}`."
            )
            self._steps.progress.doom(Refused(Reason.STEP_MISMATCH, detail))
        return []
