"""How long a process may write by what it last read in a cell that can refuse it.

A process that tightens such a cell in a store that is in use waits `TRUSTED_MS` before it relies on
the change. By then every running process has to look again, so none of them slips through.
"""

import math

from handoff_mq.concurrency.clock import ticks

LOOK_AGAIN_MS = 2000
TRUSTED_MS = 2500
"""Between the two, one caller looks and the others go on."""


class LastLook:
    """When this process began its latest read of one cell."""

    def __init__(self) -> None:
        self._began, self._is_taken = -math.inf, False

    def is_due(self) -> bool:
        """Whether the caller must read the cell now. It then calls `made`."""
        age = ticks() - self._began
        if age <= LOOK_AGAIN_MS or (self._is_taken and age <= TRUSTED_MS):
            return False
        self._is_taken = True
        return True

    def made(self, began: float) -> None:
        self._began, self._is_taken = began, False
