"""Writing handoffs to the store. Sending never needs the broker."""
