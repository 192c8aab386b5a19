"""Sends that are made at the instants of a cron expression."""
