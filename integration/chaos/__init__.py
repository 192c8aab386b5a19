"""`make chaos`: real processes and servers under a seeded schedule of faults, then a checker."""
