"""Derives the ids that must be the same in every replay: `ctx.uuid`, and the keys of keyless sends.

A send with no key is known by where it is made, and not by its content. For a staged send we call
that its *site*: its line of code, the record or step that it comes after, and its number among the
sends from there. Its key also has the *round*, which is the number of the checkpoint before it.
"""

import threading
from contextlib import suppress
from itertools import count
from types import FrameType
from uuid import UUID

from handoff_mq.outbox.outgoing import Outgoing
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import derive_id
from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.open_steps import OpenStep
from handoff_mq.steps.progress import Progress

_AFTER_A_CHECKPOINT = "+"
"""Ends the key of a send that was staged after its own attempt had made a checkpoint."""


def _round(execution: Execution) -> int:
    return execution.checkpoints[-1].number if execution.checkpoints else 0


class Keys:
    """The UUIDs and keys that one attempt gives out. Any thread may use it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._lease = progress.lease
        self._began_as = progress.lease.record
        self._spent: set[str] | None = None
        """The UUIDs of the steps that have been undone. They are read on first use."""
        self._askers: dict[UUID, set[str]] = {}
        """For each UUID, the steps whose functions have asked for it."""
        self._counts: dict[object, int] = {}
        self._opening: dict[str, str] = {}
        """The sites that have staged before this attempt's first checkpoint, with their lines."""
        self._lock = threading.Lock()

    def _derive(self, *names: str) -> str:
        """The creation time tells this execution from a pruned one that had the same key."""
        record = self._lease.record
        return derive_id("", f"{record.envelope.id}/{record.kind}/{record.created_at}", *names)

    def uuid(self, name: str) -> UUID:
        """Returns the same UUID in every replay, until a step that used it is undone.

        A provider answers an idempotency key with what it did the first time. After an undo, that
        has been taken back, so the step needs a new key.
        """
        if self._spent is None:
            entries = self._progress.records.all()
            self._spent = {one for entry in entries if not entry.undo for one in entry.uuids}
        uuids = (UUID(self._derive("uuid", name, *["again"] * n), version=4) for n in count())
        uuid = next(one for one in uuids if one.hex not in self._spent)
        step = self._progress.open.current()
        self._askers.setdefault(uuid, set()).update(step.path if step else ())
        return uuid

    def uuids_used_by(self, step: OpenStep) -> list[str]:
        """Returns the UUIDs to keep in the step's record.

        For a step with an undo, they are those that its function has asked for, or was given in
        any form that can be read. The undo takes them over.
        """
        call, given = step.call, ""
        if not (call.undo and self._askers):
            return [one for undone in call.undoes for one in undone.uuids]
        with suppress(Exception):  # of some object's `__repr__`
            given = repr([call.function, [one.value for one in call.made.members.values()]])
        return [
            uuid.hex
            for uuid, askers in self._askers.copy().items()
            if call.name in askers or str(uuid) in given or uuid.hex in given
        ]

    def sent(self, step: OpenStep, channel: str) -> str:
        """Returns the key of a send that a step makes. It is the same in each try of the step.

        A step that was undone, or that is given other arguments after an error, gets new keys.
        """
        name, records = step.call.name, self._progress.records
        own = step.call.made.fingerprint().members
        others = [e for e in records.named(name) if e.error and e.stands and e.call]
        variant = sum(e.call is not None and e.call.members not in (None, own) for e in others)
        numbers = records.times_undone(name), variant, self._count(step.keyless, channel)
        return self._derive(name, channel, *map(str, numbers))

    def sent_by_format_1(self, step: OpenStep, channel: str, sha256: bytes) -> str:
        """Returns the key that this send had, if the step was first run under format 1."""
        execution, count = self._lease.record, self._count(step.keyless, (channel, sha256))
        digest = self._progress.payloads.cipher.keyed(sha256, execution.envelope.key_id)
        return self._derive(step.call.name, digest.hex(), str(count))

    def staged(self, channel: str, caller: FrameType) -> str:
        """Returns the key of a send that is being staged, from its site and its round."""
        code, step = caller.f_code, self._progress.open.current()
        round_ = _round(self._lease.record)
        line = f"{code.co_qualname}:{caller.f_lineno - code.co_firstlineno}"
        after = f"in {step.call.name}" if step else self._progress.trunk.here().heard.name
        number = self._count(step.keyless if step else self._counts, (channel, line, after, round_))
        site = self._derive(channel, line, after, str(number))
        if round_ != _round(self._began_as):
            return f"{site}.{round_}{_AFTER_A_CHECKPOINT}"
        self._opening[site] = f"line {caller.f_lineno} of {code.co_qualname}"
        return f"{site}.{round_}"

    def _count(self, counts: dict[object, int], what: object) -> int:
        with self._lock:
            counts[what] = counts.get(what, 0) + 1
            return counts[what]

    def withdraw_repeats(self) -> None:
        """Withdraws the sends of earlier attempts that this one has staged again.

        A handler that resumes from a checkpoint comes again to the code above its loop, and for
        the first time to its next round. A line in the loop is known by staging in other rounds.
        """
        if not (self._opening and _round(self._began_as)):
            return
        staging = self._progress.staging
        by_site: dict[str, list[Outgoing]] = {site: [] for site in self._opening}
        for send in staging.everything():
            by_site.get(send.envelope.key.partition(".")[0], []).append(send)
        staging.withdraw([old for site, own in by_site.items() for old in self._repeats(site, own)])

    def _repeats(self, site: str, sends: list[Outgoing]) -> list[Outgoing]:
        """Returns the older sends of a site, if the newest is a repeat of them.

        If nothing shows whether it is, the attempt becomes a dead letter.
        """
        record, newest = self._lease.record, f"{site}.{_round(self._began_as)}"
        older = [send for send in sends if send.envelope.key != newest]
        is_in_a_loop = any(send.envelope.key.endswith(_AFTER_A_CHECKPOINT) for send in sends)
        if is_in_a_loop or not older or len(older) == len(sends):
            return []
        is_one_state = len({send.envelope.checkpoint.sha256 for send in sends}) == 1
        is_unchanged = record.latest.sha256 == self._began_as.latest.sha256
        if is_one_state or is_unchanged or _round(record) > len(sends):
            return older
        if not record.by_name_until:
            command = f"handoff-mq dlq replay {record.envelope.id} --accept-changes"
            detail = (
                f"{self._opening[site]} staged a send with no key before a checkpoint, and "
                "another after resuming from it, and nothing shows whether that is a repeat. Give "
                f"the send a key. To send both: `{command}`."
            )
            self._progress.doom(Refused(Reason.STEP_MISMATCH, detail))
        return []
