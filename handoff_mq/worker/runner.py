"""What a worker needs from a consumer or a sink."""

from typing import Any, Protocol

from handoff_mq.outbox.route import Route
from handoff_mq.outbox.writer import Completing
from handoff_mq.records.endings import Policy
from handoff_mq.records.queues import Queue
from handoff_mq.store.leases import Lease
from handoff_mq.worker.shim import Shim
from handoff_mq.worker.work import Exit, Work


class ClaimedCall(Protocol):
    """One claimed record, from its checks to its next resting state. It holds the lease."""

    lease: Lease[Any]

    async def run(self, preloaded: bytes | None) -> Any:
        """Check the record, and call the application's function."""

    def revoke(self) -> None:
        """Called first thing at the exit, so that stopped work records nothing more."""

    def completing(self, value: Any, now: int) -> Completing | None:
        """The completion, if it is ready to be written together with others."""

    async def record(self, ended: Exit) -> None:
        """Write the end of the attempt by itself, whatever it takes."""

    def release(self) -> None: ...


class Runner(Protocol):
    """Runs the claimed records of one channel or sink."""

    name: str
    route: Route
    concurrency: int
    per_tenant: int | None
    policy: Policy
    shim: Shim

    def claims(self, queue: Queue) -> Queue | None:
        """The queue that a claim moves this one's rows to; None if they are not ours to take."""

    def holds(self, queue: Queue) -> bool:
        """Whether the queue holds the leases of workers like this one."""

    def begin(self, record: Any, work: Work, now: int) -> ClaimedCall:
        """Take hold of a claimed record's lease."""
