"""When a limit has room, and who goes next there. There is no I/O here."""
