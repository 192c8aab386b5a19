"""The envelope, the two machines, and how an attempt ends. There is no I/O here."""
