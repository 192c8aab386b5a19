"""What a handler emits, and how it is stored and read."""
