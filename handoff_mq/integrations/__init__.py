"""Adapters for agent frameworks and for the web. Each module needs the extra of its name."""
