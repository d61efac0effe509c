"""A model's architecture, its sites and its kinds of part, by name. None of this needs JAX."""
