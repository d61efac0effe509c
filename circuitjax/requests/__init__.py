"""What a user may ask for. Nothing here imports NumPy or JAX, so that `--help` is quick."""
