"""Records, the two state machines and their rules. Nothing here does I/O."""
