"""Who goes next at a limit.

1. Each step has a rank, and none overtakes a suspended step of a lower one. A tenant's new steps
   get one rank each, so a rank is a round in which every tenant has a turn.
2. A handler that has had a permit keeps its rank, so that work which has begun ends first. But it
   joins the next round if another tenant's step is suspended.
3. In one process's memory, the tenant that has gone longest without a permit is next.
4. A free place is left to another tenant's step that has waited longer in another process.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from handoff_mq.limits.rules.usage import Holder

_LONGER_MS = 250
"""A place that changes process is unused for a moment, so it does not for every short step."""
_MOST_TURNS = 1000


class Request(Protocol):
    """A step that waits in memory. `Permit` describes the fields."""

    tenant: int
    rank: int
    handlers_rank: int
    is_return: bool
    since: int


R = TypeVar("R", bound=Request)


class Ranks:
    """What one process remembers of the tenants at one limit."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        self._tidy_at = 0
        self._turns: dict[int, int] = {}
        """For each tenant, the number of its latest permit. The oldest is first."""
        self._permits = 0

    def next(self, request: Request, served: int, suspended: Collection[int]) -> int:
        """`served` is the round under way, and `suspended` has the tenants of the first tickets."""
        tenant = request.tenant
        if request.handlers_rank:
            has_rivals = any(other != tenant for other in suspended)
            return served + 1 if has_rivals else request.handlers_rank
        if len(self._last) > self._tidy_at:
            self._last = {name: rank for name, rank in self._last.items() if rank > served}
            self._tidy_at = 2 * len(self._last) + 16
        self._last[tenant] = max(self._last.get(tenant, 0), served) + 1
        return self._last[tenant]

    def note_turn(self, tenant: int) -> None:
        self._permits += 1
        self._turns.pop(tenant, None)
        self._turns[tenant] = self._permits
        if len(self._turns) > _MOST_TURNS:
            del self._turns[next(iter(self._turns))]

    def in_turn(self, waiting: Sequence[R], first_suspended: int) -> list[R]:
        """Those that are behind a suspended step come last."""
        ahead = Counter[int]()

        def turn(one: R) -> tuple[int, ...]:
            ahead[one.tenant] += 1
            is_behind, last_turn = one.rank > first_suspended, self._turns.get(one.tenant, 0)
            return not one.is_return, is_behind, ahead[one.tenant], last_turn

        return sorted(sorted(waiting, key=lambda one: one.rank), key=turn)


def goes_first(other: Holder, request: Request) -> bool:
    """Whether the next step of another process goes before this one."""
    return other.tenant != request.tenant and 0 < other.since < request.since - _LONGER_MS
