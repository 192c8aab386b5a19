"""How an application's bytes are stored: chunks, pools, encryption and signing."""
