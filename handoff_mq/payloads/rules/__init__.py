"""Encryption and signing, with no I/O."""
