"""Takes envelopes from the broker, and stores an execution for each."""
