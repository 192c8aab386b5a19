"""What every job stands on: the store seen as records, the clock, leases and wake-ups."""
