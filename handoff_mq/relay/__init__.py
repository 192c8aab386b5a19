"""Moves deliveries to the broker and tidies up after it. Needs no application code."""
