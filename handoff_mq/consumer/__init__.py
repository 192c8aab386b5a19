"""The receiving side: accept into the inbox, verify, and run handlers and sinks."""
