"""Signals, sleeps, asks and cancels, and suspending a handler that waits."""
