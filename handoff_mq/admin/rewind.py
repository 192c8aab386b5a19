"""Which of a dead execution's steps and checkpoints a replay keeps."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from handoff_mq.errors import ConfigError
from handoff_mq.execution.journal import (
    Entry,
    counted,
    keys_of,
    possible_keys,
    salvage_journal,
    unknown_steps,
)
from handoff_mq.execution.step_records import forgotten, reruns
from handoff_mq.model import cbor
from handoff_mq.model.execution import Execution, Saved
from handoff_mq.model.joins import TIMED_OUT
from handoff_mq.model.mailbox import signal_key
from handoff_mq.model.rows import PartKey
from handoff_mq.model.status import Reason
from handoff_mq.storage.payloads import Payloads
from handoff_mq.storage.repository import Repository


class ReplayOptions(NamedTuple):
    """What an operator may ask of a replay."""

    extend_ms: int | None = None
    rerun_steps: Collection[str] = ()
    from_checkpoint: int | Literal["start"] | None = None
    accept_changes: bool = False


def parse_checkpoint(text: str | None, name: str) -> int | Literal["start"] | None:
    if text is None:
        return None
    if text.strip().lower() == "start":
        return "start"
    if text.strip().isdecimal():
        return int(text)
    raise ConfigError(f"{name} takes a checkpoint's number or 'start', not {text!r}")


class CannotRewind(Exception):
    """Says why not, and what the operator can do instead."""


async def rewind(
    repository: Repository, payloads: Payloads, execution: Execution, options: ReplayOptions
) -> tuple[Execution, list[PartKey]]:
    """The execution as the replay will find it, and the parts to drop for that."""
    entries, damage = await salvage_journal(repository, execution, payloads)
    if damage and options.from_checkpoint != "start":
        fix = "--from-checkpoint start gives up its record and repeats it"
        raise CannotRewind(f"{damage.detail}; {fix}")
    kept = _without_rerun_steps(execution, entries, options.rerun_steps)
    checkpoints = tuple(execution.checkpoints)
    if options.from_checkpoint is not None:
        checkpoints = _checkpoints_up_to(checkpoints, options.from_checkpoint)
        kept = _entries_up_to(kept, checkpoints[-1].position if checkpoints else 0)
    stored = keys_of(execution, entries) + (possible_keys(execution) if damage else [])
    drops = set(stored) - set(keys_of(execution, kept))
    if drops or len(checkpoints) < len(execution.checkpoints):
        execution = execution._replace(stream=None)  # so that what runs again is retracted
    positions = {entry.position for entry in kept}
    last = max([execution.position, *positions])
    dropped = [entry for entry in entries if entry.position not in positions]
    # A wait that is given up asks anew, so its old answer must not answer it.
    drops |= {signal_key(execution.envelope.id, entry.wait.name) for entry in dropped if entry.wait}
    return execution._replace(
        checkpoints=checkpoints,
        entries=counted(kept),
        undos=sum(bool(entry.undo) for entry in kept),
        reruns=reruns(execution.reruns, dropped, kept),
        by_name_until=last if options.accept_changes else execution.by_name_until,
    ), sorted(drops)


def _without_rerun_steps(
    execution: Execution, entries: list[Entry], names: Collection[str]
) -> list[Entry]:
    """A step's value is given up only if the execution died of it, or it is a wait's timeout."""
    spares_values = execution.reason not in (Reason.SCHEMA_MISMATCH, Reason.STEP_MISMATCH)
    answered = {e.step for e in entries if spares_values and e.value is not None}
    waits = _wait_names(entries)
    answered -= {e.step for e in entries if e.step in waits and _has_timed_out(e)}
    kept = [e for e in entries if e.name not in names or _is_spared(e, answered)]
    unknown = [entry.step for entry in unknown_steps(entries)]
    if execution.reason is Reason.STEP_UNKNOWN and unknown and set(names).isdisjoint(unknown):
        typos = sorted(set(names) - {entry.name for entry in entries})
        no_such = "".join(f"it has no step {name!r}, and " for name in typos)
        raise CannotRewind(
            f"{no_such}nobody knows whether the step {' or '.join(map(repr, unknown))} took "
            "effect; if it did not, add --rerun-step NAME"
        )
    return kept


def _is_spared(entry: Entry, answered: Collection[str | None]) -> bool:
    return entry.name in answered and (entry.value is not None or entry.wait is not None)


def _wait_names(entries: list[Entry]) -> set[str]:
    return {entry.wait.name for entry in entries if entry.wait}


def _has_timed_out(entry: Entry) -> bool:
    """For the end of a wait: a signal's says so, and an ask's lists the children that failed."""
    ending = entry.value and cbor.loads(entry.value)
    if type(ending) is list:
        return any(reason == TIMED_OUT for _, reason, *_ in ending)
    return bool(ending == TIMED_OUT)


def _checkpoints_up_to(checkpoints: Sequence[Saved], last: int | str) -> tuple[Saved, ...]:
    numbers = [saved.number for saved in checkpoints]
    if last == "start":
        return ()
    if isinstance(last, str) or last not in numbers:
        choices = ", ".join(["start", *map(str, numbers)])
        raise CannotRewind(f"it has no checkpoint {last}; it keeps {choices}")
    return tuple(saved for saved in checkpoints if saved.number <= last)


def _entries_up_to(entries: list[Entry], position: int) -> list[Entry]:
    """A later wait, patch or `repeat=False` step stays, as do the setbacks that led to it."""
    waits = _wait_names(entries)
    kept = [
        entry
        for entry in entries
        if not entry.is_setback
        if entry.position <= position or not entry.repeat or entry.name in waits or entry.is_patch
    ]
    last = max([position, *(entry.position for entry in kept)])
    kept += [entry for entry in entries if entry.is_setback and entry.position <= last]
    unneeded = {entry.position for entry in forgotten(kept)}
    return [entry for entry in kept if entry.position not in unneeded]
