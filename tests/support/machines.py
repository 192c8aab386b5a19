"""A small model of the two machines, which shares no code with them. Time is in whole ticks."""

from dataclasses import dataclass

LEASE, TTL, TIMEOUT, MAX_ATTEMPTS = 2, 3, 2, 2
ENDED = ("completed", "dead", "discarded", "cancelled")


@dataclass(eq=False)
class Handoff:
    state: int | None
    deadline: int | None
    delivery: str = "pending"
    execution: str | None = None
    reason: str | None = None
    generation: int = 0
    failures: int = 0
    lapses: int = 0
    owner: object = None
    lease_end: int = 0
    waits_until: int | None = None
    is_cancelling: bool = False
    is_held: bool = False

    @property
    def has_ended(self):
        return (self.execution or self.delivery) in ENDED

    def has_timed_out(self, now):
        return self.waits_until is not None and now >= self.waits_until

    def cancel(self):
        self.execution, self.reason, self.owner = "cancelled", "cancelled", None

    def is_late(self, now):
        return self.deadline is not None and now >= self.deadline

    def die(self, reason):
        setattr(self, "execution" if self.execution else "delivery", "dead")
        self.reason, self.owner = reason, None


class Model:
    def __init__(self, is_ordered=False):
        self.is_ordered, self.line = is_ordered, []
        self.now, self.handoffs, self.completions = 0, {}, 0
        self.signals = {}

    def send(self, key, state, has_ttl):
        """Whether the key is free, or names this state."""
        new = Handoff(state, self.now + TTL if has_ttl else None)
        if key not in self.handoffs:
            self._join(new)
        return self.handoffs.setdefault(key, new).state in (state, None)

    def _join(self, handoff):
        """A dead head that is replayed keeps its place."""
        handoff.is_held = self.is_ordered
        if self.is_ordered and handoff not in self.line:
            self.line.append(handoff)

    def sequence(self):
        def is_in_line(handoff):
            is_dead = (handoff.execution or handoff.delivery) == "dead"
            return not handoff.has_ended or (is_dead and handoff.reason != "expired")

        self.line = list(filter(is_in_line, self.line))
        for head in self.line[:1]:
            head.is_held = False
        for follower in self.line[1:]:
            if follower.execution is None:
                follower.delivery, follower.execution = "delivered", "waiting"

    def ship(self):
        """What each message in the broker stands for."""
        pending = {
            k: h for k, h in self.handoffs.items() if h.delivery == "pending" and not h.is_held
        }
        for handoff in pending.values():
            handoff.delivery = "sent"
        return {key: (handoff, handoff.generation) for key, handoff in pending.items()}

    def _is_current(self, key, handoff, generation):
        return self.handoffs.get(key) is handoff and generation == handoff.generation

    def deliver(self, key, handoff, generation):
        if self._is_current(key, handoff, generation) and handoff.delivery not in (
            "discarded",
            "cancelled",
        ):
            if handoff.execution is None:
                handoff.execution, handoff.reason = "waiting", None
            handoff.delivery = "delivered"

    def dead_letter(self, key, handoff, generation):
        if self._is_current(key, handoff, generation) and handoff.delivery == "sent":
            handoff.delivery = "pending"

    def claim(self, owner):
        claimed = {
            k: h
            for k, h in self.handoffs.items()
            if (h.execution == "waiting" and not h.is_held)
            or (h.execution == "suspended" and h.has_timed_out(self.now))
        }
        for handoff in claimed.values():
            handoff.execution, handoff.owner, handoff.lease_end = "running", owner, self.now + LEASE
        return set(claimed)

    def finish(self, key, owner, outcome):
        """What the wait returned, if it did."""
        handoff = self.handoffs.get(key)
        if handoff is None or handoff.owner is not owner:
            return None
        handoff.owner = None
        if handoff.is_cancelling:
            handoff.cancel()
        elif handoff.is_late(self.now):
            handoff.die("expired")
        elif outcome == "wait":
            return self._wait(key, handoff)
        elif outcome == "return":
            handoff.execution, self.completions = "completed", self.completions + 1
        elif outcome == "reject":
            handoff.die("rejected")
        else:
            handoff.execution, handoff.failures = "waiting", handoff.failures + 1
            if handoff.failures == MAX_ATTEMPTS:
                handoff.die("handler_failed")

    def _wait(self, key, handoff):
        if handoff.waits_until is None:
            handoff.waits_until = self.now + TIMEOUT
        if key in self.signals or handoff.has_timed_out(self.now):
            handoff.execution, self.completions = "completed", self.completions + 1
            return self.signals.setdefault(key, "timeout")
        handoff.execution, handoff.lapses = "suspended", 0

    def signal(self, key, value):
        handoff = self.handoffs.get(key) or Handoff(None, None)
        is_over = handoff.has_ended or handoff.is_cancelling or handoff.has_timed_out(self.now)
        if is_over or key in self.signals:
            return False
        self.signals[key] = value
        if handoff.execution == "suspended":
            handoff.execution = "waiting"
        return True

    def cancel(self, key):
        if (handoff := self.handoffs.get(key)) is None:
            self.handoffs[key] = Handoff(None, None, delivery="cancelled", reason="cancelled")
        elif handoff.has_ended:
            return False
        elif handoff.execution == "running" and handoff.lease_end > self.now:
            handoff.is_cancelling = True
        else:
            handoff.delivery = "delivered" if handoff.execution else "cancelled"
            handoff.cancel()
        return True

    def rescue(self):
        for handoff in self.handoffs.values():
            if handoff.execution == "running" and handoff.lease_end <= self.now:
                handoff.execution, handoff.owner = "waiting", None
                handoff.lapses += 1
                if handoff.is_cancelling:
                    handoff.cancel()
                elif handoff.lapses == 5:
                    handoff.die("crash_loop")

    def expire(self):
        for handoff in self.handoffs.values():
            is_waiting = not handoff.has_ended and handoff.execution != "running"
            if is_waiting and handoff.is_late(self.now):
                handoff.die("expired")

    def _dead(self, key):
        handoff = self.handoffs.get(key)
        return handoff if handoff and (handoff.execution or handoff.delivery) == "dead" else None

    def replay(self, key, extends):
        handoff = self._dead(key)
        if handoff is None or (handoff.is_late(self.now) and not extends):
            return False
        if handoff.deadline is not None and extends:
            handoff.deadline = self.now + TTL
        if handoff.execution:
            handoff.execution = "waiting"
        else:
            handoff.delivery, handoff.generation = "pending", handoff.generation + 1
        handoff.reason, handoff.failures, handoff.lapses = None, 0, 0
        self._join(handoff)
        return True

    def discard(self, key):
        if handoff := self._dead(key):
            setattr(handoff, "execution" if handoff.execution else "delivery", "discarded")
        return handoff is not None

    def prune(self):
        over = ("completed", "discarded", "cancelled")
        self.handoffs = {
            k: h for k, h in self.handoffs.items() if (h.execution or h.delivery) not in over
        }
        self.signals = {k: value for k, value in self.signals.items() if k in self.handoffs}
