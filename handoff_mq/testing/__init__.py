"""Test your own agents on the real codec and machines, with no server and no waiting."""

from handoff_mq.testing.observer import Crash
from handoff_mq.testing.sandbox import Sandbox

__all__ = ["Crash", "Sandbox"]
