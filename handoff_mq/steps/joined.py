"""Keeps the record of a step from outliving the writes that the step has left uncommitted.

On the store's own database, the record *joins* that transaction. It is written as parts alone,
since a lock on the execution's row would keep the lease from being renewed. On any other database
the step is refused. We never commit.
"""

from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.errors import LeaseLost, TransactionError
from handoff_mq.outbox.access import Access
from handoff_mq.outbox.transactions import probes
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records.rows import Change
from handoff_mq.steps.journal import Entry, joined_mark, keys_of
from handoff_mq.steps.open_steps import OpenStep, outwards
from handoff_mq.steps.progress import Progress
from handoff_mq.store.leases import outliving

_ADVICE = "commit inside the step's function"


class JoinedSteps:
    """The steps of one attempt whose records are in the application's transactions."""

    def __init__(self, progress: Progress, outbox: Outbox) -> None:
        self.pending: dict[str, tuple[Entry, Any]] = {}
        """The records that have not been seen committed, each with its connection."""
        self._progress = progress
        self._outbox = outbox

    async def before(self, step: OpenStep) -> None:
        """Notes how the step's connections stand, to tell later whether it has written to them."""
        call = step.call
        if self.pending and not call.is_wait and self._outbox.is_on_sqlite:
            held = [tx for _, tx in (await self.still_open()).values()]
            if held and not (call.repeat and any(tx in held for tx in call.made.connections)):
                self.refuse(f"{call.label} cannot be recorded, as SQLite has one writer, and")
        for tx in call.made.connections:
            with suppress(Exception):  # it is broken, and the step will say so better
                step.connections[id(tx)] = tx, await probes.mark(tx, call.caller)

    async def holder(self, step: OpenStep) -> tuple[Any, Access] | None:
        """Joins the transaction in which the step has left writes, or returns None."""
        call, written = step.call, []
        for tx, before in step.connections.values():
            with suppress(Exception):  # its transaction has failed, and will never commit
                written += [tx] * await probes.has_written(tx, call.caller, before)
        if not written:
            return None
        why = "it has an undo, or is one" if call.undo or call.undoes else "it has several"
        if len(written) == 1 and not (call.undo or call.undoes):
            try:
                access = await self._outbox.join(written[0], call.caller)
                if isinstance(access, Joined):
                    return written[0], access
                why = "Redis has no rollback"
            except TransactionError as refusal:
                why = str(refusal)
        problem = f"{call.label} has left writes uncommitted, which its record would outlive"
        message = f"{problem}; {_ADVICE}. The record cannot join that transaction: {why}"
        raise self._progress.without_retry(TransactionError(message))

    async def write(self, step: OpenStep, entry: Entry, tx: Any, access: Access) -> None:
        """Writes the step's record in the transaction.

        An earlier attempt may still have a transaction open, and may yet commit this very step.
        Both write the same mark first, so this one waits for the other to end, and then looks for
        its record.
        """
        progress = self._progress
        execution = progress.lease.record
        await access.write(Change((), {joined_mark(execution): b""}))
        if any(await access.load(keys_of(execution, [entry]), 0)):
            raise LeaseLost(f"an earlier attempt has just committed {step.call.label}")
        await access.write(Change((), entry.parts(execution, progress.payloads)))
        progress.records.apply([entry])
        self.pending[step.call.name] = entry, tx
        # The records of the steps around it must not outlive the transaction either.
        for outer in takewhile(lambda one: one.owner is step.owner, outwards(step.outer)):
            outer.connections[id(tx)] = tx, object()

    async def still_open(self) -> dict[str, tuple[Entry, Any]]:
        """Returns the records whose transactions have not ended.

        A record that was rolled back is given up, so that its step runs again.
        """
        ended = [name for name, (_, tx) in self.pending.items() if not probes.is_open(tx)]
        for name in await self.uncommitted():
            if name in ended:
                await outliving(self._progress.recorder.give_up(self.pending.pop(name)[0]))
        return self.pending

    async def uncommitted(self) -> list[str]:
        """Returns the names of the pending steps whose records the store does not show."""
        lease, pending = self._progress.lease, list(self.pending.items())
        keys = [keys_of(lease.record, [entry])[0] for _, (entry, _) in pending]
        found = await lease.repository().load(keys, 0, HANDLER) if keys else []
        for (name, _), part in zip(pending, found, strict=True):
            if part is not None:
                self.pending.pop(name, None)
        return list(self.pending)

    def refuse(self, problem: str) -> NoReturn:
        step = next(iter(self.pending))
        message = f"{problem} the step {step!r} has left writes uncommitted; commit them first"
        raise self._progress.without_retry(TransactionError(message))


def rolled_back(step: str, why: str) -> str:
    """Returns the dead letter's detail, for a transaction that has ended with the handler."""
    return (
        f"the step {step!r} left writes uncommitted, and they were rolled back as the handler was "
        f"{why}; {_ADVICE}, or end the transaction before the handler waits"
    )
