"""What a wait is for, when it is over, and what a cancel writes. There is no I/O here."""
