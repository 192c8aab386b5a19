"""The store's clock, readable without a round trip and blind to this machine's wall clock."""

import time

# The paces, in seconds, for the many places where the exact number decides nothing.
GLANCE = 0.05
"""Between looks at something in this process's own memory."""
POLL = 0.25
"""Between looks at the store, by a caller who waits for the answer."""
BEAT = 1.0
"""Between the rounds of a background job, and between its tries after an error."""
GRACE = 5.0
"""How long something that should be quick may take, before we go on without it."""

_RESYNC_MS = 10_000
_BOOT_CLOCK = getattr(time, "CLOCK_BOOTTIME", None)


def ticks() -> float:
    """Local milliseconds that never jump.

    The boot clock is used where there is one. Unlike the monotonic clock, it counts the time that a
    machine spends suspended.
    """
    return 1000 * (time.monotonic() if _BOOT_CLOCK is None else time.clock_gettime(_BOOT_CLOCK))


class Clock:
    """Estimates the store's time as local ticks plus an offset, which readings correct."""

    def __init__(self) -> None:
        self._offset: float | None = None
        self._observed_at = 0.0

    def now(self) -> int:
        if self._offset is None:
            raise RuntimeError("the store's clock has not been read yet")
        return int(ticks() + self._offset)

    def shift(self, ms: int) -> None:
        """The store's clock has jumped by this much."""
        if self._offset is not None:
            self._offset += ms

    @property
    def needs_reading(self) -> bool:
        return self._offset is None or ticks() - self._observed_at > _RESYNC_MS

    def observe(self, store_now: int, asked_at: float) -> None:
        """Take in a reading of the store's clock that was asked for at the tick `asked_at`.

        The store read its clock between the question and the reply, which bounds the offset on both
        sides. The offset moves only if it is out of bounds, so a slow reply cannot spoil a good
        one.
        """
        self._observed_at = ticks()
        least, most = store_now - self._observed_at, store_now - asked_at + 1
        self._offset = least if self._offset is None else min(max(self._offset, least), most)
