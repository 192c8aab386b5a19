"""Claims executions, and runs each through the shim and its handler or sink."""
