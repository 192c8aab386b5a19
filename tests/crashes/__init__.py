"""Kills a real process after each durable effect in a handoff's life. The hooks live only here."""
