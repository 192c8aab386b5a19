"""State to bytes and back: exactly, or not at all."""
