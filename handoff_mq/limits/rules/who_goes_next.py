"""Who goes next at a limit.

A step's rank is its number among all that wait for the limit, in any process. A step that is
suspended leaves a ticket, and `limits/ticket_caller.py` wakes those by rank, the lowest first.

1. No step overtakes a suspended step of a lower rank. A tenant's new steps get one rank each, so a
   rank is a round in which every tenant has a turn.
2. A handler that has had a permit keeps its rank, so that work which has begun ends first. But it
   joins the next round if another tenant's step is suspended, or once it has waited long.
3. In one process's memory, the tenant that has gone longest without a permit is next.
4. A free permit is left to another tenant's step that has waited longer in another process.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from handoff_mq.limits.rules.usage import Holder, Usage

_LONGER_MS = 250
"""How much longer, in rule 4. It is not 0, as a permit lies unused while it changes process."""
_MOST_TURNS = 1000


class Candidate(Protocol):
    """A step that waits in memory. `Permit` describes the fields."""

    tokens: int
    tenant: int
    rank: int
    handlers_rank: int
    is_return: bool
    since: int


R = TypeVar("R", bound=Candidate)


class Ranks:
    """What one process remembers of the tenants at one limit."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        self._tidy_at = 0
        self._turns: dict[int, int] = {}
        """For each tenant, the number of its latest permit. The oldest is first."""
        self._permits = 0

    def assign(self, request: Candidate, served: int, suspended: Collection[int]) -> int:
        """Returns the rank for a step that has just asked.

        `served` is the round under way, and `suspended` has the tenants of the first tickets.
        """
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
        """Sorts the steps that wait in this process.

        Those that take back a lent permit come first, and those that are behind a suspended step
        last. In between, tenants take turns.
        """
        ahead = Counter[int]()

        def turn(one: R) -> tuple[int, ...]:
            ahead[one.tenant] += 1
            is_behind, last_turn = one.rank > first_suspended, self._turns.get(one.tenant, 0)
            return not one.is_return, is_behind, ahead[one.tenant], last_turn

        return sorted(sorted(waiting, key=lambda one: one.rank), key=turn)


def choose(
    in_turn: Sequence[R], usage: Usage, own: str, held: int, first_suspended: int, now: int
) -> tuple[list[R], int]:
    """Returns the steps that start now, and when the rates will allow the next one.

    It counts them in `usage`. `own` names this process among the limit's holders, and `held` is how
    many permits it has. The first step that cannot start holds up the rest, so that small steps
    cannot starve a large one.
    """
    others = [share for name, share in usage.holders.items() if name != own]
    free = usage.quota.concurrency - sum(share.permits for share in others) - held
    chosen: list[R] = []
    for request in in_turn:
        room_at = now if request.is_return else usage.room_at(request.tokens, now)
        left_to_others = sum(_goes_first(share, request) for share in others)
        is_full = usage.quota.concurrency and len(chosen) + left_to_others >= free
        if room_at > now or is_full or request.rank > first_suspended:
            return chosen, room_at
        count(request, usage, now)
        chosen.append(request)
    return chosen, now


def count(request: Candidate, usage: Usage, now: int) -> None:
    """Counts a step that starts in the rates, unless it only takes back a permit that it lent."""
    if not request.is_return:
        usage.take(request.tokens, now)
        usage.served = max(usage.served, request.rank)


def rank_after_long_wait(request: Candidate, served: int) -> int:
    """Moves a handler that has begun to the next round, or its tickets would always be first."""
    return served + 1 if request.handlers_rank else request.rank


def _goes_first(other: Holder, request: Candidate) -> bool:
    """Whether the next step of another process goes before this one."""
    return other.tenant != request.tenant and 0 < other.since < request.since - _LONGER_MS
