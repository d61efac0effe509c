"""The memory-circuit decomposition and its masked forward pass."""
