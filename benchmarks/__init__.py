"""The measurements behind `docs/performance.md`. Run nothing else beside them."""
