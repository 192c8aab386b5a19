"""Stops a replay that would not repeat what happened, and tells its reader why and what to do."""

import shlex
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NoReturn

from handoff_mq.records.status import Reason, Refused
from handoff_mq.steps.call_queue import Origin
from handoff_mq.steps.fingerprint import Call, Fingerprint, label_of
from handoff_mq.steps.journal import UNDO_PREFIX, Entry
from handoff_mq.steps.open_steps import OpenStep, StepCall
from handoff_mq.steps.progress import Progress
from handoff_mq.steps.replay import Replay

_FRESH = (
    "If that is a time, an id or something that is read anew each time, take it from ctx.now(), "
    "ctx.uuid(name) or a step."
)
_RESUMED = (
    "The handler has resumed from a later checkpoint, with a later state. Skip that call when the "
    "state says that it has been made, or give each such call a name of its own."
)
_REMADE = (
    "Other steps have been undone since, and made again, so it may stand on what was taken back. "
    "It has no undo of its own, so find out whether it is safe to repeat."
)
_DEPLOY = "If the code has changed, guard the change with `if await ctx.patched(name)`, and replay."


class UnknownPatch(Refused):
    """Newer code has worked on the handoff, so it is left to a worker that has that code."""


class Mismatches:
    """The checks of one attempt. No message shows a value."""

    def __init__(self, progress: Progress, *, is_strict: bool, known_patches: set[str]) -> None:
        self.known_patches = known_patches
        """The patches that the channel's handler has asked for in this process."""
        self._progress = progress
        self._is_strict = is_strict
        self._first_position = progress.checkpoint_position

    def is_by_name(self, entry: Entry) -> bool:
        """Whether the record answers any call of its name, and need not be reached."""
        is_older = entry.code_version < self._progress.route.state.version
        is_accepted = entry.position <= self._progress.lease.record.by_name_until
        return is_older or is_accepted or not self._is_strict

    def require_same(
        self, entry: Entry, step: OpenStep, others: Callable[[], Iterable[OpenStep]]
    ) -> None:
        """Stops the attempt unless the call has the recorded function and arguments."""
        call, recorded = step.call, entry.call
        if recorded is None or self.is_by_name(entry):
            return
        if recorded.function != call.made.function:
            how = f"was recorded as a call of {recorded.function}, and is now {call.made.function}"
            self.stop(step.replay, entry, f"{label(entry)} {how}. {_DEPLOY}")
        if differing := call.made.differences(recorded):
            excused = self._excused(
                entry, call.made, [one.call for one in others() if one is not step]
            )
            if names := [n for n in differing if excused.isdisjoint([n, n.partition(".")[0]])]:
                listed = ", ".join(map(_shown, names[:10]))
                how = f"was recorded with another value of {listed}"
                self._stop_at_arguments(step.replay, entry, f"{label(entry)} {how}.")

    def _stop_at_arguments(self, replay: Replay, entry: Entry, what: str) -> NoReturn:
        later = [one for one in self._progress.records.all() if one.position > entry.position]
        if any((one.step or "").startswith(UNDO_PREFIX) for one in later):
            self.stop(replay, entry, f"{what} {_REMADE}", may_accept=False)
        cause = _RESUMED if entry.position <= self._first_position else _FRESH
        self.stop(replay, entry, f"{what} {cause} {_DEPLOY}")

    def _excused(self, entry: Entry, made: Call, others: list[StepCall]) -> set[str]:
        """Returns the members that may differ from the record.

        These are one that is already as the step left it, and one that another open step may have
        been changing. If a checkpoint has come since the record, they are also the state and any
        time.
        """
        now = {name: member.digest for name, member in made.members.items()}
        excused = {
            change.member for change in entry.changes if now.get(change.member) == change.after
        }
        in_use = {id(value) for other in others for value in other.made.mutable().values()}
        excused |= {name for name, value in made.mutable().items() if id(value) in in_use}
        if entry.position <= self._first_position:  # `ctx.now()` is later after a checkpoint
            excused |= {n for n, member in made.members.items() if type(member.value) is datetime}
        return excused | self.in_checkpoint(entry, made)

    def in_checkpoint(self, entry: Entry, made: Call) -> set[str]:
        """Returns the arguments that are the handler's state, if that was saved after the
        record."""
        if entry.position > self._first_position:
            return set()
        return {name for name, value in made.mutable().items() if value is self._progress.state}

    async def require_reached(
        self, replay: Replay, origin: Origin, new: StepCall | None = None
    ) -> None:
        """Stops the attempt if it has skipped a record that it must reach.

        Call it before the `new` step starts, or with none before the completion.
        """
        made = new and replay.unreached and new.made.fingerprint()
        while skipped := self._skipped(replay, new, made or None):
            if await replay.will_reach(skipped, origin):
                continue
            what = f"would start {new.label}" if new else "would complete"
            how = f"the handler {what} without having come to {label(skipped)}, which is recorded"
            if not skipped.is_decision and not (new and self._progress.records.named(new.name)):
                how = f"{new and new.label} is the same call as {label(skipped)}, which is recorded"
                how += " and was not reached, so it seems to have been renamed"
            advice = (
                "If its path depends on something that is read anew each time, read it in a step."
            )
            self.stop(replay, skipped, f"{how}. {_DEPLOY} {advice}")
        if replay.unreached:
            self._require_known_patches(replay)

    def _skipped(
        self, replay: Replay, new: StepCall | None, made: Fingerprint | None
    ) -> Entry | None:
        """Returns an unreached record that forbids going on, if there is one.

        That is a decision, the same call as `new` under another name, or the fallback that the
        handler took when `new` failed before.
        """
        is_rerun = new is not None and new.name in self._progress.lease.record.reruns
        earlier = self._progress.records.named(new.name) if new and replay.unreached else ()
        fallbacks = {entry.stands for entry in earlier if entry.stands}
        for entry in list(replay.unreached.values()):
            is_twin = made and made.whole and entry.call and entry.call.whole == made.whole
            is_renamed = is_twin and entry.name not in replay.called and not entry.is_cut_off
            is_due = not entry.timeout or (entry.stands and entry.step in replay.called)
            is_needed = (entry.is_decision and is_due) or (fallbacks and label(entry) in fallbacks)
            if (is_renamed or is_needed) and not (is_rerun or self.is_by_name(entry)):
                return entry
        return None

    def _require_known_patches(self, replay: Replay) -> None:
        for entry in list(replay.unreached.values()):
            if entry.is_patch and entry.step not in self.known_patches:
                detail = (
                    f"it has the {entry.step}, which this worker's code has not asked for; run it "
                    "on the newer code, and keep that call until the handoffs that have it are over"
                )
                self._progress.doom(UnknownPatch(Reason.STEP_MISMATCH, detail))

    def stop_at_cut_off(self, replay: Replay, entry: Entry) -> NoReturn:
        how = f"was cancelled, and the handler went on to {entry.stands}; now nothing cancels it"
        advice = "Whatever ended it the first time must be a step, a wait or a timeout."
        self.stop(replay, entry, f"{label(entry)} {how}. {advice}", may_accept=False)

    def stop(self, replay: Replay, entry: Entry, why: str, *, may_accept: bool = True) -> NoReturn:
        self._require_known_patches(replay)
        command = f"handoff-mq dlq replay {self._progress.lease.record.envelope.id}"
        accept = f" To go on with the records as they are: `{command} --accept-changes`."
        rerun = f"`{command} --rerun-step {shlex.quote(entry.name or '')}`"
        detail = (
            f"{why} Nothing new was started.{accept * may_accept} To give up that record: {rerun}."
        )
        self._progress.doom(Refused(Reason.STEP_MISMATCH, detail))


def label(entry: Entry) -> str:
    if entry.timeout:
        return f"the timeout around {entry.step!r}"
    return label_of(entry.call.function if entry.call else "", entry.name or "")


def _shown(member: str) -> str:
    return f"`{member}` (in its *args, from 1)" if member.startswith("#") else f"`{member}`"


def why_final(standing: Entry, handoff_id: str) -> str:
    """Explains why there is no retry, when an error that stands has also ended the attempt."""
    command = f"handoff-mq dlq replay {handoff_id} --rerun-step {shlex.quote(standing.step or '')}"
    return (
        f"it came of {label(standing)}, and stands since the handler went on to {standing.stands}, "
        "so a retry would only meet it again. For retries, give that step max_attempts=, or clean "
        f"up with undo=. To call it anew: `{command}`"
    )


def unknown(started: Entry) -> Refused:
    detail = f"the step {started.step!r} started, and nobody knows whether it finished"
    return Refused(Reason.STEP_UNKNOWN, detail)
