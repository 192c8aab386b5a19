"""Which handoff of an order key goes on, and which tenant's turn it is. There is no I/O here."""
