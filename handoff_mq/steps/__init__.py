"""Recorded steps: the journal, and how a replay is answered from it."""
