"""The `ctx` of a handler or publisher, and the attempt that stands behind it."""
