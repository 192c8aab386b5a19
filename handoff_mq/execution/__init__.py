"""One attempt at an execution, shared by publishers and consumers: steps, checkpoints, sends."""
