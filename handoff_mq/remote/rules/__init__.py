"""What crosses between services, and what each side makes of it. There is no I/O here."""
