"""Which of a dead execution's steps and checkpoints a replay keeps."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from handoff_mq.errors import ConfigError
from handoff_mq.payloads.payloads import Payloads
from handoff_mq.records import cbor
from handoff_mq.records.execution import Execution, Saved
from handoff_mq.records.rows import PartKey
from handoff_mq.records.status import Reason
from handoff_mq.steps.archive import page_keys
from handoff_mq.steps.journal import (
    Entry,
    counted,
    keys_of,
    possible_keys,
    salvage_journal,
    unknown_steps,
)
from handoff_mq.steps.step_records import forgotten, reruns
from handoff_mq.store.repository import Repository
from handoff_mq.waits.rules.awaited import WaitKind
from handoff_mq.waits.rules.mailbox import signal_key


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


class CannotRepair(Exception):
    """A repair is refused. The message says why, and what the operator can do instead.

    Where that advice names a flag of the command, `in_console` names the console's control instead.
    """

    def __init__(self, why: str, advice: str = "", *, in_console: str = "") -> None:
        super().__init__(f"{why}; {advice}" if advice else why)
        self.console_detail = in_console and f"{why}; {in_console}"


async def rewind(
    repository: Repository, payloads: Payloads, execution: Execution, options: ReplayOptions
) -> tuple[Execution, list[PartKey]]:
    """The execution as the replay will find it, and the parts to drop for that."""
    entries, damage = await salvage_journal(repository, execution, payloads)
    if damage and options.from_checkpoint != "start":
        raise CannotRepair(
            damage.detail,
            "--from-checkpoint start gives up its record and repeats it",
            in_console='"Start from: the beginning" gives up its record and repeats it',
        )
    kept = _without_rerun_steps(execution, entries, options.rerun_steps)
    checkpoints = tuple(execution.checkpoints)
    if options.from_checkpoint is not None:
        checkpoints = _checkpoints_up_to(checkpoints, options.from_checkpoint)
        kept = _entries_up_to(kept, checkpoints[-1].position if checkpoints else 0)
    stored = keys_of(execution, entries) + (possible_keys(execution) if damage else [])
    drops = set(stored) - set(keys_of(execution, kept))
    if drops or len(checkpoints) < len(execution.checkpoints):
        execution = execution.changed(stream=None)  # so that what runs again is retracted
    positions = {entry.position for entry in kept}
    last = max([execution.position, *positions])
    dropped = [entry for entry in entries if entry.position not in positions]
    # A wait that is given up asks anew, so its old answer and its old prompt go with it.
    given_up = _wait_names(dropped)
    drops |= {signal_key(execution.envelope.id, name) for name in given_up}
    drops.update(page_keys(execution, execution.position) if execution.checkpoints else ())
    return execution.changed(
        checkpoints=checkpoints,
        waits=tuple(wait for wait in execution.waits if wait.name not in given_up),
        entries=counted(kept),
        undos=sum(bool(entry.undo) for entry in kept),
        reruns=reruns(execution.reruns, dropped, kept),
        by_name_until=last if options.accept_changes else execution.by_name_until,
    ), sorted(drops)


def rerunnable(execution: Execution, entries: list[Entry]) -> list[str]:
    """The names whose records an operator may give up.

    A step that returned, or an ask whose children all did, has had its effect. It is given up only
    if the execution died of a record. Any other wait can always be asked anew.
    """
    waits = {entry.wait.name: entry.wait.kind for entry in entries if entry.wait}
    done = set()
    if execution.reason not in (Reason.SCHEMA_MISMATCH, Reason.STEP_MISMATCH):
        done = {
            entry.name
            for entry in entries
            if entry.value is not None
            if entry.name not in waits
            or (waits[entry.name] == WaitKind.ASK and not cbor.loads(entry.value))
        }
    return list(dict.fromkeys(e.name for e in entries if e.name and e.name not in done))


def _without_rerun_steps(
    execution: Execution, entries: list[Entry], names: Collection[str]
) -> list[Entry]:
    """The entries that are not of these steps. It refuses a name that would not run again."""
    recorded, choices = {entry.name for entry in entries}, rerunnable(execution, entries)
    # The step that failed the last attempt may have no record, and then runs anyway.
    typos = sorted(set(names) - recorded - {execution.failed_step})
    no_such = "".join(f"it has no step {name!r}, and " for name in typos)
    unknown = [entry.step for entry in unknown_steps(entries)]
    if execution.reason is Reason.STEP_UNKNOWN and unknown and set(names).isdisjoint(unknown):
        raise CannotRepair(
            f"{no_such}nobody knows whether the step {' or '.join(map(repr, unknown))} took effect",
            "if it did not, add --rerun-step NAME",
            in_console='if it did not, tick "Run it again" for that step on its page',
        )
    if typos and (others := [repr(name) for name in choices if name not in names]):
        raise CannotRepair(f"{no_such}would keep its record of {', '.join(others[:10])}")
    if done := [repr(name) for name in names if name in recorded and name not in choices]:
        raise CannotRepair(
            f"{', '.join(done)} has succeeded, and would not run again; replay without naming it"
        )
    return [entry for entry in entries if entry.name not in names]


def _wait_names(entries: list[Entry]) -> set[str]:
    return {entry.wait.name for entry in entries if entry.wait}


def _checkpoints_up_to(checkpoints: Sequence[Saved], last: int | str) -> tuple[Saved, ...]:
    numbers = [saved.number for saved in checkpoints]
    if last == "start":
        return ()
    if isinstance(last, str) or last not in numbers:
        choices = ", ".join(["start", *map(str, numbers)])
        raise CannotRepair(f"it has no checkpoint {last}; it keeps {choices}")
    return tuple(saved for saved in checkpoints if saved.number <= last)


def _entries_up_to(entries: list[Entry], position: int) -> list[Entry]:
    """The entries that a rollback to `position` keeps.

    A later wait, patch or `repeat=False` step stays too, with the recorded errors that led to it.
    """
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
