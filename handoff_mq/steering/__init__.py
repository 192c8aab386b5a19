"""Signals, cancels and joins: what decides a handoff's waits from outside its handler."""
