"""What an operator does to a running system: look, replay, discard, resolve, prune."""
