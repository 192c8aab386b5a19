"""Order keys and tenants: the work that must wait for its turn."""
