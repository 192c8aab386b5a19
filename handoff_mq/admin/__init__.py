"""What an operator does to a running system: look, replay, discard, resolve, prune."""

from handoff_mq.admin.api import Admin

__all__ = ["Admin"]
