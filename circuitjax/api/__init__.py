"""The public functions. Each checks its input, plans its work and runs it."""
