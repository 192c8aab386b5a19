"""What the library counts, measures and traces."""
