"""The cases that agents work on beside the chains: which kind each number is, and its state."""

import random

SECRET = "secret of case"
TURNS = 8
"""The messages of a chat."""
SEATS, CALLS_A_SECOND = 3, 4
"""What the two shared limits allow."""
MEAN_HANDOFFS = 25.4

_KINDS = ("research", "chat", "approval", "research", "errand") * 2


def kind_of(case):
    if case % 10 == 9:
        return "profile" if case % 50 == 9 else "research"
    return _KINDS[case % 10]


def parts_of(case):
    """The children of a research's join. About one in ten is wide."""
    return range(400 if case % 20 == 8 else 8)


def state_for(case, turn=0):
    """One chat in twenty has a history that grows, and is large enough to share its chunks."""
    size = 40_000 + 5_000 * turn if case % 100 == 1 else 200
    history = random.Random(case).randbytes(100_000 if size > 200 else size)[:size]
    return {"case": case, "turn": turn, "secret": f"{SECRET} {case}.", "history": history}
