"""A support desk: an API, an agent that needs approval for refunds, and an email."""
