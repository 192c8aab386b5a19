"""Steps that leave writes uncommitted in a connection. Such a step's record never outlives them.

On the store's own database, the record is written in that very transaction, as parts alone: the
execution's row must stay free for the lease. Anywhere else the step is refused. We never commit.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

from handoff_mq.concurrency.retries import HANDLER
from handoff_mq.errors import LeaseLost, TransactionError
from handoff_mq.outbox.access import Access
from handoff_mq.outbox.transactions import probes
from handoff_mq.outbox.transactions.joined import Joined
from handoff_mq.outbox.writer import Outbox
from handoff_mq.records.rows import Change
from handoff_mq.steps.journal import Entry, joined_mark, keys_of
from handoff_mq.steps.open_steps import OpenStep
from handoff_mq.steps.progress import Progress
from handoff_mq.store.leases import outliving

_ADVICE = "commit inside the step's function"


class JoinedSteps:
    """Those of one attempt."""

    def __init__(self, progress: Progress, outbox: Outbox) -> None:
        self.pending: dict[str, tuple[Entry, Any]] = {}
        """The records that have not been seen committed, each with its connection."""
        self._progress = progress
        self._outbox = outbox

    async def before(self, step: OpenStep) -> None:
        """Notes how the step's connections stand."""
        call = step.call
        if self.pending and not call.is_wait and self._outbox.is_on_sqlite:
            held = [tx for _, tx in (await self.still_open()).values()]
            if held and not (call.repeat and any(tx in held for tx in call.made.connections)):
                self.refuse(f"{call.label} cannot be recorded, as SQLite has one writer, and")
        for tx in call.made.connections:
            with suppress(Exception):  # it is broken, and the step will say so better
                step.connections[id(tx)] = tx, await probes.mark(tx, call.caller)

    async def holder(self, step: OpenStep) -> tuple[Any, Access] | None:
        """The connection in which the step has left writes, joined; None if there is none."""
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
        self._raise(f"{problem}; {_ADVICE}. The record cannot join that transaction: {why}")

    async def write(self, step: OpenStep, entry: Entry, tx: Any, access: Access) -> None:
        """The mark is written first. That waits for an earlier attempt's open transaction, which
        may yet commit this very step."""
        progress = self._progress
        execution = progress.lease.record
        await access.write(Change((), {joined_mark(execution): b""}))
        if any(await access.load(keys_of(execution, [entry]), 0)):
            raise LeaseLost(f"an earlier attempt has just committed {step.call.label}")
        await access.write(Change((), entry.parts(execution, progress.payloads)))
        progress.records.apply([entry])
        self.pending[step.call.name] = entry, tx
        for outer in _outer_steps(step):  # whose records must not outlive it either
            outer.connections[id(tx)] = tx, object()

    async def still_open(self) -> dict[str, tuple[Entry, Any]]:
        """Those whose transactions have not ended. One that was rolled back will run again."""
        ended = [name for name, (_, tx) in self.pending.items() if not probes.is_open(tx)]
        for name in await self.uncommitted():
            if name in ended:
                await outliving(self._progress.recorder.give_up(self.pending.pop(name)[0]))
        return self.pending

    async def uncommitted(self) -> list[str]:
        """Asks the store."""
        lease, pending = self._progress.lease, list(self.pending.items())
        keys = [keys_of(lease.record, [entry])[0] for _, (entry, _) in pending]
        found = await lease.repository().load(keys, 0, HANDLER) if keys else []
        for (name, _), part in zip(pending, found, strict=True):
            if part is not None:
                self.pending.pop(name, None)
        return list(self.pending)

    def refuse(self, problem: str) -> NoReturn:
        step = next(iter(self.pending))
        self._raise(f"{problem} the step {step!r} has left writes uncommitted; commit them first")

    def _raise(self, message: str) -> NoReturn:
        self._progress.futile.append(error := TransactionError(message))
        raise error


def rolled_back(step: str, why: str) -> str:
    """The detail of the dead letter, if the transaction has ended with the handler."""
    return (
        f"the step {step!r} left writes uncommitted, and they were rolled back as the handler was "
        f"{why}; {_ADVICE}, or end the transaction before the handler waits"
    )


def _outer_steps(step: OpenStep) -> Iterator[OpenStep]:
    outer = step.outer
    while outer and outer.owner is step.owner:
        yield outer
        outer = outer.outer
