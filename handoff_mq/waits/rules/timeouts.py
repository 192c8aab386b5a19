"""What happens when a wait times out, for `ctx.wait`, `ctx.ask` and `ctx.ask_all`.

1. The time is fixed when the wait begins. A suspended execution falls due then, like a retry.
2. A wait for a signal stores a mark under the signal's name, unless a value has come first. So a
   later signal is refused.
3. A wait for children counts each child that had not ended by then as failed, and cancels those
   that are still open.
4. The handler gets a `TimeoutError`, and so does every replay.

An `asyncio.timeout` around a wait is another matter: see `steps/timing_out.py`.
"""

from collections.abc import Iterator, Sequence

from handoff_mq.records.durations import describe
from handoff_mq.records.execution import Execution
from handoff_mq.records.names import new_token
from handoff_mq.records.records import Record, Records
from handoff_mq.waits.rules.awaited import Awaited, WaitKind
from handoff_mq.waits.rules.mailbox import Signal

TIMED_OUT = "timeout"
"""What the journal records: as the ending of a wait for a signal, or as a late child's reason."""
LATE_SIGNAL = "the wait has timed out"
"""What a signaller is told."""


def started(awaited: Awaited, timeout_ms: int | None) -> Awaited:
    """Returns the wait with its timeout running from its beginning."""
    if timeout_ms is None:
        return awaited
    return awaited._replace(until=awaited.since + timeout_ms, timeout=timeout_ms)


def restarted(awaited: Awaited, children: Sequence[Records]) -> Awaited:
    """Returns the wait with its timeout running from an operator's last replay of a child."""
    if awaited.until is None:
        return awaited
    restarts = [at + awaited.timeout for child in children for at in _replays(child)]
    return awaited._replace(until=max([awaited.until, *restarts]))


def mark(awaited: Awaited, now: int) -> Signal:
    """Returns what is stored in place of a signal that has not come."""
    return Signal(awaited.name, new_token(), now, None)


def ended_late(awaited: Awaited, child: Record) -> bool:
    """Whether a child ended too late. The answer does not depend on when a worker looks."""
    return awaited.until is not None and child.due_at >= awaited.until


def cancel_reason(awaited: Awaited) -> str:
    """Returns the reason with which the children that are still open are cancelled."""
    return f"the timeout of its parent's {awaited.name!r} has passed"


def error(awaited: Awaited) -> Exception:
    """Returns what the handler gets. With `return_exceptions`, it gets one for each late child."""
    within = describe(awaited.timeout)
    if awaited.kind == WaitKind.SIGNAL:
        return TimeoutError(f"no signal {awaited.name!r} within {within}")
    return TimeoutError(f"{awaited.channel} did not answer {awaited.name!r} within {within}")


def _replays(child: Records) -> Iterator[int]:
    """Yields the times at which the child was replayed, here or in the service that runs it."""
    yield from (e.at for one in child if one for e in one.history if e.what == "replayed")
    if isinstance(mirror := child.consumer, Execution) and mirror.remote_generation:
        yield mirror.due_at
